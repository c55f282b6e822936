"""Frozen weights that a library has quantised as it loaded them."""

from typing import Any

import torch

from ..layouts import shape_of
from ..reference.recording import FP8, CannotRebuildError
from ..tensors import is_sharded
from .adapters import Mapping


def _sharded_state(module: torch.nn.Module) -> Any:
    """`fully_shard` puts a plain tensor in the place of a 4-bit weight. Its layer keeps the scales."""
    weight = module._parameters.get("weight")
    return getattr(module, "quant_state", None) if weight is not None and is_sharded(weight) else None


def is_bitsandbytes(module: torch.nn.Module, weight: torch.Tensor) -> bool:
    is_packed = weight is module._parameters.get("weight") and _sharded_state(module) is not None
    return is_packed or type(weight).__module__.startswith("bitsandbytes")


def packed_weights(model: torch.nn.Module) -> set[int]:
    """Returns their ids. Codes may be stored as floats, which are then not the weight's values."""
    own = ((module, weight) for module in model.modules() for weight in module.parameters(recurse=False))
    return {id(weight) for module, weight in own if is_bitsandbytes(module, weight)}


def quantised_bits(model: torch.nn.Module) -> int | None:
    kinds = {type(parameter).__name__ for parameter in model.parameters()}
    if "Params4bit" in kinds or any(_sharded_state(module) is not None for module in model.modules()):
        return 4
    return 8 if "Int8Params" in kinds else None


def must_stay_in_training_mode(module: torch.nn.Module) -> bool:
    """In evaluation mode on a CPU, bitsandbytes repacks such a layer's weight for good."""
    return type(module).__name__ == "Linear4bit"


def map_frozen_weight(name: str, module: torch.nn.Module, weight: torch.Tensor, mapping: Mapping) -> None:
    """Tells the reference how a weight is rounded, if it is."""
    if ".experts." in name and not shape_of(weight).numel():
        return
    if is_bitsandbytes(module, weight):
        state = module.state_dict()
        if (scales := _sharded_state(module)) is not None:
            state |= {f"weight.{key}": value for key, value in scales.as_dict(packed=True).items()}
        mapping.adapter.quantised[name] = {key: mapping.layout.whole(value) for key, value in state.items()}
        if weight.dtype == torch.int8:
            mapping.adapter.rounded[name] = 8  # So are its inputs.
    elif weight.is_floating_point() and weight.element_size() == 1:
        mapping.adapter.rounded[name] = FP8  # Its kernels round their inputs alike.
    elif not weight.is_floating_point() or "torchao" in type(weight).__module__:
        raise CannotRebuildError(f"{name} was quantised as it was loaded, in a form that is not read")
