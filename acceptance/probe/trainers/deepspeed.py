"""DeepSpeed. ZeRO steps flat partitions, and unscales and clips inside its step."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..layouts.zero import ENGINES
from ..patching import before, wrap
from ..tensors import squared
from . import ShardedOptimizer, Watch

_MODEL_TENSORS = ("bit16_groups", "bf16_groups", "fp16_groups")
_PARTITIONS = (
    "single_partition_of_fp32_groups",
    "fp32_groups_flat_partition",
    "fp32_partitioned_groups_flat",
)


class _Zero(ShardedOptimizer):
    def __init__(self, engine: Any) -> None:
        self._zero = engine.optimizer
        self.inner = self._zero.optimizer
        self.clip = float(engine.gradient_clipping() or 0)
        self.is_scaled = bool(engine.fp16_enabled())

    def _groups(self, names: tuple[str, ...]) -> list[dict[str, Any]]:
        """Each stage has its own name for the lists of tensors."""
        lists = next(getattr(self._zero, name) for name in names if hasattr(self._zero, name))
        owners = getattr(self._zero, "sub_group_to_group_id", None) or range(len(lists))
        groups = [group | {"params": []} for group in self.inner.param_groups]
        for index, tensors in enumerate(lists):
            groups[owners[index]]["params"] += tensors if isinstance(tensors, list) else [tensors]
        return groups

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self._groups(_MODEL_TENSORS)

    @property
    def flat(self) -> Any:
        groups = self._groups(_PARTITIONS)
        parts = (part for group in groups for part in group["params"])
        state = {part: self.inner.state.get(part, {}) | {"fp32 values": part} for part in parts}
        return SimpleNamespace(param_groups=groups, state=state)


class DeepSpeed(Watch):
    modules = ("deepspeed.runtime.engine",)

    @staticmethod
    def held_by_engine(module: torch.nn.Module) -> torch.nn.Module | None:
        is_engine = any(kind.__name__ == "DeepSpeedEngine" for kind in type(module).__mro__)
        return module.module if is_engine else None

    def attach(self, module: Any) -> None:
        self._optimizers: dict[int, _Zero] = {}
        before(module.DeepSpeedEngine, "backward", self._note_scale)
        wrap(module.DeepSpeedEngine, "_take_model_step", self._step)

    def _note_scale(self, engine: Any, *_args: object, **_kwargs: object) -> None:
        if engine.zero_optimization():
            self.events.loss_scaled(float(getattr(engine.optimizer, "loss_scale", 1)))

    def _step(self, step: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
        if not engine.zero_optimization():
            return step(engine, *args, **kwargs)
        if id(engine) not in self._optimizers:
            ENGINES.append(engine)
            self._optimizers[id(engine)] = _Zero(engine)
        self.events.sharded_step(self._optimizers[id(engine)])
        squared_norms: list[float] = []

        def note(optimizer: torch.optim.Optimizer, _args: object, options: dict[str, Any]) -> None:
            """Only here are gradients unscaled and clipped."""
            parts = (part for group in optimizer.param_groups for part in group["params"])
            factor = 1 if options.get("grad_scale") is None else float(options["grad_scale"])
            squared_norms.extend(factor**2 * squared(part.grad) for part in parts if part.grad is not None)

        hook = register_optimizer_step_pre_hook(note)
        try:
            result = step(engine, *args, **kwargs)
        finally:
            hook.remove()
        self.events.sharded_step_made(sum(squared_norms))
        return result


WATCH = DeepSpeed
