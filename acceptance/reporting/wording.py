"""The words that every rendering of a verdict shares."""

from collections import Counter
from collections.abc import Iterator

from acceptance.contracts.verdict import CheckResult, Verdict


def value(figure: float | str | None) -> str:
    return f"{figure:.4g}" if isinstance(figure, float) else figure or ""


def measurement(check: CheckResult) -> str | None:
    limit = "" if check.limit is None else f", limit: {value(check.limit)}"
    return None if check.observed is None else f"observed: {value(check.observed)}{limit}"


def place(case: str | None, check: CheckResult) -> str:
    ranks = f", rank {', '.join(map(str, check.ranks))}" if check.ranks else ""
    return f"{check.id} in {case or 'the run'}{ranks}"


def failures(checks: list[CheckResult]) -> list[CheckResult]:
    """job.exit comes last: beside another failure it is usually the consequence."""
    return sorted(
        (check for check in checks if check.status == "failed"), key=lambda check: check.id == "job.exit"
    )


def telling_log(checks: list[CheckResult]) -> list[str]:
    """A crash's log says more than the last lines of a run that ended well."""
    return max((check.log_tail for check in failures(checks)), key=len, default=[])


def tally(checks: list[CheckResult]) -> str:
    counts = Counter(check.status for check in checks)
    return ", ".join(f"{count} {status}" for status, count in counts.most_common())


def open_questions(verdict: Verdict) -> Iterator[str]:
    """Why checks did not run, once for each reason, unless a failure explains it."""
    groups = [verdict.checks] if verdict.status == "inconclusive" else []
    groups += [case.checks for case in verdict.cases if case.status == "inconclusive"]
    reasons: dict[str, list[str]] = {verdict.trouble: []} if verdict.trouble else {}
    for check in (check for checks in groups for check in checks if check.status == "not-run"):
        reasons.setdefault(check.message, []).append(check.id)
    for reason, names in reasons.items():
        which = ", ".join(dict.fromkeys(names)) if 0 < len(set(names)) <= 3 else "checks"
        yield f"NOT RUN {which}: {reason}"


def remarks(verdict: Verdict) -> list[str]:
    return [
        *(f"Untested, and allowed by the config: {file.filename}" for file in verdict.untested),
        *(
            f"Unchecked in {case.name}, though the case states them: {', '.join(case.unchecked)}"
            for case in verdict.cases
            if case.unchecked and case.status == "passed"
        ),
        *verdict.notes,
    ]


def headline(verdict: Verdict) -> str:
    counts = Counter(check.status for _, checks in verdict.groups for check in checks)
    passed = sum(case.status == "passed" for case in verdict.cases)
    cases = (
        f"{passed} of {len(verdict.cases)} cases passed"
        if verdict.cases
        else f"{counts['passed']} checks passed"
    )
    untested = f" {len(verdict.untested)} file(s) untested." if verdict.untested else ""
    return (
        f"{verdict.status.upper()}: {cases}; {counts['failed']} checks failed, "
        f"{counts['not-run']} not run, {counts['waived']} waived, "
        f"{counts['not-applicable']} not applicable.{untested}"
    )
