"""Follows the frozen weights, a block at a time: memory use does not depend on their size."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

import torch

from .. import wire
from ..layouts import Layout
from ..recorder import names
from ..tensors import Values, digest, shape_of, spread, squared
from ..weight_files import ModelFiles, Stored

_BLOCK = 2**16
_SAMPLED_ABOVE = 2**30
_SAMPLED_BLOCKS = 8


_REWRITES = ("pissa", "olora", "corda", "loftq")
_ROUNDING = {torch.float32: 1e-4, torch.float16: 4e-3}
_QUANTISED = {2: 0.7, 4: 0.15, 8: 0.03}


class Start(NamedTuple):
    """What an adapter adds to a weight before training: left @ right."""

    left: torch.Tensor
    right: torch.Tensor
    kind: str
    bits: int | None
    """Set if the rest of the weight is quantised."""


class Base:
    def __init__(self, tensors: Values, layout: Layout, beat: Callable[[], None]) -> None:
        self._tensors = {name: tensor for name, tensor in tensors.items() if not tensor.is_meta}
        self._layout, self._beat = layout, beat
        self._sampled = (
            sum(layout.part(tensor)[0].numel() for tensor in self._tensors.values()) > _SAMPLED_ABOVE
        )
        self._before: dict[str, str] = {}

    def watch(self) -> "Base":
        self._before = self._digests()
        return self

    def _blocks(self, tensor: torch.Tensor) -> Iterator[tuple[int, torch.Tensor]]:
        flat = self._layout.part(tensor)[0].reshape(-1)
        starts = list(range(0, flat.numel(), _BLOCK))
        for start in spread(starts, _SAMPLED_BLOCKS) if self._sampled else starts:
            yield start, flat[start : start + _BLOCK].cpu()

    def _digests(self) -> dict[str, str]:
        self._beat()
        return {name: digest(block for _, block in self._blocks(t)) for name, t in self._tensors.items()}

    def _equals(self, tensor: torch.Tensor, stored: Stored, offset: int, compute: torch.dtype) -> bool:
        # A resized vocabulary keeps the rows that the file has.
        if tuple(shape_of(tensor)[1:]) != stored.shape[1:]:
            return False
        for start, block in self._blocks(tensor):
            stop = min(offset + start + block.numel(), stored.numel)
            if stop > offset + start:
                expected = stored.read(offset + start, stop)
                block = block[: expected.numel()]
                # A weight may have been loaded in the compute dtype, and then cast up again.
                casts = (expected.to(block.dtype), expected.to(compute).to(block.dtype))
                if not any(torch.equal(block, cast) for cast in casts):
                    return False
        return True

    def is_saved_as(self, tensor: torch.Tensor, stored: Stored, offset: int, compute: torch.dtype) -> bool:
        """As it is, or in the 16-bit dtype that the model computes in."""
        with suppress(OSError):
            pairs = ((b, stored.read(offset + at, offset + at + b.numel())) for at, b in self._blocks(tensor))
            return all(
                any(torch.equal(found.to(kind).float(), saved.float()) for kind in (found.dtype, compute))
                for found, saved in pairs
            )
        return False

    def _adds_up(
        self, tensor: torch.Tensor, stored: Stored, offset: int, compute: torch.dtype, start: Start
    ) -> bool:
        """Whether the weight and its initial adapter together are the file's."""
        if tuple(shape_of(tensor)) != stored.shape:
            return False
        gap, size, width = 0.0, 0.0, shape_of(tensor)[1]
        for at, block in self._blocks(tensor):
            first, last = offset + at, offset + at + block.numel()
            added = (start.left[first // width : -(-last // width)] @ start.right).flatten()[first % width :]
            expected = stored.read(first, last).float()
            gap, size = (
                gap + squared(block.float() + added[: len(block)] - expected),
                size + squared(expected),
            )
        rounding = max(_ROUNDING.get(dtype, 2e-2) for dtype in (compute, tensor.dtype))
        return gap <= size * _QUANTISED.get(start.bits or 0, rounding) ** 2

    def facts(
        self,
        files: ModelFiles,
        compute: torch.dtype,
        trained: list[str],
        start_of: Callable[[str], Start | None],
    ) -> wire.Base:
        after = self._digests()
        changed = [name for name, value in after.items() if value != self._before.get(name, value)]
        unmatched, different, compared, rewritten = [], [], 0, 0
        for name, tensor in self._tensors.items():
            stored, offset = files.find(name, tuple(shape_of(tensor))), self._layout.part(tensor)[1]
            if stored is None or offset is None or not tensor.is_floating_point():
                unmatched.append(name)
            elif name not in changed:  # What it held before it changed is no longer known.
                compared += 1
                start, same = start_of(name), self._equals(tensor, stored, offset, compute)
                if start and (not same or start.kind.startswith(_REWRITES)):
                    same = self._adds_up(tensor, stored, offset, compute, start)
                    rewritten += same
                if not same:
                    different.append(name)
        whole = (after[name] for name, tensor in self._tensors.items() if not self._layout.is_split(tensor))
        return wire.Base(
            tensors=len(self._tensors),
            sampled=self._sampled,
            compared=compared,
            unmatched=names(unmatched),
            different=names(different),
            changed=names(changed),
            trained=names(trained),
            rewritten=rewritten,
            digest=digest(torch.tensor(list(value.encode()), dtype=torch.uint8) for value in whole),
        )
