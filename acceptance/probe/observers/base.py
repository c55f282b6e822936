"""Follows the frozen weights, a block at a time: memory use does not depend on their size."""

from collections.abc import Callable, Iterator

import torch

from .. import wire
from ..layouts import Layout, shape_of
from ..recorder import names
from ..subject.adapters import Start
from ..subject.subject import Subject
from ..tensors import Tensors, Values, digest, spread, squared
from ..weight_files import Stored

_BLOCK = 2**16
_SAMPLED_ABOVE = 2**30
_SAMPLED_BLOCKS = 8
# The relative error that is allowed in a sum of a weight and its adapter, by dtype and by quantised bits.
_ROUNDING = {torch.float32: 1e-4, torch.float16: 4e-3}
_COARSEST_ROUNDING = 2e-2
_QUANTISED = {2: 0.7, 4: 0.15, 8: 0.03}


class Base:
    """`offset` is always where this rank's part of a tensor starts in the flat whole."""

    def __init__(self, tensors: Values, layout: Layout, heartbeat: Callable[[], None]) -> None:
        self._tensors = {name: tensor for name, tensor in tensors.items() if not tensor.is_meta}
        self._layout = layout
        self._heartbeat = heartbeat
        elements = sum(layout.part(tensor)[0].numel() for tensor in self._tensors.values())
        self._sampled = elements > _SAMPLED_ABOVE
        self._before: dict[str, str] = {}

    def watch(self) -> None:
        self._before = self._digests()

    def _blocks(self, tensor: torch.Tensor) -> Iterator[tuple[int, torch.Tensor]]:
        flat = self._layout.part(tensor)[0].reshape(-1)
        starts = list(range(0, flat.numel(), _BLOCK))
        for start in spread(starts, _SAMPLED_BLOCKS) if self._sampled else starts:
            yield start, flat[start : start + _BLOCK].cpu()

    def _digests(self) -> dict[str, str]:
        self._heartbeat()
        return {
            name: digest(block for _, block in self._blocks(tensor)) for name, tensor in self._tensors.items()
        }

    def _equals(self, tensor: torch.Tensor, stored: Stored, offset: int, compute: torch.dtype) -> bool:
        # A resized vocabulary keeps the rows that the file has.
        if tuple(shape_of(tensor)[1:]) != stored.shape[1:]:
            return False
        for start, block in self._blocks(tensor):
            stop = min(offset + start + block.numel(), stored.numel)
            if stop > offset + start:
                expected = stored.read(offset + start, stop)
                # A weight may have been loaded in the compute dtype, and then cast up again.
                casts = (expected.to(block.dtype), expected.to(compute).to(block.dtype))
                if not any(torch.equal(block[: expected.numel()], cast) for cast in casts):
                    return False
        return True

    def is_saved_as(self, tensor: torch.Tensor, stored: Stored, offset: int, compute: torch.dtype) -> bool:
        """It may be saved as it is, or in the 16-bit dtype that the model computes in."""
        for start, block in self._blocks(tensor):
            try:
                saved = stored.read(offset + start, offset + start + block.numel()).float()
            except OSError:
                return False
            if not any(torch.equal(block.to(dtype).float(), saved) for dtype in (block.dtype, compute)):
                return False
        return True

    def _adds_up(
        self, tensor: torch.Tensor, stored: Stored, offset: int, compute: torch.dtype, start: Start
    ) -> bool:
        """Tells whether weight + left @ right is the file's weight."""
        if tuple(shape_of(tensor)) != stored.shape:
            return False
        width = shape_of(tensor)[1]
        squared_gap = 0.0
        squared_size = 0.0
        for at, block in self._blocks(tensor):
            first = offset + at
            last = first + block.numel()
            rows = start.left[first // width : -(-last // width)] @ start.right
            added = rows.flatten()[first % width :][: len(block)]
            expected = stored.read(first, last).float()
            squared_gap += squared(block.float() + added - expected)
            squared_size += squared(expected)
        rounding = max(_ROUNDING.get(dtype, _COARSEST_ROUNDING) for dtype in (compute, tensor.dtype))
        return squared_gap <= squared_size * _QUANTISED.get(start.bits or 0, rounding) ** 2

    def facts(self, subject: Subject, compute: torch.dtype, initial: Tensors) -> wire.Base:
        """`initial` is the adapter as it began."""
        after = self._digests()
        changed = [name for name, value in after.items() if value != self._before.get(name, value)]
        unmatched = []
        different = []
        compared = 0
        rewritten = 0
        for name, tensor in self._tensors.items():
            stored = subject.stored(name)
            offset = self._layout.part(tensor)[1]
            if stored is None or offset is None or subject.holds_codes(tensor):
                unmatched.append(name)
                continue
            if name in changed:  # What it held before is no longer known.
                continue
            compared += 1
            is_same = self._equals(tensor, stored, offset, compute)
            start = subject.adapters.start_of(name, initial)
            if start and (start.rewrites or not is_same):
                is_same = self._adds_up(tensor, stored, offset, compute, start)
                rewritten += is_same
            if not is_same:
                different.append(name)
        whole = (after[name] for name, tensor in self._tensors.items() if not self._layout.is_split(tensor))
        return wire.Base(
            tensors=len(self._tensors),
            sampled=self._sampled,
            compared=compared,
            unmatched=names(unmatched),
            different=names(different),
            changed=names(changed),
            trained=names(subject.trained_base),
            rewritten=rewritten,
            digest=digest(torch.tensor(list(value.encode()), dtype=torch.uint8) for value in whole),
        )
