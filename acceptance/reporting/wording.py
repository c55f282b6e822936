"""The words that every rendering of a verdict shares."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from acceptance.contracts.verdict import CheckResult, StatedChange, UnexercisedChanges, Verdict

_FUNCTIONS_SHOWN = 10
# From the files, through what a step is given and computes, to what is saved. A fault shows in all after it.
_UPSTREAM_FIRST = (
    *("wheel.", "gate.", "env.", "ranks.complete", "loss.finite", "grad.finite", "ranks.devices"),
    *("steps.", "setup.", "base.", "data.labels", "ranks.in-sync", "model.causal", "model.layers"),
    *("grad.coverage", "grad.layers", "loss.replay", "grad.", "data.", "adapter.moved", "loss.", "same."),
    *("model.", "adapter.", "resume.", "eval.", "perf.", "baseline.", "serve.", "job.", "candidate."),
    "changes.",
)
_OTHERS = _UPSTREAM_FIRST.index("serve.")
_OF_THE_GATE = ("gate.", "wheel.publishable")


def value(figure: float | str | None) -> str:
    return f"{figure:.4g}" if isinstance(figure, float) else figure or ""


def measurement(check: CheckResult) -> str | None:
    limit = "" if check.limit is None else f", limit: {value(check.limit)}"
    return None if check.observed is None else f"observed: {value(check.observed)}{limit}"


def place(case: str | None, check: CheckResult) -> str:
    ranks = f", rank {', '.join(map(str, check.ranks))}" if check.ranks else ""
    return f"{check.id} in {case or 'the run'}{ranks}"


def _depth(check: CheckResult) -> int:
    return next(
        at for at, start in (*enumerate(_UPSTREAM_FIRST), (_OTHERS, "")) if check.id.startswith(start)
    )


def failures(checks: list[CheckResult]) -> list[CheckResult]:
    return sorted((check for check in checks if check.status == "failed"), key=_depth)


def telling_log(checks: list[CheckResult]) -> list[str]:
    """A crash's log says more than the last lines of a run that ended well."""
    return max((check.log_tail for check in failures(checks)), key=len, default=[])


def log_title(checks: list[CheckResult]) -> str:
    source = max(failures(checks), key=lambda check: len(check.log_tail), default=None)
    return f"The end of the log of {source.log_of}" if source and source.log_of else "The end of the log"


@dataclass(frozen=True)
class Cause:
    """The failure that the others are most likely to follow from. New ones go before the last release's."""

    place: str
    check: CheckResult
    rerun: str | None
    others: int

    @property
    def opening(self) -> str:
        if self.check.as_before:
            return f"Start with the case or a dependency, since the last release also fails {self.place}"
        return f"Start with {self.place}"

    @property
    def rest(self) -> str:
        return f"{self.others} other failure(s) may follow from it." if self.others else ""


def cause(verdict: Verdict) -> Cause | None:
    failed = [(case, check) for case, checks in verdict.groups for check in failures(checks)]
    if not failed:
        return None
    name, check = min(failed, key=lambda failure: (failure[1].as_before, _depth(failure[1])))
    concerned = (case for case in verdict.cases if case.status != "passed" and name in (case.name, None))
    rerun = None if check.id.startswith(_OF_THE_GATE) else next((case.rerun for case in concerned), None)
    return Cause(place(name, check), check, rerun, len(failed) - 1)


def tally(checks: list[CheckResult]) -> str:
    counts = Counter(check.status for check in checks)
    return ", ".join(f"{count} {status}" for status, count in counts.most_common())


def not_run(groups: Iterable[tuple[str | None, list[CheckResult]]]) -> Iterator[str]:
    """Each check that did not run, once for each reason."""
    reasons: dict[str, dict[str | None, list[str]]] = {}
    for case, checks in groups:
        for check in (check for check in checks if check.status == "not-run"):
            reasons.setdefault(check.message, {}).setdefault(case, []).append(check.id)
    for reason, cases in reasons.items():
        names = dict.fromkeys(name for own in cases.values() for name in own)
        places = ", ".join(case or "the run" for case in cases)
        yield f"NOT RUN in {places}: {reason} ({', '.join(names)})"


def open_questions(verdict: Verdict, *, explained_too: bool = False) -> Iterator[str]:
    """Why the run ended early, and the checks that did not run though no failure explains it."""
    statuses = {None: verdict.status} | {case.name: case.status for case in verdict.cases}
    lines = list(not_run(g for g in verdict.groups if explained_too or statuses[g[0]] == "inconclusive"))
    if verdict.trouble and not any(verdict.trouble in line for line in lines):
        yield f"NOT RUN: {verdict.trouble}"
    yield from lines


def refusals(verdict: Verdict) -> list[str]:
    return [f"The gate will refuse this release. {problem}." for problem in verdict.gate_will_refuse]


def _change(case: str, change: StatedChange) -> str:
    since = ", ".join(change.since)
    if change.effect == "accepted":
        return f"Changed in {case} since {since}: {change.reason}"
    why = "has lapsed, since there is another release" if change.effect == "lapsed" else "accepts nothing"
    return f"In {case}, 'changed' since {since} {why}, and can be removed. Its reason was: {change.reason}"


def _unexercised(changes: UnexercisedChanges) -> str:
    if changes.trouble:
        return f"What changed in {changes.candidate} since the last release is not known: {changes.trouble}"
    opening = f"Of {changes.changed} function(s) that changed in {changes.candidate} since {changes.since}"
    if not changes.functions:
        return f"{opening}, all ran."
    names = ", ".join(changes.functions[:_FUNCTIONS_SHOWN])
    rest = " and more, which verdict.json lists" if changes.functions[_FUNCTIONS_SHOWN:] else ""
    return f"{opening}, {len(changes.functions)} ran in no case: {names}{rest}."


def remarks(verdict: Verdict) -> list[str]:
    return [
        *(f"Untested, and allowed by the config: {file.filename}" for file in verdict.untested),
        *(
            f"Unchecked in {case.name}, though the case states them: {', '.join(case.unchecked)}"
            for case in verdict.cases
            if case.unchecked and case.status == "passed"
        ),
        *(
            f"Loosened in {case.name}, beyond the default: {', '.join(case.loosened)}"
            for case in verdict.cases
            if case.loosened
        ),
        *(_change(case.name, case.changed) for case in verdict.cases if case.changed),
        *(
            f"Case {case.name} rejected these files in run {case.run_id}, and does not count: it {case.why}."
            for case in verdict.dropped
        ),
        *map(_unexercised, verdict.unexercised),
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
    count = sum(len(case.loosened) for case in verdict.cases)
    loosened = f" {count} tolerance(s) loosened." if count else ""
    return (
        f"{verdict.status.upper()}: {cases}; {counts['failed']} checks failed, "
        f"{counts['not-run']} not run, {counts['waived']} waived, "
        f"{counts['not-applicable']} not applicable.{loosened}{untested}"
    )
