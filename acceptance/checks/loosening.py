"""Which limits a config has made wider than their defaults."""

from contextlib import suppress

from acceptance.checks.case_facts import CaseFacts
from acceptance.checks.findings import NotRunError
from acceptance.checks.layers import layers_of
from acceptance.checks.specification import DECLARED
from acceptance.checks.tolerances import REQUIRED_DROP, RESUMED_LOSS_MARGIN, Precision
from acceptance.contracts.config import Overfit
from acceptance.contracts.performance import Budgets

_OF_DRIFT = ("max_slowdown", "max_memory_increase")


def _precision(name: str, case: CaseFacts) -> Precision:
    """The one whose default the check takes. Without evidence, the strictest."""
    with suppress(NotRunError):
        return layers_of(case).dtype if name.endswith(".layers") else case.precision
    return "fp32"


def _is_wider(name: str, stated: float, case: CaseFacts) -> bool:
    if DECLARED[name].tolerance:
        return stated > case.default_tolerance(name, _precision(name, case))
    if name == "loss.falls":
        return stated < REQUIRED_DROP
    if name == "loss.overfit":
        return stated < (case.plan.settings.overfit or Overfit()).drop
    if name == "resume.continuity":
        return stated > RESUMED_LOSS_MARGIN
    if name == "loss.holdout":
        with suppress(NotRunError):
            return stated > case.each("holdout", lambda facts: facts.holdout)[0].before
    return False


def loosened(case: CaseFacts) -> list[str]:
    stated = case.policy.tolerances
    names = [name for name in stated if case.applies(name) and _is_wider(name, stated[name], case)]
    budgets, defaults = case.policy.budgets, Budgets()
    if case.applies("baseline.drift") and any(
        getattr(budgets, key) > getattr(defaults, key) for key in _OF_DRIFT
    ):
        names.append("baseline.drift")
    if case.plan.settings.baseline and case.format.widens_the_comparison(budgets):
        names.append("same.release")
    return sorted(set(names))
