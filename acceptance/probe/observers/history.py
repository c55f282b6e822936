"""What the adapter went through: kept for the analyses, and summed up for each step."""

import math
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..tensors import Values, digest, layer_of, norm, squared
from .batches import Batch
from .parameters import Parameters

_KEPT_STEPS = 8
_LAYERS = 256


@dataclass
class Snapshot:
    """One step, in enough detail to do it again."""

    facts: dict[str, Any]
    batches: list[Batch]
    scale: float
    content: Path | tuple[Values, Values]

    def load(self) -> tuple[Values, Values]:
        """The adapter before the update, and the gradients that the optimizer was given."""
        if isinstance(self.content, Path):
            values, gradients = torch.load(self.content, weights_only=True)
            return values, gradients
        return self.content


class History:
    """Keeps the first steps on disk and the latest in memory, so a long run costs no more."""

    def __init__(self, parameters: Parameters, folder: Path) -> None:
        self.snapshots: list[Snapshot] = []
        self.had_gradient = self._flags(parameters)
        self.moved = self._flags(parameters)
        self._adapter = parameters.adapter
        self._folder = folder
        self._open: tuple[dict[str, Any], Values] | None = None
        folder.mkdir()

    @property
    def opening(self) -> list[Snapshot]:
        """The first updates, with none left out between them."""
        return self.snapshots[:_KEPT_STEPS]

    @staticmethod
    def _flags(parameters: Parameters) -> Values:
        adapter = parameters.adapter
        return {name: torch.zeros(max(entry.experts, 1), dtype=torch.bool) for name, entry in adapter.items()}

    def close_step(self, values: Values) -> None:
        """Completes the previous step's facts, given the adapter as it stands now."""
        if self._open is None:
            return
        (facts, previous), self._open = self._open, None
        total = 0.0
        for name, value in values.items():
            change = value.float() - previous[name].float()
            self.moved[name] |= self._adapter[name].by_expert(change != 0).any(dim=1)
            total += squared(change)
        facts["update_norm"] = math.sqrt(total)
        facts["replicated_digest"] = digest(v for n, v in values.items() if not self._adapter[n].external)

    def add_step(self, snapshot: Snapshot) -> None:
        values, gradients = snapshot.load()
        layers: dict[str, list[torch.Tensor]] = defaultdict(list)
        for name, gradient in gradients.items():
            self.had_gradient[name] |= self._adapter[name].by_expert(gradient != 0).any(dim=1)
            layers[layer_of(name)].append(gradient)
        self._open = (snapshot.facts, values)
        if len(self.snapshots) < _KEPT_STEPS:
            snapshot.facts["layer_norms"] = {key: norm(layers[key]) for key in list(layers)[:_LAYERS]}
            snapshot.content = self._folder / f"{len(self.snapshots)}.pt"
            torch.save((values, gradients), snapshot.content)
        elif len(self.snapshots) > _KEPT_STEPS:
            for batch in self.snapshots.pop().batches:
                batch.drop_inputs()
        self.snapshots.append(snapshot)
