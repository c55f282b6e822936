"""Sums up each step's rows, gradient and update, so that the judge can compare two runs."""

from collections import Counter
from collections.abc import Iterator

import torch

from .. import wire
from ..encoding import IGNORED
from ..layouts import shape_of
from ..sketches import Sketches, units_of
from ..subject.batch import Batch
from ..subject.names import layer_of
from ..subject.roles import has_role
from ..subject.subject import Subject
from ..tensors import Tensors, digest

_DETAILED_STEPS = 8


def _hash(tensor: torch.Tensor) -> int:
    return int(digest([tensor.long()]), 16) % wire.ROW_HASHES


def _rounding(tensor: torch.Tensor) -> float:
    return float(torch.finfo(tensor.dtype).eps) / 2 if tensor.is_floating_point() else 0.0


def _packed_rows(batch: Batch, labels: torch.Tensor, at: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Each ends at its last supervised token, since a causal model learns nothing from what follows."""
    shown = torch.ones_like(batch.ids[at], dtype=torch.bool) if batch.mask is None else batch.mask[at] != 0
    borders = batch.row_starts[at][shown].nonzero().flatten().tolist()
    tokens_by_row = batch.ids[at][shown].tensor_split(borders)
    labels_by_row = labels[at][shown].tensor_split(borders)
    for tokens, own in zip(tokens_by_row, labels_by_row, strict=True):
        supervised = (own[1:] != IGNORED).nonzero()
        if len(supervised):
            end = int(supervised[-1]) + 2
            yield tokens[:end], own[1:end]


def _rows(batch: Batch) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """The tokens and the targets of each row, without padding."""
    for at, ids in enumerate(batch.ids):
        if batch.labels is not None and batch.labels.shape == batch.ids.shape:
            yield from _packed_rows(batch, batch.labels, at)
            continue
        tokens = ids if batch.mask is None else ids[batch.mask[at] != 0]
        has_targets = batch.aligned is not None and len(batch.aligned) == len(batch.ids)
        targets = batch.targets[at] if has_targets else ids[:0]
        yield tokens, targets[targets != IGNORED]


def describe_rows(batches: list[Batch]) -> wire.RowSet:
    """Hashes are added up, so that neither the order of the rows nor their split plays a part."""
    rows = [row for batch in batches for row in _rows(batch)]
    return wire.RowSet(
        count=len(rows),
        tokens=sum(_hash(tokens) for tokens, _ in rows) % wire.ROW_HASHES,
        targets=sum(_hash(torch.cat(row)) for row in rows) % wire.ROW_HASHES,
    )


class Tracer:
    """Only rank 0 sketches tensors. It has them whole, and those that no other rank has."""

    def __init__(self, subject: Subject) -> None:
        self._units = units_of(subject.adapter if subject.job.rank == 0 else ())
        self._gradient = self._update = Sketches({})
        sizes: Counter[str] = Counter()
        roundings: dict[str, float] = {}
        layers: dict[str, str] = {}
        for name, unit in self._units.items():
            parameter = subject.adapter[name].parameter
            sizes[unit] += shape_of(parameter).numel()
            roundings[unit] = max(roundings.get(unit, 0.0), _rounding(parameter))
            layers.setdefault(unit, layer_of(name))
        self.facts = wire.Trace(
            units=[
                wire.Unit(name=unit, layer=layers[unit], size=size, rounding=roundings[unit])
                for unit, size in sizes.items()
            ],
            start=[],
            steps=[],
            saved={},
            routes=any(has_role(name, "expert") for name, _ in subject.modules),
            samples=False,
        )

    def begin_step(self, values: Tensors) -> None:
        """`values` are those before its update."""
        if not self.facts.steps:
            start = Sketches(self._units)
            for name in self._units:
                start.add(name, values[name])
            self.facts.start = list(start.by_unit().values())
        is_detailed = len(self.facts.steps) < _DETAILED_STEPS
        units = self._units if is_detailed else dict.fromkeys(self._units, "")
        self._gradient = Sketches(units)
        self._update = Sketches(units)

    def add(self, name: str, gradients: Tensors, update: torch.Tensor) -> None:
        if name not in self._units:
            return
        self._update.add(name, update)
        if name in gradients:
            self._gradient.add(name, gradients[name])

    def end_step(self, number: int, batches: list[Batch]) -> None:
        step = wire.TracedStep(
            number=number,
            rows=describe_rows(batches),
            gradient=list(self._gradient.by_unit().values()),
            update=list(self._update.by_unit().values()),
        )
        self.facts.steps.append(step)
