"""Frozen weights that a library has quantised as it loaded them."""

import torch

from ..layouts import shape_of
from ..reference.recording import FP8, CannotRebuildError
from .adapters import Mapping


def is_bitsandbytes(weight: torch.Tensor) -> bool:
    return type(weight).__module__.startswith("bitsandbytes")


def quantised_bits(model: torch.nn.Module) -> int | None:
    kinds = {type(parameter).__name__ for parameter in model.parameters()}
    if "Params4bit" in kinds:
        return 4
    return 8 if "Int8Params" in kinds else None


def must_stay_in_training_mode(module: torch.nn.Module) -> bool:
    """In evaluation mode on a CPU, bitsandbytes repacks such a layer's weight for good."""
    return type(module).__name__ == "Linear4bit"


def map_frozen_weight(name: str, module: torch.nn.Module, weight: torch.Tensor, mapping: Mapping) -> None:
    """Tells the reference how a weight is rounded, if it is."""
    if ".experts." in name and not shape_of(weight).numel():
        return
    if is_bitsandbytes(weight):
        state = module.state_dict()
        mapping.adapter.quantised[name] = {key: mapping.layout.whole(value) for key, value in state.items()}
        if weight.dtype == torch.int8:
            mapping.adapter.rounded[name] = 8  # So are its inputs.
    elif weight.is_floating_point() and weight.element_size() == 1:
        mapping.adapter.rounded[name] = FP8  # Its kernels round their inputs alike.
    elif not weight.is_floating_point() or "torchao" in type(weight).__module__:
        raise CannotRebuildError(f"{name} was quantised as it was loaded, in a form that is not read")
