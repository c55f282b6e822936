"""Where a model's parameters, gradients and optimizer state live, and how to read and change them.

`Layout` itself is that of a replicated model. Each module here has a subclass, `LAYOUT`, which overrides what
differs. Those that hold for a model are combined, as KT's is with FSDP2's.
"""

from importlib import import_module
from pkgutil import iter_modules
from typing import Any

import torch

from .. import wire
from ..job import Job
from ..reference.recording import Adapter
from ..tensors import whole


class Layout:
    sharding: wire.Sharding = "replicated"
    collective = False
    """Whether ranks may wait for each other inside a pass."""
    keeps_a_copy = False
    """Whether kernels compute with a copy of the adapter, and read quantised weights by themselves."""

    def __init__(self, model: torch.nn.Module, job: Job) -> None:
        self.model, self.job = model, job

    @staticmethod
    def holds_for(model: torch.nn.Module) -> bool:
        return True

    def describe(self, setup: wire.Setup, called: set[int]) -> None:
        """`called` has the ids of the modules that have run."""

    def whole(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy on the CPU. It may be a collective, so it is for adapter tensors only."""
        return whole(tensor)

    def gathered_gradient(self, parameter: torch.Tensor) -> torch.Tensor | None:
        """Whole, and on its device."""
        return parameter.grad

    def gradient(self, parameter: torch.Tensor) -> torch.Tensor | None:
        return None if (gradient := self.gathered_gradient(parameter)) is None else whole(gradient)

    def is_split(self, parameter: torch.Tensor) -> bool:
        """Whether ranks hold parts of it. Any backward pass then leaves the mean gradient over ranks."""
        return False

    def part(self, tensor: torch.Tensor) -> tuple[torch.Tensor, int | None]:
        """What this rank holds, and where that starts in the flat tensor if it is one run of it."""
        return tensor.detach(), 0

    def state(self, optimizer: torch.optim.Optimizer, parameter: torch.Tensor) -> dict[str, Any]:
        return {
            key: self.part(one)[0] if torch.is_tensor(one) else one
            for key, one in optimizer.state.get(parameter, {}).items()
        }

    def assign(self, parameter: torch.Tensor, value: torch.Tensor) -> None:
        parameter.detach().copy_(value)

    def assign_part(self, parameter: torch.Tensor, value: torch.Tensor) -> None:
        self.part(parameter)[0].copy_(value)

    def take_over(self, trained: list[torch.Tensor]) -> None:
        """Once training has ended, before the first pass of the probe's own."""

    def settle(self) -> None:
        """Before values are read or assigned, after a pass."""

    def refresh(self) -> None:
        """After values are assigned, or gradients dropped."""

    def prepare_backward(self) -> None:
        """For a pass of the probe's own."""

    def manages(self, name: str) -> bool:
        """Whether rank 0 alone computes with a tensor of the module tree, and outside autograd."""
        return False

    def adds(self, name: str) -> bool:
        """Whether a tensor is saved under a key that peft does not load."""
        return False

    def outside_keys(self) -> dict[int, str]:
        """For each tensor outside the module tree, by id: the key that it is saved under."""
        return {}

    def repeats_managed(self) -> bool:
        """Whether a backward pass gives managed tensors their gradient again, averaged over ranks."""
        return False

    def map_module(
        self, name: str, module: torch.nn.Module, names: dict[int, str], adapter: Adapter
    ) -> dict[str, str]:
        """Adds what the module trains outside the tree. Returns each such tensor's module."""
        return {}

    def routers(self) -> list[str]:
        """Those that were turned into linear layers, so that peft would adapt them."""
        return []


def layout_of(model: torch.nn.Module, job: Job) -> Layout:
    kinds = (import_module(f".{module.name}", __name__).LAYOUT for module in iter_modules(__path__))
    layout: Layout = type("Combined", (*(kind for kind in kinds if kind.holds_for(model)), Layout), {})(
        model, job
    )
    return layout
