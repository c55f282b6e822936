"""What each check finds in a case, before the config's waivers."""

from collections.abc import Callable

from acceptance.checks.case_facts import CaseFacts
from acceptance.checks.declaration import JUDGES
from acceptance.checks.findings import NotRunError, finding
from acceptance.checks.specification import DECLARED
from acceptance.contracts.verdict import CheckResult


def named(name: str, result: CheckResult) -> CheckResult:
    return result.model_copy(update={"id": name})


def attempt(name: str, check: Callable[[], CheckResult]) -> CheckResult:
    try:
        return named(name, check())
    except NotRunError as error:
        return named(name, finding("not-run", str(error)))
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        message = f"The evidence contradicts itself ({type(error).__name__}: {error}). Run again."
        return named(name, finding("not-run", message))


def _measured(name: str, case: CaseFacts) -> CheckResult:
    for read in DECLARED[name].reads_for(case.expected):
        case.ensure_stated(read)
    return JUDGES[name](case)


def _outcome(name: str, case: CaseFacts) -> CheckResult:
    if reason := DECLARED[name].why_not(case.expected):
        return named(name, finding("not-applicable", reason))
    if name in case.lacking:
        message = "The release that made this evidence did not have the check. A new run would get it."
        return named(name, finding("not-applicable", message))
    if not case.started:
        return named(name, finding("not-run", case.trouble or "No job was started."))
    return attempt(name, lambda: _measured(name, case))


def outcome(name: str, case: CaseFacts) -> CheckResult:
    if name not in case.outcomes:
        case.outcomes[name] = _outcome(name, case)
    return case.outcomes[name].model_copy()


def was_judged(name: str, case: CaseFacts) -> bool:
    is_asked_for = DECLARED[name].is_asked_for(case.plan.settings)
    return is_asked_for and outcome(name, case).status in ("passed", "failed")


def counts(name: str, case: CaseFacts) -> bool:
    """A failure that is waived holds the wheel to nothing."""
    return was_judged(name, case) and (
        name not in case.policy.waive or outcome(name, case).status == "passed"
    )
