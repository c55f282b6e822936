"""DeepSpeed's ZeRO. It splits optimizer state over ranks, at stage 2 gradients, and at 3 weights too."""

from typing import Any, cast

import torch
import torch.distributed as dist

from .. import wire
from . import Layout

ENGINES: list[Any] = []
"""Each engine that has stepped."""
_PROBE = -1


def _engine_of(model: torch.nn.Module) -> Any:
    return next((engine for engine in ENGINES if model in engine.module.modules()), None)


class Zero(Layout):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__(model)
        self._engine = _engine_of(model)
        self._held: set[int] | None = None
        """The ids of the tensors that stay gathered, once the probe has taken over."""
        stage = int(self._engine.zero_optimization_stage())
        self.sharding = cast(wire.Sharding, f"zero{stage}")
        self.collective = stage == 3

    @staticmethod
    def holds_for(model: torch.nn.Module) -> bool:
        return _engine_of(model) is not None

    def describe(self, setup: wire.Setup) -> None:
        if self.sharding == "zero3":
            setup.persistent_tensors = sum(
                getattr(parameter, "ds_persist", False) for parameter in self.model.parameters()
            )

    def is_split(self, parameter: torch.Tensor) -> bool:
        return hasattr(parameter, "ds_tensor") and id(parameter) not in (self._held or ())

    def part(self, tensor: torch.Tensor) -> tuple[torch.Tensor, int | None]:
        if not self.is_split(tensor):
            return super().part(tensor)
        start = dist.get_rank(tensor.ds_process_group) * tensor.ds_tensor.numel()
        return tensor.ds_tensor.detach()[: max(tensor.ds_numel - start, 0)], start

    def whole(self, tensor: torch.Tensor) -> torch.Tensor:
        """Not through DeepSpeed's own gathering, which would disturb its prefetching."""
        if not self.is_split(tensor):
            return super().whole(tensor)
        shard = tensor.ds_tensor.detach().to(self._engine.device)
        group = tensor.ds_process_group
        parts = [torch.empty_like(shard) for _ in range(dist.get_world_size(group))]
        dist.all_gather(parts, shard.contiguous(), group)
        return torch.cat(parts)[: tensor.ds_numel].view(tensor.ds_shape).cpu()

    def gathered_gradient(self, parameter: torch.Tensor) -> torch.Tensor | None:
        if self._held is not None:
            return parameter.grad
        if hasattr(parameter, "ds_tensor"):
            from deepspeed.utils import safe_get_full_grad

            return safe_get_full_grad(parameter) if parameter.requires_grad else None
        return parameter.get_full_hp_grad() if hasattr(parameter, "_hp_mapping") else None

    def master(self, parameter: torch.Tensor) -> torch.Tensor | None:
        from deepspeed.utils import safe_get_full_fp32_param

        master = safe_get_full_fp32_param(parameter) if parameter.requires_grad else None
        return None if master is None else super().whole(master)

    def take_over(self, trained: list[torch.Tensor]) -> None:
        """The reference's gradients are autograd's, and owe nothing to ZeRO's reduction."""
        zero = self._engine.optimizer
        for hook in (*zero._grad_acc_hooks, *getattr(zero, "_leaf_module_hooks", ())):
            hook.remove()
        for parameter in trained:
            if hasattr(parameter, "ds_tensor"):
                value = self.whole(parameter)
                parameter.all_gather()
                parameter.ds_active_sub_modules.add(_PROBE)  # So it is never released.
                parameter.detach().copy_(value)
            parameter.grad = None
        self._held = set(map(id, trained))

    def assign_part(self, parameter: torch.Tensor, value: torch.Tensor) -> None:
        if self.is_split(parameter):
            parameter.ds_active_sub_modules.clear()
            parameter.partition()  # A small tensor stays gathered, and would not see its changed part.
        super().assign_part(parameter, value)


LAYOUT = Zero
