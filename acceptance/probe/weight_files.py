"""Reads slices of saved tensors without loading, or mapping, the files."""

import json
import math
import re
import struct
from collections.abc import Callable, Iterable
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
# transformers 5 fuses experts as it loads them. For each fused name: the parts, in their order.
_FUSED = {
    "gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3")),
    "down_proj": (("down_proj",), ("w2",)),
}


@dataclass(frozen=True)
class Stored:
    shape: tuple[int, ...]
    read: Callable[[int, int], torch.Tensor]
    """The elements from a start to a stop, flat."""

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def load(self) -> torch.Tensor:
        return self.read(0, self.numel).reshape(self.shape)


def _read_bytes(path: Path, offset: int, dtype: torch.dtype, start: int, stop: int) -> torch.Tensor:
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
    """The floating-point tensors of one file, by key."""
    if path.suffix != ".safetensors":
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        return {
            str(key): Stored(tuple(tensor.shape), partial(_slice, tensor))
            for key, tensor in state.items()
            if isinstance(tensor, torch.Tensor) and tensor.is_floating_point()
        }
    with path.open("rb") as file:
        (length,) = struct.unpack("<Q", file.read(8))
        header = json.loads(file.read(min(length, path.stat().st_size)))
    return {
        key: Stored(
            tuple(entry["shape"]),
            partial(_read_bytes, path, 8 + length + entry["data_offsets"][0], _DTYPES[entry["dtype"]]),
        )
        for key, entry in header.items()
        if key != "__metadata__" and entry["dtype"] in _DTYPES
    }


def _read_joined(parts: list[Stored], start: int, stop: int) -> torch.Tensor:
    pieces, offset = [], 0
    for part in parts:
        if start < offset + part.numel and offset < stop:
            pieces.append(part.read(max(start - offset, 0), min(stop - offset, part.numel)))
        offset += part.numel
    return torch.cat(pieces)


class ModelFiles:
    """A pretrained model's tensors, found by the names that they have in memory."""

    def __init__(self, folder: Path) -> None:
        files: Iterable[Path] = sorted(folder.glob("*.safetensors")) or folder.glob("pytorch_model*.bin")
        self._stored = {key: stored for path in files for key, stored in read_index(path).items()}

    def _lookup(self, key: str) -> Stored | None:
        # Some checkpoints leave out the backbone's prefix.
        return self._stored.get(key) or self._stored.get(key.partition(".")[2])

    def find(self, name: str, shape: tuple[int, ...]) -> Stored | None:
        key = re.sub(r"\.(base_layer|original_module)(?=\.)", "", name.removeprefix("base_model.model."))
        if stored := self._lookup(key):
            return stored
        module, _, last = key.rpartition(".")
        for parts in _FUSED.get(last, ()) if len(shape) == 3 else ():
            for place in (module, module.replace(".mlp.", ".block_sparse_moe.")):
                keys = [f"{place}.{expert}.{part}.weight" for expert in range(shape[0]) for part in parts]
                found = [stored for key in keys if (stored := self._lookup(key))]
                if len(found) == len(keys):
                    joined = (shape[0], found[0].shape[0] * len(parts), found[0].shape[1])
                    return Stored(joined, partial(_read_joined, found))
        return None
