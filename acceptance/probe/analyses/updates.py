"""Redoes the first updates with the optimizer's formula, from the gradients that it was given."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from .. import wire
from ..observers.groups import Group
from ..reference.updates import Muon, Store, in_8_bits
from ..subject.optimizers import Formula, formula_of
from ..subject.roles import has_role
from ..tensors import Tensors, norm, ratio
from ..trainers import ShardedOptimizer
from .replayer import Replayer

_NOISE_FACTOR = 2
_MOST_NOISE = 0.25
"""Beyond this share of an update, rounding would let a wrong one pass."""


class Due(NamedTuple):
    """A tensor's change in one step."""

    change: torch.Tensor
    slack: torch.Tensor | float
    """How far each element may be off."""
    noise: float
    """The norm of what the rounding of the optimizer's state does to the change."""


@dataclass
class Updates:
    worst: dict[int, wire.Update] = field(default_factory=dict)
    """By step."""
    judged: set[str] = field(default_factory=set)
    rounded_away: set[str] = field(default_factory=set)
    """Tensors in fp32 whose every change is too small to be stored."""


def _error(before: torch.Tensor, after: torch.Tensor, due: Due) -> float:
    """Returns the error of an update, beyond what storing the values and the state rounds away."""
    # The decay and the step are each rounded, and in fp32 the decay's own factor too.
    eps = torch.finfo(after.dtype).eps * (2 if after.dtype == torch.float32 else 1)
    rounding = eps * (before.abs().maximum(after.abs()).float() + 4 * due.change.abs())
    gap = ((after.float() - before.float() - due.change).abs() - rounding - due.slack).clamp(min=0)
    error = ratio(max(norm([gap]) - _NOISE_FACTOR * due.noise, 0), norm([due.change]))
    return math.inf if math.isnan(error) or not gap.isfinite().all() else error


def _store(formula: Formula, dtype: torch.dtype) -> Store | None:
    if formula.has_8_bits:
        return in_8_bits
    if dtype == torch.float32 and formula.rule is not Muon:
        return None
    return lambda tensor: tensor.to(dtype).float()


def _dues(replayer: Replayer, name: str, group_number: int, formula: Formula) -> Iterator[tuple[int, Due]]:
    """Yields them by each step's place among the kept ones."""
    opening = replayer.training.history.opening
    first = opening[0].masters.get(name, opening[0].values[name])
    store = _store(formula, first.dtype)
    exact = formula.rule(first.float(), None)
    rounded = formula.rule(first.float(), store) if store else None
    for at, step in enumerate(opening):
        if name not in step.gradients:
            continue
        given = (step.masters.get(name, step.values[name]).float(), step.gradients[name].float())
        settings = formula.settings(step.settings[group_number])
        change = exact.change(*given, settings)
        if rounded is None:
            yield at, Due(change, exact.slack, 0.0)
            continue
        gap = (rounded.change(*given, settings) - change).abs()
        yield at, Due(change, rounded.slack, norm([(gap - rounded.slack).clamp(min=0)]))


def _results(replayer: Replayer) -> list[tuple[Tensors, Tensors]]:
    """Returns the values and the masters after each kept step.

    After a longer run, the trainer may have gone back to its best checkpoint, so the last step is left out.
    """
    history = replayer.training.history
    if len(history.snapshots) == 1:
        return [(replayer.final, replayer.training.final_masters)]
    return [(step.values, step.masters) for step in history.opening[1:]]


def _redo(replayer: Replayer, name: str, group_number: int, formula: Formula, updates: Updates) -> None:
    opening = replayer.training.history.opening
    results = _results(replayer)
    is_lost = []
    is_noisy = False
    for at, due in _dues(replayer, name, group_number, formula):
        step = opening[at]
        before = step.values[name]
        if before.dtype == torch.float32 and due.change.any():
            is_lost.append((before + 0.9 * due.change).equal(before))
        if not due.noise <= _MOST_NOISE * norm([due.change]):
            is_noisy = True
        elif at < len(results):
            values, masters = results[at]
            error = _error(before, values[name], due)
            if name in masters:
                error = max(error, _error(step.masters[name], masters[name], due))
            number = step.facts.number
            if number not in updates.worst or error > updates.worst[number].error:
                updates.worst[number] = wire.Update(step=number, name=name, error=error, rule=formula.name)
    if is_lost and all(is_lost):
        updates.rounded_away.add(name)
    if not is_noisy:
        updates.judged.add(name)


def _formula(replayer: Replayer, group: Group, name: str) -> Formula | None:
    """Kernels outside autograd may change a gradient after it was read. ZeRO steps flat partitions."""
    entry = replayer.adapter.get(name)
    if entry is None or entry.external:
        return None
    is_flat = isinstance(group.optimizer, ShardedOptimizer)
    optimizer = getattr(group.optimizer, "inner", group.optimizer)
    formula = formula_of(optimizer, group.settings, replayer.initial[name], replayer.job.optimizer)
    if formula and formula.leaves_the_ends_to_adam and has_role(name, "embedding-or-head"):
        return None
    return formula if formula and (formula.rule.is_by_element or not is_flat) else None


def replay_updates(replayer: Replayer) -> Updates:
    updates = Updates()
    for group_number, group in enumerate(replayer.training.groups):
        for name in group.names:
            formula = _formula(replayer, group, name)
            if formula is not None:
                _redo(replayer, name, group_number, formula, updates)
    return updates
