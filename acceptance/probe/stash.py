"""Tensors that wait on disk. A large MoE's adapter has gigabytes, and is read back a tensor at a time."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path

import torch

from .tensors import memory_of
from .weight_files import Stored, read_elements


class Stash(Mapping[str, torch.Tensor]):
    def __init__(self, path: Path, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
        self._path = path
        self.folder = path.parent
        self.factor = 1.0
        self._stored: dict[str, Stored] = {}
        with path.open("wb") as file:
            for name, tensor in tensors:
                read = partial(read_elements, path, file.tell(), tensor.dtype)
                self._stored[name] = Stored(tuple(tensor.shape), read)
                block = tensor.detach().cpu().contiguous()
                file.write(memory_of(block))

    def __getitem__(self, name: str) -> torch.Tensor:
        tensor = self._stored[name].load()
        return tensor if self.factor == 1 else tensor * self.factor

    def __contains__(self, name: object) -> bool:
        return name in self._stored

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)

    def discard(self) -> None:
        self._path.unlink()
