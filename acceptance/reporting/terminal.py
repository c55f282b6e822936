"""A verdict in the terminal: what a pass proves or a failure's likely cause, a table, then the details."""

from collections.abc import Callable, Iterable, Iterator

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from acceptance.contracts.verdict import CheckResult, Verdict, status_of
from acceptance.reporting import scope, wording
from acceptance.reporting.text import inert

_STYLES = {"passed": "green", "rejected": "bold red", "inconclusive": "yellow"}


def _table(verdict: Verdict) -> Table:
    table = Table("Case", "Status", "Checks", "Time", "Failed", box=box.SIMPLE_HEAD, pad_edge=False)
    rows = [("(run)", status_of(verdict.checks), verdict.checks, "")]
    rows += [(case.name, case.status, case.checks, f"{case.seconds:.0f} s") for case in verdict.cases]
    for name, status, checks, seconds in rows:
        failed = " ".join(check.id for check in wording.failures(checks))
        table.add_row(
            Text(inert(name)), Text(status, _STYLES[status]), wording.tally(checks), seconds, failed
        )
    for column in table.columns:
        column.overflow = "fold"
    return table


def _details(case: str | None, checks: list[CheckResult]) -> Iterator[tuple[str, str]]:
    for check in wording.failures(checks):
        yield f"FAILED {wording.place(case, check)}", "bold red"
        yield from ((f"  {line}", "") for line in (check.message, wording.measurement(check)) if line)
    if log := wording.telling_log(checks):
        yield f"  {wording.log_title(checks)}:", "dim"
        yield from ((f"  | {line}", "dim") for line in log)
    for check in checks:
        if check.status == "waived":
            yield f"{check.id} in {case}: {check.message}", "yellow"


def _opening(verdict: Verdict) -> Iterator[tuple[str, str]]:
    for case in scope.of_a_pass(verdict):
        yield f"{case.name}: {case.subject}", "bold"
        for line in case.lines:
            yield f"  {line.label}: {line.text}", "yellow" if line.reason else "green"
    if cause := wording.cause(verdict):
        yield f"{cause.opening}: {cause.check.message} {cause.rest}".rstrip(), "bold red"
        if cause.rerun:
            yield f"Reproduce it: {cause.rerun}", ""


def show_verdict(console: Console, verdict: Verdict, redact: Callable[[str], str]) -> None:
    def show(lines: Iterable[tuple[str, str]]) -> None:
        for line, style in lines:
            console.print(Text(inert(redact(line)), style), soft_wrap=True)

    show(_opening(verdict))
    console.print(_table(verdict))
    show(line for case, checks in verdict.groups for line in _details(case, checks))
    questions = wording.open_questions(verdict, explained_too=True)
    show((line, "yellow") for line in (*questions, *wording.refusals(verdict), *wording.remarks(verdict)))
    show((f"Rerun: {case.rerun}", "") for case in verdict.cases if case.status != "passed" and case.rerun)
    show([(wording.headline(verdict), _STYLES[verdict.status])])
