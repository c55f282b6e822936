"""Redoes the first updates with AdamW's formula, from the gradients that the optimizer was given."""

import math
import re
from itertools import pairwise
from typing import Any

import torch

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


def replay_updates(replayer: Replayer) -> list[dict[str, Any]]:
    """The worst tensor of each update. In 16 bits, the optimizer's own rounding could not be repeated."""
    adam, worst = replayer.training.adam, []
    if adam is None:
        return []
    moments = {
        name: _Moments(replayer.final[name], adam)
        for name, entry in replayer.adapter.items()
        if entry.optimized and not entry.external and entry.parameter.dtype == torch.float32
    }
    steps = ((snapshot.facts, *snapshot.load()) for snapshot in replayer.training.history.opening)
    for (facts, before, gradients), (_, after, _) in pairwise(steps):
        replayer.recorder.beat()
        errors = {}
        for name in (name for name in moments if name in gradients):
            direction = moments[name].direction(gradients[name].float())
            errors[name] = min(
                _error(
                    before[name], after[name], -facts["learning_rate"] * (direction + decay * before[name])
                )
                for decay in {adam.weight_decay, 0 if _MAY_BE_SPARED.search(name) else adam.weight_decay}
            )
        if errors:
            name = max(errors, key=errors.__getitem__)
            worst.append({"step": facts["number"], "name": name, "error": errors[name]})
    return worst
