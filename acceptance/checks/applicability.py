"""Which checks a case gets, and so which facts. This follows from the plan alone, never from evidence."""

from acceptance.checks.catalog import DECLARED
from acceptance.contracts.plan import CasePlan
from acceptance.recipes import expect


def applies(check: str, plan: CasePlan) -> bool:
    return DECLARED[check].applies_to(plan.settings, expect(plan))


def wanted(plan: CasePlan, phase: str) -> list[str]:
    """The facts of a launch that some applicable check reads."""
    expected = expect(plan)
    due = (check for check in DECLARED.values() if check.applies_to(plan.settings, expected))
    reads = (read for check in due for read in check.reads_for(expected))
    return sorted({read.path.partition(".")[0] for read in reads if phase.startswith(read.phase)})
