"""`report --against`: how one run differs from an earlier one."""

from collections.abc import Iterator
from contextlib import suppress

from acceptance.checks.case_facts import CaseFacts
from acceptance.checks.drift import Change, cost_changes
from acceptance.checks.findings import NotRunError
from acceptance.checks.judge import case_facts, judge_case
from acceptance.checks.pairing import Pair, described
from acceptance.checks.performance import measurements
from acceptance.contracts.evidence import Evidence
from acceptance.pipeline.advice import differences_from


def _training(before: CaseFacts, now: CaseFacts) -> str:
    """With no repeat of the earlier run, a difference may be chance."""
    pair = Pair("same.release", now, before, "the earlier run")
    if now.format.records("trace") != before.format.records("trace"):
        return "Training is not compared, since only one of the two has sketches of its tensors."
    try:
        gap = pair.at_first_sight.parting
    except NotRunError as error:
        return f"Training is not compared. {error}"
    return f"Training parts from that of the earlier run {described(gap)}." if gap else pair.agreement()


def _figures(before: CaseFacts, now: CaseFacts) -> Iterator[Change]:
    with suppress(NotRunError):
        old, new = measurements(before), measurements(now)
        if isinstance(old, list) and isinstance(new, list):
            yield from cost_changes(old, new)


def _compare_case(before: CaseFacts, now: CaseFacts) -> Iterator[str]:
    name, old, new = now.plan.name, judge_case(before), judge_case(now)
    was = {check.id: check.status for check in old.checks}
    moved = [f"{c.id} {was[c.id]} to {c.status}" for c in new.checks if was.get(c.id, c.status) != c.status]
    yield f"Case {name} was {old.status}, and is {new.status}: {'; '.join(moved) or 'no check has changed'}."
    if before.plan.settings != now.plan.settings:
        yield f"Case {name} ran with other settings then."
    if not now.plan.settings.serve:
        yield f"Case {name}: {_training(before, now)}"
    if figures := "; ".join(map(str, _figures(before, now))):
        yield f"Case {name}: {figures}."


def compare(now: Evidence, earlier: Evidence) -> list[str]:
    old, new = ({plan.name: case_facts(e, plan, plan.policy) for plan in e.run.cases} for e in (earlier, now))
    lines = [
        f"Compared with run {earlier.run.run_id}, of {', '.join(c.filename for c in earlier.run.candidates)}."
    ]
    lines += [f"Case {name} is in the earlier run only." for name in old if name not in new]
    lines += [line for name in new if name in old for line in _compare_case(old[name], new[name])]
    return [*lines, *differences_from([earlier.run], now.run)]
