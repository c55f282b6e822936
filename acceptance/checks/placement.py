"""Where the adapter differs from the plan, module by module."""

import math
import re
from collections.abc import Iterator
from typing import TypeVar

from acceptance.checks.findings import Mismatch
from acceptance.checks.roles import Roles
from acceptance.contracts.expected import Adapter
from acceptance.contracts.rank import Adapted, Placement
from acceptance.probe.naming import unfold

Value = TypeVar("Value")


def _named(name: str, names: list[str] | str) -> bool:
    if isinstance(names, str):
        return bool(names and re.fullmatch(names, name))
    return any(f".{name}".endswith(f".{one}") for one in names)


def _by_pattern(name: str, patterns: dict[str, Value], usual: Value | None) -> Value | None:
    return next((value for key, value in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", name)), usual)


def _in_layers(planned: Adapter, name: str) -> bool:
    lists = "|".join(planned.layer_lists) or "[^.]*"
    number = re.search(rf"(?:^|\.)(?:{lists})\.(?P<number>\d+)\.", name)
    return not planned.layers or bool(number and int(number["number"]) in planned.layers)


def _is_asked(planned: Adapter, name: str, ends: set[str]) -> bool:
    inside_copy = any(f".{copy}." in f".{name}." for copy in planned.copies or ())
    if inside_copy or _named(name, planned.excluded):
        return False
    if planned.targets == "all-linear":
        return name not in ends and _in_layers(planned, name)
    whole = isinstance(planned.targets, str) or name in (planned.targets or ())
    return _named(name, planned.targets or []) and (whole or _in_layers(planned, name))


def _aliases(name: str, found: Placement) -> list[str]:
    """Returns the names by which a config may mean a parameter of fused experts."""
    module, _, parameter = name.rpartition(".")
    parts = (*(found.fused_layers or {}).get(parameter, ()), parameter)
    return [name, module, *(f"{module}{expert}.{part}" for part in parts for expert in ("", ".0"))]


def _settings(
    planned: Adapter, layers: Adapted, name: str, found: Placement, roles: Roles
) -> Iterator[Mismatch]:
    options = [
        (
            _by_pattern(alias, planned.ranks, planned.rank),
            _by_pattern(alias, planned.alphas, planned.alpha),
        )
        for alias in (_aliases(name, found) if layers.fused else [name])
    ]
    # Where peft fuses an expert's gate and up projections, it doubles the rank and alpha for them.
    sizes = (1, 2) if layers.fused and roles.has(name, "two-projections") else (1,)
    fitting = [
        (rank, alpha) for rank, alpha in options if rank is None or layers.rank in (rank * n for n in sizes)
    ]
    scalings = [
        due
        for rank, alpha in fitting
        for n in {1, layers.rank // (rank or layers.rank)}
        for due in ([None] if alpha is None else planned.scalings(n * (rank or layers.rank), n * alpha))
    ]
    if not fitting:
        yield f"the LoRA rank of {name}", layers.rank, options[0][0]
    elif not any(due is None or math.isclose(layers.scaling, due, rel_tol=1e-6) for due in scalings):
        yield f"the LoRA scaling of {name}", layers.scaling, scalings[0]
    if planned.dropout is not None and not math.isclose(layers.dropout, planned.dropout, abs_tol=1e-9):
        yield f"the LoRA dropout of {name}", layers.dropout, planned.dropout
    if planned.dora not in (None, layers.dora):
        yield f"DoRA in {name}", "on" if layers.dora else "off", "on" if planned.dora else "off"


def some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if names[3:] else "")


def _may_be_left_out(name: str, roles: Roles) -> bool:
    """Tells whether a linear layer may have no adapter, though all of them are to."""
    is_optional = roles.has(name, "optional-target") and not roles.is_trained_for_images(name)
    return is_optional or roles.has(name, "read-directly") or roles.is_idle(name)


def _places(planned: Adapter, found: Placement, roles: Roles) -> Iterator[Mismatch]:
    ends, every = set(unfold(found.ends)), planned.targets == "all-linear"
    adapted = {name: layers.fused for layers in found.adapted for name in unfold(layers.modules)}
    bare = [name for name in unfold(found.bare) if not (every and _may_be_left_out(name, roles))]
    absent = [
        name
        for name in bare
        if _is_asked(planned, name, ends)
        and not roles.is_frozen(name)
        and not any(name.startswith(f"{copy}.") for copy in unfold(found.copies))
    ]
    absent += [one for one in planned.parameters if not any(_named(name, [one]) for name in adapted)]
    experts = (name for name in unfold(found.bare_experts or ()) if _named(name, planned.parameters))
    absent += [name for name in experts if _in_layers(planned, name) and not _named(name, planned.excluded)]
    if absent:
        yield "the adapter", f"absent from {some(absent)}", "on each target module"
    unasked = [
        name
        for name, fused in adapted.items()
        if not (_named(name, planned.parameters) or (planned.ties and name in ends))
        and not any(_is_asked(planned, alias, ends) for alias in (_aliases(name, found) if fused else [name]))
    ]
    unasked += [name for name in adapted if roles.is_frozen(name)]
    if unasked:
        yield "the adapter", f"on {some(unasked)}", "on the target modules alone"


def _copies(planned: Adapter, names: list[str], found: Placement, roles: Roles) -> Iterator[Mismatch]:
    copies, ends = list(unfold(found.copies)), set(unfold(found.ends))
    lacking = [name for name in unfold(found.bare) if _named(name, names)]
    lacking += [name for name in names if not any(copy.endswith(name) for copy in copies) and not lacking]
    if lacking:
        yield some(lacking), "not trained whole", "trained whole"
    unasked = [
        name
        for name in copies
        if not (name.endswith(tuple(names)) or roles.has(name, "new-head"))
        and not (planned.ties and name in ends)
    ]
    if unasked:
        yield some(unasked), "trained whole", "frozen"


def placement_mismatches(planned: Adapter, found: Placement, rank: int, roles: Roles) -> Iterator[Mismatch]:
    if not found.adapted:
        yield "LoRA", "no LoRA layer", f"rank {planned.rank}"
        return
    for layers in found.adapted:
        wrong = (list(_settings(planned, layers, name, found, roles)) for name in unfold(layers.modules))
        yield from next(filter(None, wrong), ())
    if planned.targets is not None:
        yield from _places(planned, found, roles)
    if planned.copies is not None:
        yield from _copies(planned, planned.copies, found, roles)
    # Another rank's shard may be empty.
    if planned.starts_at_zero == found.started and (found.started or rank == 0):
        starts = ("as a change", "as no change")
        yield "the adapter's start", starts[not found.started], starts[found.started]
