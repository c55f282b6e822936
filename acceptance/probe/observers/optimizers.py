"""Sees optimizers, schedulers, fp16 scalers and clipping, whoever makes them."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..blame import own_work
from ..layouts import Layout
from ..patching import before, wrap
from ..tensors import digest, whole

_SCHEDULER_KEYS = ("last_epoch", "base_lrs", "_last_lr")


def _parameter_ids(optimizer: torch.optim.Optimizer) -> set[int]:
    return {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}


class Optimizers:
    def __init__(
        self,
        on_step: Callable[[Any], None],
        on_skip: Callable[[], None],
        on_scale: Callable[[float], None],
        on_clip: Callable[[float, float], None],
    ) -> None:
        self._on_step, self._on_skip, self._on_scale, self._on_clip = on_step, on_skip, on_scale, on_clip
        self._made: list[weakref.ref[Any]] = []
        self._schedulers: list[weakref.ref[Any]] = []
        self._scaler: Any = None
        self._steps = 0
        self._undo = [
            register_optimizer_step_pre_hook(self._before_step).remove,
            before(torch.optim.Optimizer, "__init__", self._collector(self._made)),
            before(torch.optim.lr_scheduler.LRScheduler, "__init__", self._collector(self._schedulers)),
            before(torch.amp.GradScaler, "scale", self._note_scale),
            wrap(torch.amp.GradScaler, "step", self._scaler_step),
            wrap(torch.nn.utils, "clip_grad_norm_", self._clip),
            wrap(torch.nn.utils.clip_grad, "clip_grad_norm_", self._clip),
        ]
        if hasattr(torch.nn.utils, "clip_grads_with_norm_"):
            self._undo.append(before(torch.nn.utils, "clip_grads_with_norm_", self._note_clip))

    @staticmethod
    def _collector(references: list[weakref.ref[Any]]) -> Callable[..., None]:
        return lambda instance, *_args, **_kwargs: references.append(weakref.ref(instance))

    def close(self) -> None:
        for undo in reversed(self._undo):
            undo()

    def beside(self, optimizer: torch.optim.Optimizer) -> list[Any]:
        """The stepping optimizer, and any other whose parameters have gradients too."""
        others = (reference() for reference in self._made)
        return [optimizer] + [
            other
            for other in others
            if other is not None
            and other not in (optimizer, getattr(optimizer, "inner", None))
            and any(
                p.grad is not None for group in getattr(other, "param_groups", ()) for p in group["params"]
            )
        ]

    def _before_step(self, optimizer: torch.optim.Optimizer, _args: object, _kwargs: object) -> None:
        # A fused optimizer is called even after an overflow, and skips the update itself.
        overflow = getattr(optimizer, "found_inf", None)
        if overflow is None or not float(overflow):
            self._steps += 1
            self._on_step(optimizer)

    def _note_scale(self, scaler: torch.amp.GradScaler, *_args: object, **_kwargs: object) -> None:
        self._scaler = scaler
        self._on_scale(float(scaler.get_scale()))

    def _scaler_step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        steps = self._steps
        result = step(*args, **kwargs)
        if self._steps == steps and args[0].is_enabled():
            self._on_skip()
        return result

    def _clip(
        self, clip: Callable[..., Any], parameters: Any, max_norm: float, *args: Any, **kwargs: Any
    ) -> Any:
        total = clip(parameters, max_norm, *args, **kwargs)
        self._note_clip(parameters, max_norm, total)
        return total

    @own_work
    def _note_clip(
        self, parameters: Any, max_norm: float, total_norm: torch.Tensor, *_args: object, **_kwargs: object
    ) -> None:
        self._on_clip(float(max_norm), float(whole(total_norm)))

    def state_digests(self, optimizers: list[torch.optim.Optimizer], layout: Layout) -> dict[str, str]:
        """All of the optimizers' and schedulers' state that decides the next update."""
        states: dict[str, list[torch.Tensor]] = defaultdict(list)
        groups = [(optimizer, group) for optimizer in optimizers for group in optimizer.param_groups]
        for optimizer, group in groups:
            for parameter in group["params"]:
                for key, value in layout.state(optimizer, parameter).items():
                    if isinstance(value, int | float) or (torch.is_tensor(value) and key == "step"):
                        states[key].append(torch.tensor(float(value)))
                    elif torch.is_tensor(value):
                        states[key].append(value)
        parts = {f"optimizer {key}": digest(tensors) for key, tensors in states.items()}
        parts["learning rate"] = repr([float(group["lr"]) for _, group in groups][:16])
        ours = set().union(*map(_parameter_ids, optimizers))
        schedulers = (reference() for reference in self._schedulers)
        parts["scheduler"] = repr(
            [
                {key: getattr(scheduler, key, None) for key in _SCHEDULER_KEYS}
                for scheduler in schedulers
                if scheduler is not None and _parameter_ids(scheduler.optimizer) & ours
            ]
        )[:1000]
        if self._scaler is not None:
            parts["fp16 scaler"] = repr(self._scaler.state_dict())
        return parts
