"""Reads slices of saved tensors without loading, or mapping, the files."""

import json
import math
import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
}
_CODES = {
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I64": torch.int64,
    "I32": torch.int32,
    "I8": torch.int8,
    "U8": torch.uint8,
}


@dataclass(frozen=True)
class Stored:
    shape: tuple[int, ...]
    read: Callable[[int, int], torch.Tensor]
    """The elements from a start to a stop, flat."""
    coded: bool = False
    """Whether it holds integers or 8-bit floats, which mean nothing without their scales."""

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Stored":
        return cls(tuple(tensor.shape), partial(_slice, tensor), tensor.dtype not in _DTYPES.values())

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def load(self) -> torch.Tensor:
        return self.read(0, self.numel).reshape(self.shape)

    def row(self, index: int) -> torch.Tensor:
        size = self.numel // self.shape[0]
        return self.read(index * size, (index + 1) * size).reshape(self.shape[1:])


def read_elements(path: Path, offset: int, dtype: torch.dtype, start: int, stop: int) -> torch.Tensor:
    if stop <= start:
        return torch.empty(0, dtype=dtype)
    buffer = bytearray((stop - start) * dtype.itemsize)
    with path.open("rb") as file:
        file.seek(offset + start * dtype.itemsize)
        if file.readinto(buffer) != len(buffer):
            raise OSError(f"{path.name} is cut short")
    return torch.frombuffer(buffer, dtype=dtype)


def _slice(tensor: torch.Tensor, start: int, stop: int) -> torch.Tensor:
    return tensor.reshape(-1)[start:stop]


def read_index(path: Path) -> dict[str, Stored]:
    """The tensors of one file, by key."""
    if path.suffix != ".safetensors":
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        return {str(key): Stored.of(value) for key, value in state.items() if isinstance(value, torch.Tensor)}
    with path.open("rb") as file:
        (length,) = struct.unpack("<Q", file.read(8))
        header = json.loads(file.read(min(length, path.stat().st_size)))
    known = _DTYPES | _CODES
    return {
        key: Stored(
            tuple(entry["shape"]),
            partial(read_elements, path, 8 + length + entry["data_offsets"][0], known[entry["dtype"]]),
            entry["dtype"] in _CODES,
        )
        for key, entry in header.items()
        if key != "__metadata__" and entry["dtype"] in known
    }


def _read_joined(parts: list[Stored], start: int, stop: int) -> torch.Tensor:
    pieces = []
    offset = 0
    for part in parts:
        if start < offset + part.numel and offset < stop:
            pieces.append(part.read(max(start - offset, 0), min(stop - offset, part.numel)))
        offset += part.numel
    return torch.cat(pieces)


def joined(parts: list[Stored], shape: tuple[int, ...]) -> Stored:
    """Returns the tensor of that shape whose elements are those of the parts, one after the other."""
    return Stored(shape, partial(_read_joined, parts))
