"""What the adapter went through: kept for the analyses, and summed up for each step."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from .. import wire
from ..stash import Stash
from ..subject.batch import Batch
from ..subject.names import layer_of
from ..subject.subject import Subject
from ..tensors import Pairs, Tensors, Values, can_move, digest, squared
from .tracing import Tracer

_KEPT_STEPS = 8
_KEPT_BYTES = 4 * 2**30
_LAYERS = 256
_SLOW_TO_WRITE = 2**18


@dataclass
class Snapshot:
    """One step, in enough detail to do it again."""

    facts: wire.Step
    batches: list[Batch]
    scale: float
    values: Stash
    """The adapter before the update."""
    gradients: Stash
    """As the optimizer was given them."""
    unsampled_norm: float = 0.0
    """Of the gradients that are not among those."""
    clip_value: float | None = None
    """Set if each element of the gradient was clipped to it."""
    masters: Tensors = field(default_factory=dict)
    """The fp32 values that the optimizer keeps for 16-bit tensors, before the update."""
    settings: list[dict[str, Any]] = field(default_factory=list)
    """Of each of the optimizer's groups."""

    @property
    def tokens(self) -> torch.Tensor:
        """Of all its batches, without what their masks hide."""
        return torch.cat([b.ids.flatten() if b.mask is None else b.ids[b.mask != 0] for b in self.batches])


class History:
    """Keeps the first steps and the latest, on disk: neither a long run nor a large adapter costs memory."""

    def __init__(self, subject: Subject, folder: Path, size: int, heartbeat: Callable[[], None]) -> None:
        """`size` is that of the largest adapter among the ranks, which must all keep the same steps."""
        self.snapshots: list[Snapshot] = []
        self.had_gradient = self._flags(subject)
        self.moved = self._flags(subject)
        self.tracer = Tracer(subject)
        self._adapter = subject.adapter
        self._heartbeat = heartbeat
        self._folder = folder
        self._serial = itertools.count()
        self._kept = max(1, min(_KEPT_STEPS, _KEPT_BYTES // max(2 * size, 1)))
        folder.mkdir()

    @property
    def opening(self) -> list[Snapshot]:
        """The first updates, with none left out between them."""
        return self.snapshots[: self._kept]

    @property
    def is_opening(self) -> bool:
        """Whether the next step will be among those."""
        return len(self.snapshots) < self._kept

    @staticmethod
    def _flags(subject: Subject) -> Values:
        adapter = subject.adapter
        return {name: torch.zeros(max(entry.experts, 1), dtype=torch.bool) for name, entry in adapter.items()}

    def stash(self, tensors: Pairs) -> Stash:
        def with_heartbeats() -> Pairs:
            for name, tensor in tensors:
                if tensor.numel() >= _SLOW_TO_WRITE:
                    self._heartbeat()
                yield name, tensor

        return Stash(self._folder / str(next(self._serial)), with_heartbeats())

    def close_step(self, values: Tensors) -> None:
        """Completes the previous step's facts, given the adapter as it stands now."""
        if not self.snapshots:
            return
        last = self.snapshots[-1]
        total = 0.0
        self.tracer.begin_step(last.values)
        for name, value in values.items():
            change = value.float() - last.values[name].float()
            moved = change != 0
            learning_rates = last.facts.rates or [last.facts.learning_rate]
            if value.element_size() < 4 and name in last.gradients and min(learning_rates):
                pushed = last.gradients[name] != 0
                # A weight of 1 in bf16 cannot take a step of 1e-3, and rightly stays as it is.
                moved |= pushed & ~(pushed & can_move(value, min(learning_rates))).any()
            self.moved[name] |= self._adapter[name].by_expert(moved).any(dim=1)
            total += squared(change)
            self.tracer.add(name, last.gradients, change)
        self.tracer.end_step(last.facts.number, last.batches)
        last.facts.update_norm = math.sqrt(total)
        last.facts.replicated_digest = digest(values[n] for n in values if not self._adapter[n].external)

    def add_step(self, snapshot: Snapshot) -> None:
        layers: dict[str, float] = defaultdict(float)
        for name, gradient in snapshot.gradients.items():
            self.had_gradient[name] |= self._adapter[name].by_expert(gradient != 0).any(dim=1)
            layers[layer_of(name)] += squared(gradient)
        if self.is_opening:
            snapshot.facts.layer_norms = {key: math.sqrt(layers[key]) for key in list(layers)[:_LAYERS]}
        if len(self.snapshots) > self._kept:
            outdated = self.snapshots.pop()
            outdated.values.discard()
            outdated.gradients.discard()
            for batch in outdated.batches:
                batch.drop_inputs()
        self.snapshots.append(snapshot)
