"""Speaks to the Actions runner: outputs, the job summary and annotations."""

import os
import secrets
from collections.abc import Callable, Iterator
from pathlib import Path

from acceptance.contracts.run import RunRecord
from acceptance.contracts.verdict import Verdict
from acceptance.reporting import wording
from acceptance.reporting.summary import as_summary
from acceptance.reporting.text import annotation

# The runner shows this many of each level for a step, and drops the rest.
_MOST_ANNOTATIONS = 10
REJECTION_MARK = "train-acceptance rejected these wheels"


def _append(variable: str, text: str) -> None:
    if path := os.environ.get(variable):
        with Path(path).open("a", encoding="utf-8", errors="replace") as file:
            file.write(text)


def set_outputs(values: dict[str, object]) -> None:
    for name, value in values.items():
        delimiter = secrets.token_hex(16)
        _append("GITHUB_OUTPUT", f"{name}<<{delimiter}\n{value}\n{delimiter}\n")


def annotations(verdict: Verdict) -> Iterator[str]:
    failed = [
        (at, case, c) for case, checks in verdict.groups for at, c in enumerate(wording.failures(checks))
    ]
    # Each case's first failure goes before any case's second.
    cause = wording.cause(verdict)
    failed.sort(key=lambda failure: not (cause and failure[2] is cause.check))
    errors = [
        (wording.place(case, check), "\n".join(filter(None, [check.message, wording.measurement(check)])))
        for _, case, check in sorted(failed, key=lambda failure: failure[0])
    ]
    if cause and cause.check.as_before:
        errors[0] = (cause.opening, errors[0][1])
    errors += [("inconclusive", line) for line in wording.open_questions(verdict)]
    waived = [
        (wording.place(case, c), c.message)
        for case, checks in verdict.groups
        for c in checks
        if c.status == "waived"
    ]
    warnings = [*(("the gate will refuse", line) for line in wording.refusals(verdict)), *waived]
    notices = [("train-acceptance", line) for line in wording.remarks(verdict)]
    for level, entries in (("error", errors), ("warning", warnings), ("notice", notices)):
        yield from (annotation(level, title, message) for title, message in entries[:_MOST_ANNOTATIONS])


def rejection_mark(run: RunRecord, cases: list[str]) -> str:
    """For the gate of a later attempt. It must be printed before the step's other notices."""
    installed = [
        wheel for plan in run.cases if plan.name in cases for wheel in run.wheels_of(plan.environment)
    ]
    broken = [file for file in run.candidates if file.problems]
    built_from = {wheel.built_from for wheel in installed}
    given = [file for file in run.candidates if file.filename in built_from]
    given += [wheel for wheel in installed if not wheel.built_from]
    digests = (file.contents.sources if file.contents else file.sha256 for file in broken or given)
    return annotation("notice", REJECTION_MARK, " ".join([run.run_id, *dict.fromkeys(digests)]))


def tell_github(verdict: Verdict, echo: Callable[[str], None]) -> None:
    _append("GITHUB_STEP_SUMMARY", as_summary(verdict))
    for line in annotations(verdict):
        echo(line)
