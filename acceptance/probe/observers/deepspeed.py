"""ZeRO steps flat partitions. This shows its steps as those of an optimizer on the model's tensors."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..layouts.zero import ENGINES
from ..patching import before, wrap
from ..tensors import squared


class Unflattened:
    def __init__(self, engine: Any) -> None:
        self._zero, self.clip = engine.optimizer, float(engine.gradient_clipping() or 0)
        self.scaled = bool(engine.fp16_enabled())
        self.inner = self._zero.optimizer

    def _groups(self, *names: str) -> list[dict[str, Any]]:
        lists = next(getattr(self._zero, name) for name in names if hasattr(self._zero, name))
        owners = getattr(self._zero, "sub_group_to_group_id", None) or range(len(lists))
        groups = [group | {"params": []} for group in self.inner.param_groups]
        for at, own in enumerate(lists):
            groups[owners[at]]["params"] += own if isinstance(own, list) else [own]
        return groups

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self._groups("bit16_groups", "bf16_groups", "fp16_groups")

    @property
    def flat(self) -> Any:
        """This rank's partitions, with their fp32 values as a part of their state."""
        names = (
            "single_partition_of_fp32_groups",
            "fp32_groups_flat_partition",
            "fp32_partitioned_groups_flat",
        )
        groups = self._groups(*names)
        parts = (part for group in groups for part in group["params"])
        state = {part: self.inner.state.get(part, {}) | {"fp32 values": part} for part in parts}
        return SimpleNamespace(param_groups=groups, state=state)


class DeepSpeedWatch:
    def __init__(
        self,
        on_step: Callable[[Unflattened], None],
        on_given: Callable[[float], None],
        on_scale: Callable[[float], None],
    ) -> None:
        self._on_step, self._on_given, self._on_scale = on_step, on_given, on_scale
        self.stepping = False

    def attach(self, module: Any) -> None:
        """Called with `deepspeed.runtime.engine`."""
        before(module.DeepSpeedEngine, "backward", self._note_scale)
        wrap(module.DeepSpeedEngine, "_take_model_step", self._step)

    def _note_scale(self, engine: Any, *_args: object, **_kwargs: object) -> None:
        if engine.zero_optimization():
            self._on_scale(float(getattr(engine.optimizer, "loss_scale", 1)))

    def _step(self, step: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
        if not engine.zero_optimization():
            return step(engine, *args, **kwargs)
        ENGINES.setdefault(id(engine.module), (engine, Unflattened(engine)))
        self._on_step(ENGINES[id(engine.module)][1])
        given: list[float] = []

        def note(optimizer: torch.optim.Optimizer, _args: object, options: dict[str, Any]) -> None:
            """Only here are gradients unscaled and clipped."""
            parts = (part for group in optimizer.param_groups for part in group["params"])
            factor = 1 if options.get("grad_scale") is None else float(options["grad_scale"])
            given.extend(factor**2 * squared(part.grad) for part in parts if part.grad is not None)

        handle, self.stepping = register_optimizer_step_pre_hook(note), True
        try:
            result = step(engine, *args, **kwargs)
        finally:
            handle.remove()
            self.stepping = False
        self._on_given(sum(given))
        return result
