"""A verdict in the terminal: one table, then each failure in full, then the headline."""

from collections import Counter
from collections.abc import Callable, Iterator

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from acceptance.contracts.verdict import CheckResult, Verdict, status_of
from acceptance.reporting.text import inert

_STYLES = {"passed": "green", "rejected": "bold red", "inconclusive": "yellow"}
_RUN = "(run)"


def _value(value: float | str | None) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _failures(checks: list[CheckResult]) -> list[CheckResult]:
    """job.exit comes last: beside another failure it is usually the consequence."""
    return sorted(
        (check for check in checks if check.status == "failed"), key=lambda check: check.id == "job.exit"
    )


def _tally(checks: list[CheckResult]) -> str:
    counts = Counter(check.status for check in checks)
    return ", ".join(f"{count} {status}" for status, count in counts.most_common())


def _table(verdict: Verdict) -> Table:
    table = Table("Case", "Status", "Checks", "Time", "Failed", box=box.SIMPLE_HEAD, pad_edge=False)
    rows = [(_RUN, status_of(verdict.checks), verdict.checks, "")]
    rows += [(case.name, case.status, case.checks, f"{case.seconds:.0f} s") for case in verdict.cases]
    for name, status, checks, seconds in rows:
        failed = " ".join(check.id for check in _failures(checks))
        table.add_row(Text(name), Text(status, _STYLES[status]), _tally(checks), seconds, failed)
    for column in table.columns:
        column.overflow = "fold"
    return table


def _details(subject: str, checks: list[CheckResult]) -> Iterator[tuple[str, str]]:
    failures = _failures(checks)
    for check in failures:
        ranks = f", rank {', '.join(map(str, check.ranks))}" if check.ranks else ""
        yield f"FAILED {check.id} in {subject}{ranks}", "bold red"
        yield f"  {check.message}", ""
        if check.observed is not None:
            limit = "" if check.limit is None else f", limit: {_value(check.limit)}"
            yield f"  observed: {_value(check.observed)}{limit}", ""
    # A crash's log says more than the last lines of a run that ended well.
    for line in max((check.log_tail for check in failures), key=len, default=[]):
        yield f"  | {line}", "dim"
    for check in checks:
        if check.status == "waived":
            yield f"{check.id} in {subject}: {check.message}", "yellow"
        elif check.status == "not-applicable":
            yield f"{check.id} does not apply to {subject}: {check.message}", "dim"


def _open_questions(verdict: Verdict) -> Iterator[tuple[str, str]]:
    """Why checks did not run, once for each reason, unless a failure explains it."""
    groups = [verdict.checks] if verdict.status == "inconclusive" else []
    groups += [case.checks for case in verdict.cases if case.status == "inconclusive"]
    reasons: dict[str, list[str]] = {verdict.trouble: []} if verdict.trouble else {}
    for check in (check for checks in groups for check in checks if check.status == "not-run"):
        reasons.setdefault(check.message, []).append(check.id)
    for reason, names in reasons.items():
        which = ", ".join(dict.fromkeys(names)) if 0 < len(set(names)) <= 3 else "checks"
        yield f"NOT RUN {which}: {reason}", "yellow"


def headline(verdict: Verdict) -> str:
    counts = Counter(
        check.status for checks in (verdict.checks, *(c.checks for c in verdict.cases)) for check in checks
    )
    passed = sum(case.status == "passed" for case in verdict.cases)
    return (
        f"{verdict.status.upper()}: {passed} of {len(verdict.cases)} cases passed; "
        f"{counts['failed']} checks failed, "
        f"{counts['not-run']} not run, {counts['waived']} waived, {counts['not-applicable']} not applicable."
    )


def show_verdict(console: Console, verdict: Verdict, redact: Callable[[str], str]) -> None:
    console.print(_table(verdict))
    lines = list(_details("the run", verdict.checks))
    for case in verdict.cases:
        lines += _details(case.name, case.checks)
    lines += _open_questions(verdict)
    lines += [
        (f"Rerun: {case.rerun}", "") for case in verdict.cases if case.status != "passed" and case.rerun
    ]
    for line, style in [*lines, (headline(verdict), _STYLES[verdict.status])]:
        console.print(Text(inert(redact(line)), style), soft_wrap=True)
