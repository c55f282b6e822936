"""Where what was trained differs from the plan: the model's own weights, or an adapter of some kind."""

import re
from collections.abc import Iterator

from acceptance.checks.findings import Mismatch
from acceptance.checks.placement import some
from acceptance.checks.roles import Roles
from acceptance.contracts.expected import Expected, Weights
from acceptance.contracts.rank import Setup
from acceptance.probe.naming import matches, unfold

_LAYER = re.compile(r"\.(\d+)\.([^.]+)")


def other_method(expected: Expected, setup: Setup) -> str | None:
    """Then none of the planned settings can be compared."""
    if setup.weights and not (expected.weights or expected.may_train_everything):
        count = len(list(unfold(setup.weights.trained)))
        return (
            f"{count} of the model's own tensors were trained, and the case plans an adapter. "
            "If that is meant, set 'trains: all', or list their patterns there."
        )
    if expected.weights and not setup.weights:
        return "An adapter was trained, and the case plans to train the model's own weights."
    kind = setup.adapter_kind or ("LORA" if setup.lora else None)
    if expected.adapter_kind and kind and kind != expected.adapter_kind:
        return f"The adapter is of the kind {kind}, and the case plans {expected.adapter_kind}."
    return None


def _is_planned(planned: Weights, name: str, depth: int) -> bool:
    if planned == Weights() or any(matches(name, pattern) for pattern in planned.patterns):
        return True
    if not (planned.layers and (place := _LAYER.search(name))):
        return False
    layers = range(depth)[-planned.layers :] if planned.layers > 0 else range(-planned.layers)
    return int(place[1]) in layers and (not planned.parts or place[2].startswith(tuple(planned.parts)))


def weight_mismatches(planned: Weights, setup: Setup, roles: Roles) -> Iterator[Mismatch]:
    """Trainers differ in whether they freeze what text does not reach."""
    if not (found := setup.weights):
        return
    trained, frozen = (
        [name for name in unfold(names) if not roles.is_idle(name)] for names in (found.trained, found.frozen)
    )
    of_text = (name for name in trained + frozen if roles.is_trained_for_images(name) is None)
    depth = 1 + max((int(place[1]) for name in of_text if (place := _LAYER.search(name))), default=0)

    def is_planned(name: str) -> bool:
        return _is_planned(planned, name, depth) and not roles.is_frozen(name)

    if wrong := [name for name in frozen if is_planned(name)]:
        yield some(wrong), "frozen", "trained"
    if wrong := [n for n in trained if not (is_planned(n) or roles.has(n, "new-head"))]:
        yield some(wrong), "trained", "frozen"
    for pattern in planned.patterns if not planned.layers else ():
        if not any(matches(name, pattern) for name in trained + frozen):
            yield f"the number of tensors that match {pattern!r}", 0, "at least 1"
    if found.untied:
        yield "the head", "apart from the embedding", "tied to it"
