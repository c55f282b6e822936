"""Which parts of a case's training no formula judges, at any depth. There, it is compared with a release."""

from collections.abc import Callable
from contextlib import suppress

from acceptance.checks.case_facts import CaseFacts
from acceptance.checks.findings import NotRunError
from acceptance.checks.layers import layers_of
from acceptance.checks.outcomes import outcome
from acceptance.checks.specification import DECLARED

_FP32_ROUNDING = 1e-7


def _stands_down(name: str, case: CaseFacts) -> bool:
    """One that fails or does not run keeps the gate shut by itself, unless it is waived."""
    status = outcome(name, case).status
    return status == "not-applicable" or (name in case.policy.waive and status != "passed")


def _model(case: CaseFacts) -> bool:
    if _stands_down("model.layers", case) or _stands_down("grad.layers", case):
        return True
    layers = layers_of(case)
    is_partial = layers.uncovered.count > 0 or any(part.reason for part in layers.parts)
    return layers.source != "formulas" or is_partial


def _replay(name: str) -> Callable[[CaseFacts], bool]:
    def is_beyond(case: CaseFacts) -> bool:
        if DECLARED[name].is_asked_for(case.plan.settings):
            return _stands_down(name, case)
        return not case.expected.objective or case.expected.objective_is_a_guess

    return is_beyond


def _update(case: CaseFacts) -> bool:
    """Tensors within autograd have a formula under a known optimizer. In 16 bits alone it is coarse."""
    if _stands_down("adapter.moved", case) or any(setup.external_tensors for setup in case.setups.values()):
        return True
    first = case.ranks()[0]
    coverage = case.each("coverage", lambda facts: facts.coverage)[0]
    has_moved = any(step.learning_rate or step.update_norm for step in first.steps)
    if has_moved and not coverage.updates:
        return True
    if coverage.without_formula is not None:
        return bool(coverage.without_formula or coverage.coarse)
    optimizers = {group.optimizer for group in case.setups[0].groups or ()}
    is_half = first.trace is not None and any(unit.rounding > _FP32_ROUNDING for unit in first.trace.units)
    return len(optimizers) > 1 or is_half


_PARTS = {
    "model": _model,
    "loss": _replay("loss.replay"),
    "gradient": _replay("grad.replay"),
    "update": _update,
}


def beyond_formulas(case: CaseFacts) -> list[str]:
    parts = []
    for part, is_beyond in _PARTS.items():
        with suppress(NotRunError):  # The formula's own check says so.
            if is_beyond(case):
                parts.append(part)
    return parts
