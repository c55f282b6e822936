"""Follows the frozen weights, a block at a time: memory use does not depend on their size."""

from collections.abc import Callable, Iterator

import torch

from .. import wire
from ..layouts import Layout
from ..recorder import names
from ..tensors import Values, digest, spread
from ..weight_files import ModelFiles, Stored

_BLOCK = 2**16
_SAMPLED_ABOVE = 2**30
_SAMPLED_BLOCKS = 8


class Base:
    def __init__(self, tensors: Values, layout: Layout, beat: Callable[[], None]) -> None:
        self._tensors = {name: tensor for name, tensor in tensors.items() if not tensor.is_meta}
        self._layout, self._beat = layout, beat
        self._sampled = (
            sum(layout.part(tensor)[0].numel() for tensor in self._tensors.values()) > _SAMPLED_ABOVE
        )
        self._before = self._digests()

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
        if tuple(tensor.shape[1:]) != stored.shape[1:]:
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

    def facts(self, files: ModelFiles, compute: torch.dtype, trained: list[str]) -> wire.Base:
        after = self._digests()
        changed = [name for name, value in after.items() if value != self._before[name]]
        unmatched, different, compared = [], [], 0
        for name, tensor in self._tensors.items():
            stored, offset = files.find(name, tuple(tensor.shape)), self._layout.part(tensor)[1]
            if stored is None or offset is None or not tensor.is_floating_point():
                unmatched.append(name)
            elif name not in changed:  # What it held before it changed is no longer known.
                compared += 1
                if not self._equals(tensor, stored, offset, compute):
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
            digest=digest(torch.tensor(list(value.encode()), dtype=torch.uint8) for value in whole),
        )
