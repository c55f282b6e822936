"""Sums up tensors in a few numbers, from which the distance to other tensors can be told.

A sketch adds each element, under a random sign, to one of several sums. It is linear, and
E ‖sketch(x) - sketch(y)‖² = ‖x - y‖². The signs follow from the tensor's name alone, so they are the same in
every process, whatever its seed or its torch.
"""

import hashlib
import math
from collections.abc import Collection, Iterable

import torch

from .subject.names import for_any_expert, layer_of
from .tensors import squared

_SUMS = 7
_DIGITS = 7
_MOST_UNITS = 256
_AT_ONCE = 2**20
_SIGNS_OF_BYTE = torch.tensor(
    [[1 if byte >> bit & 1 else -1 for bit in range(8)] for byte in range(256)],
    dtype=torch.float32,
    device="cpu",
)


def _signs(seed: str, count: int) -> torch.Tensor:
    stream = hashlib.shake_128(seed.encode()).digest(math.ceil(count / 8))
    octets = torch.frombuffer(bytearray(stream), dtype=torch.uint8)
    return _SIGNS_OF_BYTE.index_select(0, octets.int()).flatten()[:count]


def sketch(tensors: Iterable[tuple[str, torch.Tensor]], size: int) -> list[float]:
    """Returns `size` sums over all the named tensors, which are on the CPU."""
    total = torch.zeros(size, dtype=torch.float64, device="cpu")
    for name, tensor in tensors:
        pieces = tensor.reshape(-1).split(_AT_ONCE) if tensor.numel() else ()
        for at, piece in enumerate(pieces):
            signed = piece.float() * _signs(f"{name}/{at}", len(piece))
            padded = torch.nn.functional.pad(signed, (0, -len(signed) % size))
            total += padded.view(-1, size).sum(dim=0, dtype=torch.float64)
    return list(total.tolist())


def units_of(names: Collection[str]) -> dict[str, str]:
    """Returns the unit that each tensor is sketched in: itself, or in a large model its layer."""
    for unit_of in (for_any_expert, layer_of):
        units = {name: unit_of(name) for name in names}
        if len(set(units.values())) <= _MOST_UNITS:
            return units
    return dict.fromkeys(names, "all layers")


class Sketches:
    """The norm and the sketch of each unit, filled in a tensor at a time."""

    def __init__(self, units: dict[str, str]) -> None:
        self._units = units
        self._squares = dict.fromkeys(units.values(), 0.0)
        self._sums = {unit: [0.0] * _SUMS for unit in self._squares}

    def add(self, name: str, tensor: torch.Tensor) -> None:
        unit = self._units[name]
        sums = sketch([(name, tensor)], _SUMS)
        self._squares[unit] += squared(tensor)
        self._sums[unit] = [earlier + own for earlier, own in zip(self._sums[unit], sums, strict=True)]

    def by_unit(self) -> dict[str, list[float]]:
        """Each list has the norm, and then the sums."""
        return {
            unit: [float(f"{number:.{_DIGITS}g}") for number in (math.sqrt(square), *self._sums[unit])]
            for unit, square in self._squares.items()
        }
