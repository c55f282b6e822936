"""Did anything judge the loss? Otherwise a case would pass on checks that hold for any objective."""

from acceptance.checks.case_facts import CaseFacts
from acceptance.checks.declaration import check
from acceptance.checks.findings import NotRunError, finding
from acceptance.checks.outcomes import counts, outcome, was_judged
from acceptance.checks.sameness import line_to_paste, why_no_release
from acceptance.contracts.verdict import CheckResult


def _by_comparison(case: CaseFacts) -> CheckResult | None:
    """Another case counts only if something has judged that one's loss."""
    if not case.format.records("trace"):
        return None
    release = outcome("same.release", case)
    if release.status == "waived":
        return finding("waived", f"Nothing judged the loss. {release.message}")
    if counts("same.release", case) and case.baseline:
        return finding("passed", f"The loss and the gradient were compared with {case.baseline.releases}.")
    for name, twin in case.twins.items() if counts("same.case", case) else ():
        if (result := outcome("loss.judged", twin)).status in ("passed", "waived"):
            message = f"The loss and the gradient were compared with case {name}. There: {result.message}"
            return finding(result.status, message)
    return None


def _cure(case: CaseFacts) -> str:
    waiver = "Choose an objective that is recomputed, or accept the gap with 'waive: {loss.judged: REASON}'."
    release = outcome("same.release", case)
    if not case.format.records("trace"):
        return waiver
    if release.status == "not-applicable" and case.baseline and not why_no_release(case):
        return f"{release.message} To release its fix, add this to the case: {line_to_paste(case.baseline)}"
    return f"Nor was it compared with a release: {release.message} {waiver}"


@check("loss.judged", "standard")
def loss_judged(case: CaseFacts) -> CheckResult:
    for name, what in (("loss.replay", "loss"), ("grad.replay", "gradient")):
        result = outcome(name, case)
        if result.status == "not-run" and name not in case.policy.waive:
            raise NotRunError(result.message)
        if was_judged(name, case):
            continue
        if compared := _by_comparison(case):
            return compared
        raise NotRunError(
            f"Nothing judged the {what}, so a wrong one would pass. {result.message} {_cure(case)}"
        )
    return finding("passed", "The loss and the gradient were both recomputed.")
