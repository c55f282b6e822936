"""Norms and digests of tensors, and the tensors within any value."""

import copy
import ctypes
import dataclasses
import hashlib
import math
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

Values = dict[str, torch.Tensor]
Tensors = Mapping[str, torch.Tensor]
Pairs = Iterator[tuple[str, torch.Tensor]]

_DTYPES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}
_AT_ONCE = 2**22


def dtype_name(dtype: torch.dtype) -> str:
    return _DTYPES.get(dtype, str(dtype).removeprefix("torch."))


def is_sharded(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "placements")


def can_move(value: torch.Tensor, learning_rate: float) -> torch.Tensor:
    """The elements in which a step of that size is not lost to rounding."""
    return value.abs().float() * torch.finfo(value.dtype).eps <= learning_rate


def gathered(tensor: torch.Tensor) -> torch.Tensor:
    """For a DTensor this is a collective."""
    tensor = tensor.detach()
    if is_sharded(tensor):
        tensor = tensor.to(tensor.device_mesh.device_type).full_tensor()
        tensor = tensor.wait() if hasattr(tensor, "wait") else tensor
    return tensor


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """A copy on the CPU, so it is for adapter tensors only."""
    return gathered(tensor).to("cpu", copy=True)


def memory_of(tensor: torch.Tensor) -> memoryview:
    """The bytes of a contiguous CPU tensor, for as long as it lives."""
    size = tensor.numel() * tensor.element_size()
    return memoryview((ctypes.c_char * size).from_address(tensor.data_ptr()) if size else b"")


def digest(tensors: Iterable[torch.Tensor]) -> str:
    state = hashlib.sha256()
    for tensor in tensors:
        block = tensor.detach().cpu().contiguous()
        state.update(memory_of(block))
    return state.hexdigest()[:32]


def squared(tensor: torch.Tensor) -> float:
    pieces = tensor.detach().reshape(-1).split(_AT_ONCE)
    return sum(float(torch.linalg.vector_norm(piece, dtype=torch.float64)) ** 2 for piece in pieces)


def norm(tensors: Iterable[torch.Tensor]) -> float:
    return math.sqrt(sum(squared(tensor) for tensor in tensors))


def ratio(part: float, size: float) -> float:
    return part / size if size else math.inf if part else 0.0


def relative_error(found: torch.Tensor, expected: torch.Tensor) -> float:
    return ratio(norm([found.float() - expected.float()]), norm([expected]))


def _is_record(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type) and hasattr(value, "__dict__")


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping):
        yield from tensors_in(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)
    elif _is_record(value):
        yield from tensors_in(vars(value))


def map_tensors(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Returns a value of the same structure, with each tensor changed."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, UserDict):  # Its items may also be read as attributes.
        return type(value)(map_tensors(value.data, change))
    if isinstance(value, Mapping):
        return {key: map_tensors(item, change) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_tensors(item, change) for item in value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*(map_tensors(item, change) for item in value))
    if _is_record(value) and next(tensors_in(value), None) is not None:
        changed = copy.copy(value)
        vars(changed).update(map_tensors(vars(value), change))
        return changed
    return value


def copied(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a copy on the CPU, outside autograd."""
    return tensor.detach().to("cpu", copy=True)


def spread(items: list[Any], count: int) -> list[Any]:
    """Up to `count` items, evenly spaced, the first and the last among them."""
    if len(items) <= count:
        return items
    return [items[round(at * (len(items) - 1) / (count - 1))] for at in range(count)]
