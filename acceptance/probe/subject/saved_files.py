"""Reads what a trainer saved: safetensors, anything from `torch.save`, and distributed checkpoints."""

import json
import pickle
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from ..tensors import is_sharded
from ..weight_files import Stored, read_index

Index = dict[str, Stored]

_DISTRIBUTED_METADATA = ".metadata"
_NEEDED_FOR_TENSORS = ("torch._utils", "torch._tensor", "torch.storage", "collections", "copyreg", "_codecs")
_CONTAINERS = ("dict", "list", "set", "tuple", "object")
_DEEPEST = 64


class _Unknown(dict[Any, Any]):
    """Stands for an object of a class that the trainer defined, and keeps only its state."""

    def __init__(self, *_args: object, **_kwargs: object) -> None:
        super().__init__()

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            self.update(state)

    def append(self, item: Any) -> None:
        self[len(self)] = item


class _TensorUnpickler(pickle.Unpickler):
    """A script's own classes are gone once it has ended, and are not needed to find its tensors."""

    def find_class(self, module: str, name: str) -> Any:
        if module in (*_NEEDED_FOR_TENSORS, "torch") or name in _CONTAINERS:
            return super().find_class(module, name)
        return _Unknown


def _flattened(value: Any, path: tuple[str, ...], seen: set[int]) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield ".".join(path), value
    elif isinstance(value, Mapping | list | tuple) and id(value) not in seen and len(path) < _DEEPEST:
        seen.add(id(value))
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        for key, item in items:
            step = () if key in ("_modules", "_parameters") else (str(key),)
            yield from _flattened(item, (*path, *step), seen)


def _torch_file(path: Path) -> Index:
    unpickling = SimpleNamespace(Unpickler=_TensorUnpickler, __name__="pickle")
    content = torch.load(path, "cpu", unpickling, weights_only=False, mmap=True)
    return {
        key: Stored.of(tensor) for key, tensor in _flattened(content, (), set()) if not is_sharded(tensor)
    }


def _distributed_checkpoint(folder: Path) -> Index:
    import torch.distributed.checkpoint as checkpoint

    entries = checkpoint.FileSystemReader(folder).read_metadata().state_dict_metadata

    def stored(key: str, entry: Any) -> Stored:
        def read(start: int, stop: int) -> torch.Tensor:
            state = {key: torch.empty(entry.size, dtype=entry.properties.dtype)}
            checkpoint.load(state, storage_reader=checkpoint.FileSystemReader(folder), no_dist=True)
            return state[key].reshape(-1)[start:stop]

        return Stored(tuple(entry.size), read, coded=not entry.properties.dtype.is_floating_point)

    return {key: stored(key, entry) for key, entry in entries.items() if hasattr(entry, "size")}


def _index(path: Path) -> Index:
    # A file that cannot be read, or that holds something else, holds no trained tensor.
    with suppress(Exception):
        if path.name == _DISTRIBUTED_METADATA:
            return _distributed_checkpoint(path.parent)
        if path.suffix == ".safetensors":
            return read_index(path)
        if zipfile.is_zipfile(path):
            return _torch_file(path)
    return {}


def loadable_weights(folder: Path, indexes: dict[str, Index]) -> Index:
    """Returns what transformers would load. Of several shards, that is only what their index leads to."""
    listing = next(folder.glob("*model.*.index.json"), None)
    if listing is None or "model.safetensors" in indexes:
        whole = (index for name, index in indexes.items() if "-of-0" not in name)
        return {key: stored for index in whole for key, stored in index.items()}
    with suppress(ValueError, KeyError, AttributeError):
        places = json.loads(listing.read_bytes())["weight_map"].items()
        return {key: indexes[name][key] for key, name in places if key in indexes.get(name, ())}
    return {}


class SavedFiles:
    """The floating-point tensors in a folder, by each file's path within it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._index = cache(_index)

    def _indexes(self, pattern: str) -> dict[str, Index]:
        indexes = {}
        for path in sorted(filter(Path.is_file, self.folder.glob(pattern))):
            index = {key: stored for key, stored in self._index(path).items() if not stored.coded}
            if index:
                indexes[str(path.relative_to(self.folder))] = index
        return indexes

    def at_the_top(self) -> dict[str, Index]:
        return self._indexes("*")

    def at_any_depth(self) -> dict[str, Index]:
        return self._indexes("**/*")
