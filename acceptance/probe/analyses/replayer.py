"""Computes the task's loss on recorded steps, over all ranks."""

from functools import cached_property
from importlib import import_module
from typing import Any, NamedTuple

import torch

from ..job import Job
from ..layouts import shape_of
from ..observers.history import Snapshot
from ..observers.record import Record
from ..peers import Peers
from ..recorder import Recorder
from ..replaying.passes import Passes
from ..subject.architecture import Outputs
from ..subject.batch import Batch
from ..tasks import Task
from ..tensors import Tensors, digest

MOST_WORK = 5 * 10**10
"""Parameters times tokens."""


class Clipping(NamedTuple):
    """What a step's clipping multiplied the autograd and the external gradients by, and the norm before."""

    inside: float
    outside: float
    norm: float


class Sums(NamedTuple):
    """Of one micro-batch."""

    loss: float
    auxiliary_loss: float


class Replayer(Passes):
    def __init__(self, job: Job, recorder: Recorder, peers: Peers, training: Record) -> None:
        super().__init__(job, recorder, peers, training)
        self.task: Task = import_module(f"..tasks.{job.task}", __package__).TASK(self)
        self.clippings: dict[int, Clipping] = {}
        """By step, once it has been replayed."""
        self.variants: dict[int, Any] = {}
        """By step: the task's variant that came nearest to the trainer's gradient."""
        peers.begin("placement")
        external = {
            name: digest([self.initial[name]]) for name, entry in self.adapter.items() if entry.external
        }
        of_all_ranks = peers.gather(external)
        self.collective = self.subject.is_collective or any(of_all_ranks)
        """Whether ranks may wait for each other inside a pass."""
        shown = any(self.architecture.shows_images(batch) for one in self.snapshots for batch in one.batches)
        self.saw_images = any(peers.gather(shown))
        """A short run may draw only rows of text. data.images holds the trainer to the rows' images."""
        self.has_images = job.has_images or self.saw_images
        is_alike = all(other == external for other in of_all_ranks)
        self.rank_local = set() if is_alike else set(external)
        """Tensors that this rank holds for itself. All others are the same on every rank."""

    @cached_property
    def size(self) -> int:
        return sum(shape_of(tensor).numel() for tensor in self.subject.tensors.values())

    @cached_property
    def has_other_media(self) -> bool:
        """Whether the model is given something that is neither text nor images, such as sound."""
        return any(map(self.architecture.has_other_media, self.snapshots[0].batches))

    @cached_property
    def is_costly(self) -> bool:
        tokens = sum(batch.ids.numel() for snapshot in self.snapshots for batch in snapshot.batches)
        return any(self.peers.gather(self.size * tokens > MOST_WORK))

    @cached_property
    def replayed(self) -> list[Snapshot]:
        """If all would be costly: the first step, and the latest with each pattern of micro-batches."""
        every = self.task.replayable()
        if not self.is_costly:
            return every
        patterns = self.peers.gather([tuple(snapshot.facts.batch_sizes) for snapshot in every])
        latest = {pattern: at for at, pattern in enumerate(zip(*patterns, strict=False))}
        return [snapshot for at, snapshot in enumerate(every) if at in (0, *latest.values())]

    @cached_property
    def objective(self) -> str:
        """Of the ways of averaging that the case allows, the one nearest to the trainer's over all steps."""
        gaps = dict.fromkeys(self.job.objectives, 0.0)
        for snapshot in self.replayed if len(gaps) > 1 else ():
            weights = self.task.weights(snapshot.batches)
            gaps = {name: gap for name, gap in gaps.items() if name in weights}
            is_moot = all(weights[name] == weights[self.job.objective] for name in gaps)
            if all(self.peers.gather(is_moot)):
                continue
            self.restore(snapshot.values)
            sums = [self.summed(batch) for batch in snapshot.batches]
            summed_over_ranks = self.peers.total(sum(snapshot.facts.backward_losses))
            for name in gaps:
                gaps[name] += abs(self.total(sums, weights[name]) - summed_over_ranks / self.job.world_size)
        return min(gaps, key=gaps.__getitem__)

    def owns(self, name: str) -> bool:
        """Is true on exactly one rank for each tensor, so that sums over ranks count it once."""
        return self.job.rank == 0 or name in self.rank_local

    def restore(self, values: Tensors) -> None:
        """Puts those of a snapshot, or the final ones, into the model for the task's passes."""
        self.task.prepare()
        self.put(values)

    def summed(
        self, batch: Batch, weights: tuple[float, float] | None = None, task: Task | None = None
    ) -> Sums:
        """With a weight for each of the two sums, their gradient is left on the parameters."""
        task = task or self.task
        with torch.set_grad_enabled(weights is not None):
            exact, loss = task.summed(batch)
            auxiliary = task.auxiliary_loss(batch)
            self.outputs = Outputs(None)
            if weights is not None:
                weighted = loss * weights[0]
                if auxiliary is not None:
                    weighted = weighted + auxiliary * weights[1]
                with self.in_pass():
                    weighted.backward()  # Reentrant checkpointing refuses torch.autograd.grad.
        return Sums(exact, 0.0 if auxiliary is None else float(auxiliary.detach()))

    def total(self, sums: list[Sums], weights: list[float]) -> float:
        """Returns a step's loss over all ranks."""
        share = 1 / (max(len(sums), 1) * self.job.world_size)
        terms = [
            weight * batch.loss + share * batch.auxiliary_loss
            for weight, batch in zip(weights, sums, strict=True)
        ]
        return self.peers.total(sum(terms))

    def loss(self, batches: list[Batch], weights: list[float], task: Task | None = None) -> float:
        """Returns a step's loss by forward passes alone."""
        return self.total([self.summed(batch, task=task) for batch in batches], weights)
