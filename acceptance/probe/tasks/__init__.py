"""What a batch means, and its objective from logits. A module here may have a task, as `TASK`."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any

import torch

from .. import wire
from ..observers.history import Snapshot
from ..replaying.passes import Passes
from ..subject.batch import Batch
from .weighting import USUAL, weightings

SECOND_PASS_WITH_DROPOUT = (
    "The model has dropout, and the loss takes log-probabilities from a second pass whose masks are not "
    "known. Switch dropout off."
)


class Task(ABC):
    default_objective: str
    variant: Any = None
    """Which of `variants` it computes."""

    def __init__(self, passes: Passes) -> None:
        self.passes = passes

    def prepare(self) -> None:  # noqa: B027
        """Runs before values are put into the model for its passes."""

    @cached_property
    def known(self) -> list[Snapshot]:
        """The kept steps whose loss it can compute."""
        return self._known_steps()

    def _known_steps(self) -> list[Snapshot]:
        return [snapshot for snapshot in self.passes.snapshots if snapshot.batches]

    def replayable(self) -> list[Snapshot]:
        """Returns those at which the trainer can be held to it, or raises NotUnderstoodError."""
        return self.known

    def variants(self, batches: list[Batch]) -> list[Any]:
        """Returns the forms of a step's loss that are all right, the likeliest first."""
        return [self.variant]

    def margins(self, batches: list[Batch]) -> wire.Margins | None:
        """For a loss whose terms cancel, or jump. It is called on every rank."""
        return None

    def mistakes(self, batches: list[Batch]) -> dict[str, list[float]]:
        """Returns, for common mistakes, the sums that the last passes would have given."""
        return {}

    @abstractmethod
    def units(self, batch: Batch) -> int:
        """Returns how many terms the batch's loss has."""

    @abstractmethod
    def summed(self, batch: Batch) -> tuple[float, torch.Tensor]:
        """Returns the sum of those terms: its exact value, and a scalar that has its gradient."""

    def digest_of_inputs(self, batch: Batch) -> str | None:
        """Of all that `summed` would depend on, if that is cheaper to get than the sum."""
        return None

    def auxiliary_loss(self, batch: Batch) -> torch.Tensor | None:
        """Returns a further term of the pass that `summed` made. A step has its mean over all batches."""
        return None

    @property
    def terms(self) -> dict[str, float]:
        """The settings that the objective depends on."""
        return {}

    def weights(self, batches: list[Batch]) -> dict[str, list[float]]:
        """Returns, for each way of averaging, the weight of each of this rank's sums in a step's loss."""
        passes = self.passes
        counts = [self.units(batch) for batch in batches]
        total = passes.peers.total(sum(counts))
        full_window = max(len(step.batch_sizes) for step in passes.training.steps)
        known = (*USUAL, *passes.training.statement.averages)
        every = weightings(counts, total, passes.job.world_size, full_window)
        return {name: weights for name, weights in every.items() if name in known}
