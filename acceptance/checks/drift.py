"""Is the candidate as fast and as small as the last release was?"""

import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass

from acceptance.checks.case_facts import CaseFacts
from acceptance.checks.declaration import check
from acceptance.checks.findings import NotRunError, exceeds, finding
from acceptance.checks.last_release import why_unfit
from acceptance.checks.performance import MIB, Measured, WrongLengthError, measurements
from acceptance.checks.reads import Read
from acceptance.contracts.verdict import CheckResult

# Below these, a difference is the machine's noise however large a share it is.
_NOISE_SECONDS, _NOISE_BYTES = 0.005, 32 * MIB


@dataclass(frozen=True)
class Change:
    what: str
    before: float
    now: float
    budget: str
    """The key of `budgets` that limits it."""
    counts: bool = True
    """False for a gain, and for a difference within the noise."""

    @property
    def share(self) -> float:
        return (self.now - self.before) / abs(self.before) if self.before else math.inf if self.now else 0

    def __str__(self) -> str:
        return f"{self.what} {self.before:.4g} to {self.now:.4g} ({self.share:+.1%})"


def _quartile(measured: Measured, which: int) -> float:
    return max(statistics.quantiles(facts.step_seconds, n=4)[which] for facts in measured.ranks.values())


def cost_changes(before: list[Measured], now: list[Measured]) -> Iterator[Change]:
    for old, new in ((old, new) for old in before for new in now if old.length == new.length):
        at = f" at length {new.length}" if new.length else ""
        clearly_slower = _quartile(new, 0) > _quartile(old, 2) + _NOISE_SECONDS
        yield Change(f"seconds a step{at}", old.seconds, new.seconds, "max_slowdown", clearly_slower)
        for kind in (kind for kind in ("allocated", "host") if kind in old.peaks and kind in new.peaks):
            was, is_now = old.peaks[kind], new.peaks[kind]
            yield Change(
                f"MiB of {kind} memory{at}",
                was / MIB,
                is_now / MIB,
                "max_memory_increase",
                is_now > was + _NOISE_BYTES,
            )


def _beyond_budget(
    case: CaseFacts, baseline: CaseFacts, changes: list[Change], now: list[Measured]
) -> CheckResult | None:
    for change in changes:
        if change.counts and exceeds(abs(change.share), limit := getattr(case.policy.budgets, change.budget)):
            for measured in now if change.budget == "max_slowdown" else ():
                measured.ensure_undisturbed()
            message = f"Since {baseline.releases}: {change}, beyond {change.budget.replace('_', '-')}."
            return finding("failed", message, observed=abs(change.share), limit=limit)
    return None


@check("baseline.drift", "opt-in", Read("perf", "perf"), applies="has_baseline", opt_in="baseline")
def baseline_drift(case: CaseFacts) -> CheckResult:
    if (baseline := case.baseline) is None:
        raise NotRunError("There is no evidence of the last release from this run.")
    if unfit := why_unfit(baseline):
        return finding("not-applicable", f"The last release ({baseline.releases}) {unfit}.")
    try:
        before = measurements(baseline)
    except WrongLengthError as error:
        before = finding("failed", str(error))
    now = measurements(case)
    if isinstance(now, CheckResult):
        raise NotRunError(now.message)
    if isinstance(before, CheckResult):
        if before.status != "failed":
            raise NotRunError(before.message)
        return finding("not-applicable", f"The last release ({baseline.releases}) fails the timed launches.")
    changes = list(cost_changes(before, now))
    if failure := _beyond_budget(case, baseline, changes, now):
        return failure
    return finding("passed", f"Since {baseline.releases}: {'; '.join(map(str, changes))}.")
