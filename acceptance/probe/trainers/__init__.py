"""What a training loop says of itself. Each module here has a `Watch` for one library, as `WATCH`.

The probe sees training through torch alone. A watch adds the trainer's plan and its own claims, which the
checks then hold it to. None of them imports its library.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules
from typing import Any, NamedTuple

import torch

from .. import wire
from ..job import Job
from ..subject.batch import Batch

LabelSource = Callable[[Batch], torch.Tensor | None]
"""Finds a batch's labels among what the trainer was handed."""


@dataclass
class Evaluation:
    step: int
    due: int
    """How many sequences it should take."""
    batch_size: int
    keeps_filling: bool = False
    """Whether the trainer counts each batch as a full one, on purpose."""
    batches: list[Batch] = field(default_factory=list)
    reported: float | None = None
    values: Any = None
    """The adapter that it had, as a Stash. None before the first update."""


@dataclass
class Statement:
    """All that the trainer has said so far. A plain loop says nothing."""

    report: wire.TrainerReport | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    """By the names of the job's fields, for those that the case leaves open."""
    clip: float | None = None
    """The limit of the gradient's norm, or 0 for none. None if the trainer leaves clipping to its user."""
    logs_the_norm: bool = False
    averages: tuple[str, ...] = ("batch-mean over full windows",)
    """The unusual ways of averaging a step's loss that it is known for. tasks/weighting.py has them."""
    labels_of: LabelSource | None = None
    inputs: dict[str, Any] = field(default_factory=dict)
    """What it was last handed for a micro-batch."""
    output: Path | None = None
    """Where it puts checkpoints."""
    saved_to: Path | None = None
    """Where it was last asked to save the model, outside a checkpoint."""

    @property
    def arguments(self) -> dict[str, Any]:
        return (self.report.arguments if self.report else None) or {}


class ShardedOptimizer:
    """Shows an optimizer that steps flat partitions as one on the model's tensors."""

    inner: torch.optim.Optimizer
    clip: float
    is_scaled: bool
    """Whether it scales the loss, and skips a step that overflows."""

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        raise NotImplementedError

    @property
    def flat(self) -> Any:
        """This rank's partitions and their state, in the form of an optimizer."""
        raise NotImplementedError


class Events(NamedTuple):
    """What a watch may tell the observers."""

    logged: Callable[[float | None, float | None], None]
    """The last step's loss and gradient norm."""
    loss_scaled: Callable[[float], None]
    evaluating: Callable[[torch.nn.Module], None]
    batch_of: Callable[[dict[str, Any]], Batch | None]
    """Reads keyword arguments that the model is about to be evaluated on."""
    evaluated: Callable[[Evaluation], None]
    sharded_step: Callable[[ShardedOptimizer], None]
    sharded_step_made: Callable[[float], None]
    """The squared norm of what this rank's optimizer was given."""


class Watch:
    modules: tuple[str, ...] = ()
    """`attach` is called with each of these, if and when the job imports it."""

    def __init__(self, job: Job, statement: Statement, events: Events) -> None:
        self.job = job
        self.statement = statement
        self.events = events

    def attach(self, module: Any) -> None:
        raise NotImplementedError

    @staticmethod
    def is_wrapper(module: torch.nn.Module) -> bool:
        """Tells whether a call of the module is the trainer's own, which goes on to call the model."""
        return False

    @staticmethod
    def held_by_engine(module: torch.nn.Module) -> torch.nn.Module | None:
        """Returns the model, if the module is an engine that hands its arguments on as they are."""
        return None


@cache
def watches() -> list[type[Watch]]:
    return [import_module(f".{module.name}", __name__).WATCH for module in iter_modules(__path__)]


def is_trainers_wrapper(module: torch.nn.Module) -> bool:
    return any(watch.is_wrapper(module) for watch in watches())


def held_by_engine(module: torch.nn.Module) -> torch.nn.Module | None:
    held = (watch.held_by_engine(module) for watch in watches())
    return next((model for model in held if model is not None), None)
