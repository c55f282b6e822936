"""Redoes the first updates with AdamW's formula, from the gradients that the optimizer was given."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from .. import wire
from ..observers.groups import Group
from ..tensors import norm, ratio
from .replayer import Replayer


class Adam(NamedTuple):
    beta1: float
    beta2: float
    epsilon: float
    weight_decay: float


class _Moments:
    """Adam's state for one tensor. At step t, with the gradient g:

    m = beta1 * m + (1 - beta1) * g
    v = beta2 * v + (1 - beta2) * g ** 2
    direction = (m / (1 - beta1 ** t)) / (sqrt(v / (1 - beta2 ** t)) + epsilon)
    change = -learning_rate * (direction + weight_decay * weight)
    """

    def __init__(self, like: torch.Tensor, adam: Adam) -> None:
        self._adam = adam
        self._count = 0
        self._mean = torch.zeros_like(like)
        self._square = torch.zeros_like(like)

    def direction(self, gradient: torch.Tensor) -> torch.Tensor:
        adam = self._adam
        self._count += 1
        self._mean.lerp_(gradient, 1 - adam.beta1)
        self._square.lerp_(gradient.square(), 1 - adam.beta2)
        spread = (self._square / (1 - adam.beta2**self._count)).sqrt() + adam.epsilon
        return self._mean / (1 - adam.beta1**self._count) / spread


def _error(before: torch.Tensor, after: torch.Tensor, due: torch.Tensor) -> float:
    """Returns the error of an update, beyond what storing the new value rounds away."""
    rounding = 2 * torch.finfo(after.dtype).eps * norm([after])
    error = ratio(max(norm([after - before - due]) - rounding, 0), norm([due]))
    return math.inf if math.isnan(error) else error


def _adam_of(group: Group, *, asked: bool) -> Adam | None:
    """Unless AdamW was asked for, only torch's own is known to follow the formula."""
    facts = group.facts
    settings = group.settings
    is_adamw = type(group.optimizer) is torch.optim.AdamW or (
        type(group.optimizer) is torch.optim.Adam and not facts.weight_decay
    )
    # Cyclic schedules change the first beta at each step.
    usual = is_adamw and not any(map(settings.get, ("amsgrad", "maximize", "base_momentum")))
    if len(facts.betas) != 2 or not (asked or usual):
        return None
    return Adam(facts.betas[0], facts.betas[1], facts.epsilon or 0.0, facts.weight_decay or 0.0)


def _updates_of(replayer: Replayer, name: str, group_number: int, adam: Adam) -> Iterator[wire.Update]:
    history = replayer.training.history
    # After a longer run, the trainer may have gone back to its best checkpoint.
    results = (
        [step.values for step in history.opening[1:]] if len(history.snapshots) > 1 else [replayer.final]
    )
    moments = _Moments(replayer.final[name], adam)
    for step, result in zip(history.opening, results, strict=False):
        if name not in step.gradients or not step.facts.rates:
            continue
        before = step.values[name]
        direction = moments.direction(step.gradients[name].float())
        due = -step.facts.rates[group_number] * (direction + adam.weight_decay * before)
        yield wire.Update(step=step.facts.number, name=name, error=_error(before, result[name], due))


def replay_updates(replayer: Replayer) -> list[wire.Update]:
    """Returns the worst tensor of each update. In 16 bits, the optimizer's rounding could not be repeated."""
    worst: dict[int, wire.Update] = {}
    for group_number, group in enumerate(replayer.training.groups):
        adam = _adam_of(group, asked=replayer.job.adamw)
        if adam is None:
            continue
        for name in group.names:
            entry = replayer.adapter.get(name)
            if entry is None or entry.external or entry.parameter.dtype != torch.float32:
                continue
            for update in _updates_of(replayer, name, group_number, adam):
                if update.step not in worst or update.error > worst[update.step].error:
                    worst[update.step] = update
    return [worst[step] for step in sorted(worst)]
