"""A verdict as Markdown, failures first, within the size that GitHub shows as a job summary."""

from collections.abc import Iterable, Iterator

from acceptance.contracts.verdict import CheckResult, Verdict, status_of
from acceptance.reporting import scope, wording
from acceptance.reporting.text import fenced, markdown, markdown_table

# GitHub drops a summary above 1 MiB whole.
_MOST_BYTES = 1_000_000
_MESSAGE_CHARACTERS = 2000
_CUT = "The rest does not fit here. It is in the evidence, in report.html."


def _text(text: str) -> str:
    return markdown(text[:_MESSAGE_CHARACTERS])


def _table(head: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    return markdown_table(head, ([cell[:_MESSAGE_CHARACTERS] for cell in row] for row in rows))


def _failure(place: str, check: CheckResult) -> str:
    measured = f" ({_text(figures)})" if (figures := wording.measurement(check)) else ""
    return f"- **{_text(place)}:** {_text(check.message)}{measured}"


def _blocks(verdict: Verdict) -> Iterator[str]:
    yield f"## {_text(wording.headline(verdict))}"
    yield from (f"- **Warning:** {_text(line)}" for line in wording.refusals(verdict))
    for passed in scope.of_a_pass(verdict):
        extents = (f"  - **{line.label}:** {_text(line.text)}" for line in passed.lines)
        yield "\n".join([f"- **{_text(passed.name)}:** {_text(passed.subject)}", *extents])
    if cause := wording.cause(verdict):
        title = cause.opening if cause.check.as_before else cause.place
        yield f"{_failure(title, cause.check)} {cause.rest}".rstrip()
        if cause.rerun:
            yield f"Reproduce it:\n\n{fenced([cause.rerun])}"
        failed = ((case, check) for case, checks in verdict.groups for check in wording.failures(checks))
        yield from (_failure(wording.place(*one), one[1]) for one in failed if one[1] is not cause.check)
    # A line of its own that began with the user's text could be read as a heading or a list.
    yield from (
        f"- **Note:** {_text(line)}" for line in (*wording.open_questions(verdict), *wording.remarks(verdict))
    )
    rows = [
        (case.name, case.status, wording.tally(case.checks), f"{case.seconds:.0f} s")
        for case in verdict.cases
    ]
    run = ("(run)", status_of(verdict.checks), wording.tally(verdict.checks), "")
    yield _table(("Case", "Status", "Checks", "Time"), [run, *rows])
    reruns = {case.name: case.rerun for case in verdict.cases if case.status != "passed"}
    for case, checks in verdict.groups:
        rerun = reruns.get(case or "")
        if lines := [*wording.telling_log(checks), *([f"$ {rerun}"] if rerun else [])]:
            title = f"{wording.log_title(checks)}:" if wording.telling_log(checks) else ""
            yield f"### {_text(case or 'The run')}\n\n{_text(title)}\n\n{fenced(lines)}"
    yield _table(("File", "SHA-256"), ((file.filename, file.sha256) for file in verdict.candidates))
    for case, checks in (group for group in verdict.groups if group[1]):
        table = _table(("Check", "Status", "Result"), ((c.id, c.status, c.message) for c in checks))
        yield (
            "<details><summary>\n\nAll checks of "
            f"{_text(case or 'the run')}\n\n</summary>\n\n{table}\n\n</details>"
        )


def as_summary(verdict: Verdict) -> str:
    kept, room = [], _MOST_BYTES
    for block in _blocks(verdict):
        room -= len(block.encode()) + 2
        kept.append(block if room >= 0 else _CUT)
        if room < 0:
            break
    return "\n\n".join(kept) + "\n"
