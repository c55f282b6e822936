"""How the optimizer groups the trained tensors."""

from typing import Any, NamedTuple

import torch

from .. import wire
from ..naming import fold
from ..subject.subject import Subject

_FEW = 16
_MOST = 256


class Group(NamedTuple):
    """One of an optimizer's groups, with all others that have the same settings."""

    optimizer: torch.optim.Optimizer
    at: int
    names: list[str]
    facts: wire.OptimizerGroup

    @property
    def settings(self) -> dict[str, Any]:
        """They are looked up each time, since loading an optimizer's state replaces its groups."""
        group = self.optimizer.param_groups[self.at]
        # A scheduler changes a learning rate that is a tensor in place.
        numbers = {key: float(group[key]) for key in ("lr",) if torch.is_tensor(group.get(key))}
        return {key: value for key, value in group.items() if key != "params"} | numbers


def _number(value: Any) -> float | None:
    return float(value) if isinstance(value, int | float | torch.Tensor) else None


def _describe(optimizer: torch.optim.Optimizer, group: dict[str, Any]) -> wire.OptimizerGroup:
    return wire.OptimizerGroup(
        tensors=[],
        optimizer=type(getattr(optimizer, "inner", optimizer)).__name__,
        peak=_number(group.get("max_lr") or group.get("initial_lr")),
        betas=[float(beta) for beta in group.get("betas") or ()],
        epsilon=_number(group.get("eps")),
        weight_decay=_number(group.get("weight_decay")),
    )


def optimizer_groups(optimizers: list[torch.optim.Optimizer], subject: Subject) -> list[Group]:
    name_of = {id(entry.parameter): name for name, entry in subject.adapter.items()}
    name_of |= {id(parameter): name for name, parameter in subject.unsampled.items()}
    name_of |= {id(master): name for name, master in subject.loops_masters.items()}
    groups: dict[str, Group] = {}
    for optimizer in optimizers:
        for at, group in enumerate(optimizer.param_groups):
            names = [name_of[id(parameter)] for parameter in group["params"] if id(parameter) in name_of]
            if not names:
                continue
            facts = _describe(optimizer, group)
            # Without a scheduler, groups that start alike may part later.
            may_part = facts.peak is None and len(optimizer.param_groups) <= _FEW
            others = {key: value for key, value in group.items() if isinstance(value, int | float | tuple)}
            key = repr((id(optimizer), at if may_part else None, facts, others))
            groups.setdefault(key, Group(optimizer, at, [], facts)).names.extend(names)
    for joined in groups.values():
        joined.facts.tensors = fold(joined.names)
    return list(groups.values())[:_MOST]
