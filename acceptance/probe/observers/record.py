"""What is known of a training run from its first optimizer step on. The analyses start from it."""

from functools import cached_property
from pathlib import Path

import torch

from .. import wire
from ..job import Job
from ..peers import Peers
from ..recorder import Recorder
from ..stash import Stash
from ..subject.batch import Batch
from ..subject.subject import Subject
from ..trainers import Evaluation, Statement
from ..user_functions import UserFunctions
from .base import Base
from .groups import optimizer_groups
from .history import History
from .precision import Precision
from .sampling import Generation
from .setup import describe_setup
from .unsampled import Unsampled


class Record:
    final: Stash
    """The adapter as training left it."""
    final_masters: Stash

    def __init__(
        self,
        subject: Subject,
        optimizers: list[torch.optim.Optimizer],
        precision: Precision,
        statement: Statement,
        recorder: Recorder,
        peers: Peers,
        *,
        largest_adapter: int,
        called: set[int],
    ) -> None:
        """`largest_adapter` is in bytes, among all ranks. `called` has the ids of modules that ran."""
        job: Job = subject.job
        self.subject = subject
        self.optimizers = optimizers
        self.precision = precision
        self.statement = statement
        self.steps = recorder.facts.steps
        self.seen: list[Batch] = []
        self.generations: list[Generation] = []
        self.functions = UserFunctions(job)
        self.evaluations: list[Evaluation] = []
        self.frozen = dict.fromkeys(job.freeze, 0)
        """How many tensors each pattern of the job froze."""
        self.modes = [(module, module.training) for module in subject.model.modules()]
        self.history = History(subject, job.rank_file("history"), largest_adapter, recorder.heartbeat)
        self.unsampled = Unsampled(subject.unsampled, subject.layout, self.history.stash, peers)
        self.groups = optimizer_groups(optimizers, subject)
        self.setup = describe_setup(subject, self.groups, precision.device, self.compute_dtype, called)
        self.setup.autocast = precision.autocast is not None
        self.base = Base(subject.base, subject.layout, recorder.heartbeat)
        self.loaded: wire.Base | None = None
        """Of weights that are trained, as they began."""
        if "base" in job.analyses:
            self.base.watch()
            if subject.trains_weights:
                trained = {
                    name: entry.parameter for name, entry in subject.adapter.items()
                } | subject.unsampled
                weights = Base(trained, subject.layout, recorder.heartbeat)
                self.loaded = weights.facts(subject, self.compute_dtype, initial={})

    @cached_property
    def dropout(self) -> set[str]:
        return self.subject.dropout({module for module, was_training in self.modes if was_training})

    @property
    def compute_dtype(self) -> torch.dtype:
        return self.precision.autocast or self.precision.activations or self.subject.weights_dtype

    def stash_adapter(self) -> Stash:
        self.subject.layout.settle()
        return self.history.stash(self.subject.values())

    def finish(self) -> None:
        subject = self.subject
        device = self.precision.device
        is_on_the_cpu = all(tensor.is_cpu for tensor in subject.tensors.values())
        if device.type != "cpu" and is_on_the_cpu and subject.layout.sharding == "replicated":
            subject.model.to(device)  # Some trainers move it off the GPU as they end.
            if subject.architecture.outer_head is not None:
                subject.architecture.outer_head.to(device)
        self.final = self.stash_adapter()
        self.final_masters = self.history.stash(subject.masters())
        self.history.close_step(self.final)
        self.unsampled.finish()
        subject.layout.take_over([entry.parameter for entry in subject.adapter.values()])

    @property
    def saved_in(self) -> Path:
        """A script's trainer may save elsewhere, or leave only the checkpoint of its last step."""
        job = self.subject.job
        statement = self.statement
        top = self.subject.adapters.saved_in(Path(job.output))
        if job.recipe != "script" or not statement.report or any(top.glob("*.safetensors")):
            return top
        if statement.saved_to:
            elsewhere = statement.saved_to
        elif any(top.glob("*.[bp][it]*")):
            return top
        else:
            elsewhere = (statement.output or top) / f"checkpoint-{statement.report.reported_steps}"
        folder = self.subject.adapters.saved_in(elsewhere).absolute()
        return folder if folder.is_dir() else top
