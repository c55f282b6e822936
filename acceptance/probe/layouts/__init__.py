"""Where the shards of a model's parameters, gradients and optimizer state are, and how to read and set them.

`Layout` itself is that of a replicated model. Each module here has a subclass, `LAYOUT`, which overrides what
differs.
"""

from importlib import import_module
from pkgutil import iter_modules
from typing import Any

import torch

from .. import wire
from ..tensors import whole


def shape_of(tensor: torch.Tensor) -> torch.Size:
    """Returns the whole tensor's shape. Under ZeRO-3 a parameter is empty between its uses."""
    return torch.Size(getattr(tensor, "ds_shape", tensor.shape))


class Layout:
    sharding: wire.Sharding = "replicated"
    collective = False
    """Whether ranks may wait for each other inside a pass."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.model = model

    @staticmethod
    def holds_for(model: torch.nn.Module) -> bool:
        return True

    def describe(self, setup: wire.Setup) -> None:
        """Adds the facts that only this layout has."""

    def whole(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy on the CPU. It may be a collective, so it is for adapter tensors only."""
        return whole(tensor)

    def gathered_gradient(self, parameter: torch.Tensor) -> torch.Tensor | None:
        """Whole, and on its device."""
        return parameter.grad

    def gradient(self, parameter: torch.Tensor) -> torch.Tensor | None:
        gradient = self.gathered_gradient(parameter)
        return None if gradient is None else whole(gradient)

    def master(self, parameter: torch.Tensor) -> torch.Tensor | None:
        """Returns a copy of the fp32 values that the optimizer keeps for a 16-bit tensor, if it has any."""
        return None

    def is_split(self, parameter: torch.Tensor) -> bool:
        """Whether ranks hold parts of it. Any backward pass then leaves the mean gradient over ranks."""
        return False

    def part(self, tensor: torch.Tensor) -> tuple[torch.Tensor, int | None]:
        """What this rank holds, and where that starts in the flat tensor if it is one run of it."""
        return tensor.detach(), 0

    def state(self, optimizer: torch.optim.Optimizer, parameter: torch.Tensor) -> dict[str, Any]:
        return {
            key: self.part(value)[0] if torch.is_tensor(value) else value
            for key, value in optimizer.state.get(parameter, {}).items()
        }

    def assign(self, parameter: torch.Tensor, value: torch.Tensor) -> None:
        parameter.detach().copy_(value)

    def assign_part(self, parameter: torch.Tensor, value: torch.Tensor) -> None:
        self.part(parameter)[0].copy_(value)

    def take_over(self, trained: list[torch.Tensor]) -> None:
        """Once training has ended, before the first pass of the probe's own."""

    def settle(self) -> None:
        """Before values are read or assigned, after a pass."""

    def prepare_backward(self) -> None:
        """For a pass of the probe's own."""


def has_flat_shards(model: torch.nn.Module) -> bool:
    """FSDP1 joins tensors into flat ones, for which there is no layout."""
    return any(type(module).__name__ == "FullyShardedDataParallel" for module in model.modules())


def layout_of(model: torch.nn.Module) -> Layout:
    for module in iter_modules(__path__):
        kind: type[Layout] = import_module(f".{module.name}", __name__).LAYOUT
        if kind.holds_for(model):
            return kind(model)
    return Layout(model)
