"""Sees optimizers, schedulers, fp16 scalers and clipping, whoever makes them."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..blame import own_work
from ..layouts import Layout
from ..patching import before, is_the_probes, wrap
from ..tensors import digest, whole
from ..trainers import ShardedOptimizer

_SCHEDULER_KEYS = ("last_epoch", "base_lrs", "_last_lr")


@dataclass
class Clip:
    """The clipping that was seen since the last step."""

    limit: float | None = None
    """Of the norm."""
    norm: float | None = None
    """Before clipping."""
    value: float | None = None
    """The limit of each element, where gradients are clipped by value."""


def _parameter_ids(optimizer: torch.optim.Optimizer) -> set[int]:
    return {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}


def _has_gradients(optimizer: Any) -> bool:
    groups = getattr(optimizer, "param_groups", ())
    return any(parameter.grad is not None for group in groups for parameter in group["params"])


def _collector(references: list[weakref.ref[Any]]) -> Callable[..., None]:
    return lambda instance, *_args, **_kwargs: references.append(weakref.ref(instance))


def _alive(references: list[weakref.ref[Any]]) -> list[Any]:
    return [instance for reference in references if (instance := reference()) is not None]


class Optimizers:
    def __init__(
        self,
        *,
        on_made: Callable[[Any], None],
        on_step: Callable[[Any], None],
        on_repeated_closure: Callable[[], object],
        on_skip: Callable[[], None],
        on_scale: Callable[[float], None],
    ) -> None:
        """`on_step` is called once the gradients are complete, and before the update."""
        self.steps = 0
        self._on_made = on_made
        self._on_step = on_step
        self._on_repeated_closure = on_repeated_closure
        self._on_skip = on_skip
        self._on_scale = on_scale
        self._made: list[weakref.ref[Any]] = []
        self._schedulers: list[weakref.ref[Any]] = []
        self._scaler: Any = None
        self._clip = Clip()
        self._undo = [
            register_optimizer_step_pre_hook(self._before_step).remove,
            wrap(torch.optim.Optimizer, "__init__", self._make),
            before(torch.optim.lr_scheduler.LRScheduler, "__init__", _collector(self._schedulers)),
            before(torch.amp.GradScaler, "scale", self._note_scale),
            wrap(torch.amp.GradScaler, "step", self._scaler_step),
        ]
        for owner in (torch.nn.utils, torch.nn.utils.clip_grad):
            self._undo.append(wrap(owner, "clip_grad_norm_", self._clip_norm))
            self._undo.append(before(owner, "clip_grad_value_", self._note_clip_value))
        if hasattr(torch.nn.utils, "clip_grads_with_norm_"):
            self._undo.append(before(torch.nn.utils, "clip_grads_with_norm_", self._note_clip_norm))

    def close(self) -> None:
        for undo in reversed(self._undo):
            undo()

    def _make(self, initialise: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any) -> None:
        initialise(optimizer, *args, **kwargs)
        self._made.append(weakref.ref(optimizer))
        own_work(self._on_made)(optimizer)

    def beside(self, optimizer: torch.optim.Optimizer) -> list[Any]:
        """Returns the stepping optimizer, and any other whose parameters have gradients too."""
        known = (optimizer, getattr(optimizer, "inner", None))
        return [
            optimizer,
            *(other for other in _alive(self._made) if other not in known and _has_gradients(other)),
        ]

    @property
    def any_was_made(self) -> bool:
        return bool(self._made)

    def take_clip(self) -> Clip:
        clip = self._clip
        self._clip = Clip()
        return clip

    def _before_step(
        self, optimizer: torch.optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        """`args` starts with the optimizer. A closure makes the step's last passes, and is waited for."""
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._note_step(optimizer)
            return None
        if is_the_probes(closure):  # A subclass hands it on to its base.
            return None
        if len(args) > 1:
            return (args[0], self._observed(closure, optimizer), *args[2:]), kwargs
        return args, kwargs | {"closure": self._observed(closure, optimizer)}

    def _observed(self, closure: Callable[..., Any], optimizer: torch.optim.Optimizer) -> Callable[..., Any]:
        """A line search calls it again at other weights, and only the first call is of this step's."""
        calls = 0

        def observed(*args: Any, **kwargs: Any) -> Any:
            nonlocal calls
            result = closure(*args, **kwargs)
            calls += 1
            if calls == 1:
                self._note_step(optimizer)
            else:
                self._on_repeated_closure()
            return result

        return observed

    def _note_step(self, optimizer: torch.optim.Optimizer) -> None:
        # A fused optimizer is called even after an overflow, and skips the update itself.
        overflow = getattr(optimizer, "found_inf", None)
        if overflow is None or not float(overflow):
            self.steps += 1
            self._on_step(optimizer)

    def _note_scale(self, scaler: torch.amp.GradScaler, *_args: object, **_kwargs: object) -> None:
        self._scaler = scaler
        self._on_scale(float(scaler.get_scale()))

    def _scaler_step(self, step: Callable[..., Any], scaler: Any, *args: Any, **kwargs: Any) -> Any:
        steps = self.steps
        result = step(scaler, *args, **kwargs)
        if self.steps == steps and scaler.is_enabled():
            self._on_skip()
        return result

    def _clip_norm(
        self, clip: Callable[..., Any], parameters: Any, max_norm: float, *args: Any, **kwargs: Any
    ) -> Any:
        total_norm = clip(parameters, max_norm, *args, **kwargs)
        self._note_clip_norm(parameters, max_norm, total_norm)
        return total_norm

    @own_work
    def _note_clip_norm(
        self, parameters: Any, max_norm: float, total_norm: torch.Tensor, *_args: object, **_kwargs: object
    ) -> None:
        self._clip.limit = float(max_norm)
        self._clip.norm = float(whole(total_norm))

    def _note_clip_value(self, parameters: Any, clip_value: float, *_args: object, **_kwargs: object) -> None:
        self._clip.value = float(clip_value)

    def state_digests(self, stepping: list[Any], layout: Layout) -> dict[str, str]:
        """Returns digests of all the optimizers' and schedulers' state that decides the next update."""
        optimizers = [
            optimizer.flat if isinstance(optimizer, ShardedOptimizer) else optimizer for optimizer in stepping
        ]
        groups = [(optimizer, group) for optimizer in optimizers for group in optimizer.param_groups]
        states: dict[str, list[torch.Tensor]] = defaultdict(list)
        for optimizer, group in groups:
            for parameter in group["params"]:
                for key, value in layout.state(optimizer, parameter).items():
                    if isinstance(value, int | float) or (torch.is_tensor(value) and key == "step"):
                        states[key].append(torch.tensor(float(value)))
                    elif torch.is_tensor(value):
                        states[key].append(value)
        parts = {f"optimizer {key}": digest(tensors) for key, tensors in states.items()}
        parts["learning rate"] = repr([float(group["lr"]) for _, group in groups][:16])
        trained = set().union(*map(_parameter_ids, optimizers))
        schedulers = [
            scheduler
            for scheduler in _alive(self._schedulers)
            if _parameter_ids(scheduler.optimizer) & trained
        ]
        schedules = [
            {key: getattr(scheduler, key, None) for key in _SCHEDULER_KEYS} for scheduler in schedulers
        ]
        parts["scheduler"] = repr(schedules)[:1000]
        if self._scaler is not None:
            parts["fp16 scaler"] = repr(self._scaler.state_dict())
        return parts
