"""Redoes the first updates with AdamW's formula, from the gradients that the optimizer was given."""

import math
import re

import torch

from .. import wire
from ..observers.trainer import Adam
from ..tensors import norm, ratio
from .replayer import Replayer

# Trainers differ in which of these they spare from weight decay.
_MAY_BE_SPARED = re.compile("bias|norm|^(?!.*lora_)", re.IGNORECASE)


class _Moments:
    def __init__(self, like: torch.Tensor, adam: Adam) -> None:
        self._adam, self._count = adam, 0
        self._mean, self._square = torch.zeros_like(like), torch.zeros_like(like)

    def direction(self, gradient: torch.Tensor) -> torch.Tensor:
        adam = self._adam
        self._count += 1
        self._mean.lerp_(gradient, 1 - adam.adam_beta1)
        self._square.lerp_(gradient.square(), 1 - adam.adam_beta2)
        spread = (self._square / (1 - adam.adam_beta2**self._count)).sqrt() + adam.adam_epsilon
        return self._mean / (1 - adam.adam_beta1**self._count) / spread


def _error(before: torch.Tensor, after: torch.Tensor, due: torch.Tensor) -> float:
    """Beyond what storing the new value rounds away."""
    rounding = 2 * torch.finfo(after.dtype).eps * norm([after])
    error = ratio(max(norm([after - before - due]) - rounding, 0), norm([due]))
    return math.inf if math.isnan(error) else error


def replay_updates(replayer: Replayer) -> list[wire.Update]:
    """The worst tensor of each update. In 16 bits, the optimizer's own rounding could not be repeated."""
    adam, steps = replayer.training.adam, replayer.training.history.opening
    if adam is None:
        return []
    # After a longer run, the trainer may have gone back to its best checkpoint.
    results = [step.values for step in steps[1:]] if len(replayer.snapshots) > 1 else [replayer.final]
    worst: dict[int, wire.Update] = {}
    for name, entry in replayer.adapter.items():
        if not entry.optimized or entry.external or entry.parameter.dtype != torch.float32:
            continue
        moments = _Moments(replayer.final[name], adam)
        for step, result in zip(steps, results, strict=False):
            if name in step.gradients:
                direction, before = moments.direction(step.gradients[name].float()), step.values[name]
                error = min(
                    _error(before, result[name], -step.facts.learning_rate * (direction + decay * before))
                    for decay in {adam.weight_decay, 0 if _MAY_BE_SPARED.search(name) else adam.weight_decay}
                )
                if (number := step.facts.number) not in worst or error > worst[number].error:
                    worst[number] = wire.Update(step=number, name=name, error=error)
    return [worst[number] for number in sorted(worst)]
