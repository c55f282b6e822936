"""`fully_shard`: parameters, gradients and optimizer state are DTensors."""

import torch

from ..tensors import gathered, is_sharded
from . import Layout


def _offset(tensor: torch.Tensor) -> int | None:
    """Where the local shard starts in the flat tensor, if it is one run of it."""
    start = 0
    rows = tensor.shape[0] if tensor.dim() else 1
    for axis, placement in enumerate(tensor.placements if is_sharded(tensor) else ()):
        if placement.is_replicate():
            continue
        if type(placement).__name__ != "Shard" or placement.dim != 0:
            return None
        chunk = -(-rows // tensor.device_mesh.size(axis))
        skipped = min(chunk * tensor.device_mesh.get_local_rank(axis), rows)
        start += skipped
        rows = min(chunk, rows - skipped)
    return int(start * tensor.shape[1:].numel())


class Fsdp2(Layout):
    sharding = "fsdp2"
    collective = True

    @staticmethod
    def holds_for(model: torch.nn.Module) -> bool:
        return any(map(is_sharded, model.parameters()))

    def gathered_gradient(self, parameter: torch.Tensor) -> torch.Tensor | None:
        return None if parameter.grad is None else gathered(parameter.grad)

    def is_split(self, parameter: torch.Tensor) -> bool:
        return is_sharded(parameter)

    def part(self, tensor: torch.Tensor) -> tuple[torch.Tensor, int | None]:
        return (tensor.detach().to_local(), _offset(tensor)) if is_sharded(tensor) else super().part(tensor)

    def assign(self, parameter: torch.Tensor, value: torch.Tensor) -> None:
        if is_sharded(parameter):
            from torch.distributed.tensor import distribute_tensor

            mesh = parameter.device_mesh
            value = distribute_tensor(value.to(mesh.device_type), mesh, parameter.placements).to_local()
        self.part(parameter)[0].copy_(value)

    def _call_all(self, method: str, *args: object) -> None:
        for module in (module for module in self.model.modules() if hasattr(type(module), method)):
            getattr(module, method)(*args)

    def settle(self) -> None:
        """The root is left gathered after a forward pass, and would not see a changed shard."""
        self._call_all("reshard")

    def prepare_backward(self) -> None:
        """It reduces the probe's gradients too. Its settings must be torch's, not the trainer's."""
        self._call_all("set_requires_gradient_sync", True)
        self._call_all("set_gradient_divide_factor", None)


LAYOUT = Fsdp2
