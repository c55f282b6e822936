"""Code outside autograd that computes with trained tensors. This class stands for there being none."""

import torch

from .. import wire
from ..job import Job
from .adapters import Mapping, NamedModules


class Kernels:
    present = False
    """Such kernels keep a copy of the adapter, read quantised weights, and make ranks wait for each other."""

    def __init__(self, model: torch.nn.Module, job: Job) -> None:
        self.model = model
        self.job = job

    @staticmethod
    def is_in(model: torch.nn.Module) -> bool:
        return False

    def describe(self, setup: wire.Setup, called: set[int]) -> None:
        """Adds the kernels' own facts. `called` has the ids of the modules that have run."""

    def refresh(self) -> None:
        """Tells the kernels that values were assigned, or gradients dropped."""

    def manages(self, name: str) -> bool:
        """Tells whether rank 0 alone computes with a tensor of the module tree, and outside autograd."""
        return False

    def adds(self, name: str) -> bool:
        """Tells whether a tensor is saved under a key that the adapter's library does not load."""
        return False

    def outside_keys(self) -> dict[int, str]:
        """Returns the key that each tensor outside the module tree is saved under, by the tensor's id."""
        return {}

    def is_repeatable(self) -> bool:
        """Tells whether a backward pass gives managed tensors their gradient again, averaged over ranks."""
        return False

    def map_module(self, name: str, module: torch.nn.Module, mapping: Mapping) -> dict[str, str]:
        """Adds what the module trains outside the tree, and returns each such tensor's module."""
        return {}

    def adapted_routers(self, modules: NamedModules) -> list[str]:
        """Returns the routers that were turned into linear layers, so that they could be adapted."""
        return []
