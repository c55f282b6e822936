"""Which of the functions that changed since the last release ran in no case."""

from acceptance.checks.case_facts import CaseFacts
from acceptance.checks.environment import Installed
from acceptance.checks.findings import finding
from acceptance.contracts.run import Candidate, Changes
from acceptance.contracts.verdict import CheckResult, UnexercisedChanges

_SHOWN = 5


def _ran(cases: list[CaseFacts]) -> set[str]:
    ranks = (facts for case in cases for phase in case.phases for facts in case.present(phase).values())
    return {name for facts in ranks if facts.usage for name in facts.usage.changed}


def _changes(cases: list[CaseFacts]) -> list[tuple[Candidate, Changes | None]]:
    """Of each wheel that a case installed. Where runs differ, one that knows them stands."""
    found: dict[str, tuple[Candidate, Changes | None]] = {}
    for case in cases:
        for wheel in case.run.wheels_of(case.plan.environment):
            known = found.get(wheel.filename, (wheel, None))[1]
            if known is None or known.trouble:
                found[wheel.filename] = wheel, case.run.changes.get(wheel.filename, known)
    return list(found.values())


def _have_finished(cases: list[CaseFacts]) -> bool:
    return bool(cases) and all(Installed(case).finished for case in cases)


def unexercised_changes(cases: list[CaseFacts]) -> list[UnexercisedChanges]:
    """A job that ended early says nothing of what it would have run."""
    if not _have_finished(cases):
        return []
    ran = _ran(cases)
    return [
        UnexercisedChanges(
            candidate=wheel.filename,
            since=changes.since,
            changed=len(changes.functions),
            functions=[name for name in changes.functions if name not in ran],
            trouble=changes.trouble,
        )
        for wheel, changes in _changes(cases)
        if changes and (changes.functions or changes.trouble)
    ]


def _is_within(module: str, named: list[str]) -> bool:
    return any(not one or f"{module}.".startswith(f"{one}.") for one in named)


def _unknown(wheel: Candidate, changes: Changes | None, modules: list[str]) -> str | None:
    if changes is None or changes.trouble:
        why = changes.trouble if changes else "The run did not look. Run the cases again."
        return f"It is not known what changed in {wheel.filename}. {why}"
    for path in changes.unread:
        if _is_within(path.removesuffix(".py").replace("/", "."), modules):
            return f"{path} has changed, and cannot be parsed. Run train-acceptance on the cases' Python."
    return None


def changes_exercised(cases: list[CaseFacts], *, partial: bool) -> CheckResult | None:
    """None unless a case requires it."""
    modules = [module for case in cases for module in case.policy.modules_to_exercise]
    if not modules:
        return None
    if all(case.run.source == "index" for case in cases):
        return finding("not-applicable", "The candidates are released already.")
    if not _have_finished(cases):
        return finding(
            "not-run", next(filter(None, (one.trouble for one in cases)), "Not every job finished.")
        )
    known = _changes(cases)
    if unknown := next(filter(None, (_unknown(wheel, changes, modules) for wheel, changes in known)), None):
        return finding("not-run", unknown)
    compared = [changes for _, changes in known if changes and changes.since]
    if not compared:
        return finding("not-applicable", "There is no earlier release to compare with.")
    changed = {name for changes in compared for name in changes.functions}
    due = {name for name in changed if _is_within(name.partition(":")[0], modules)}
    idle = sorted(due - _ran(cases))
    names = ", ".join(idle[:_SHOWN]) + (f" and {len(idle) - _SHOWN} more" if idle[_SHOWN:] else "")
    if idle and partial:
        return finding("not-applicable", f"Other cases may run {names}; the gate will check that.")
    if idle:
        message = (
            f"These changed since the last release, and ran in no case: {names}. Add a case that runs them."
        )
        return finding("failed", message, observed=len(idle), limit=0)
    return finding("passed", f"All {len(due)} changed function(s) of the required modules ran.")
