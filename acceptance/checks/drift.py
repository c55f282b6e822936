"""Does the candidate train as the last release did?"""

import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass

from acceptance.checks.case_facts import CaseFacts
from acceptance.checks.declaration import check
from acceptance.checks.findings import NotRunError, exceeds, finding, severity
from acceptance.checks.launches import launch_problem
from acceptance.checks.outcomes import outcome
from acceptance.checks.performance import MIB, Measured, WrongLengthError, measurements
from acceptance.checks.reads import Read
from acceptance.contracts.rank import Step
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


def _steps(case: CaseFacts) -> list[tuple[Step, ...]]:
    """Each step, as every rank made it."""
    return list(zip(*(facts.steps for facts in case.ranks().values()), strict=False))


def _loss(step: tuple[Step, ...]) -> float:
    return sum(sum(own.backward_losses) for own in step) / len(step)


def training_changes(before: CaseFacts, now: CaseFacts) -> Iterator[Change]:
    """The largest of each, over the steps up to the first that saw other batches."""
    losses, norms = [], []
    for at, (old, new) in enumerate(zip(_steps(before), _steps(now), strict=False), 1):
        if [own.batches_digest for own in old] != [own.batches_digest for own in new]:
            break
        losses.append(Change(f"loss at step {at}", _loss(old), _loss(new), "max_loss_drift"))
        norms.append(
            Change(f"gradient norm at step {at}", old[0].grad_norm, new[0].grad_norm, "max_gradient_drift")
        )
    for changes in filter(None, (losses, norms)):
        yield max(changes, key=lambda change: severity(abs(change.share)))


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


def _why_unfit(baseline: CaseFacts) -> str | None:
    """What the last release is recorded to have done wrong, so that it cannot serve."""
    record = baseline.run.environments.get(baseline.plan.environment)
    if record and (installation := record.installation):
        damage = [*record.before.differing, *record.before.overlays] if record.before else []
        if installation.error or damage:
            return f"does not install here ({installation.error or damage[0]})"
        if any(result.error for result in installation.imports or ()):
            return "does not import"
    if not baseline.started:
        raise NotRunError(baseline.trouble or "The last release was not run.")
    if (problem := launch_problem(baseline.phase())) and problem.status != "failed":
        raise NotRunError(problem.message)
    return "cannot train this case" if problem or not baseline.ranks()[0].steps else None


def _corrects(baseline: CaseFacts, case: CaseFacts) -> bool:
    """Whether the last release is shown to be wrong where the candidate is shown to be right."""
    return any(
        (outcome(name, baseline).status, outcome(name, case).status) == ("failed", "passed")
        for name in ("loss.replay", "grad.replay")
        if case.applies(name)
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


@check("baseline.drift", "opt-in", "steps", Read("perf", "perf"), applies="has_baseline", opt_in="baseline")
def baseline_drift(case: CaseFacts) -> CheckResult:
    if (baseline := case.baseline) is None:
        raise NotRunError("There is no evidence of the last release from this run.")
    if unfit := _why_unfit(baseline):
        return finding("not-applicable", f"The last release ({baseline.releases}) {unfit}.")
    try:
        before = measurements(baseline)
    except WrongLengthError as error:
        before = finding("failed", str(error))
    now = measurements(case)
    if isinstance(now, CheckResult):
        raise NotRunError(now.message)
    changes, aside = list(training_changes(baseline, case)), ""
    batches_differ = not changes
    if _corrects(baseline, case):
        batches_differ = False
        changes, aside = [], " Its loss or gradient is wrong, so those are not compared."
    if not isinstance(before, CheckResult):
        changes += cost_changes(before, now)
    elif before.status == "failed":
        aside += " It fails the timed launches, so speed and memory are not compared."
    else:
        raise NotRunError(before.message)
    if failure := _beyond_budget(case, baseline, changes, now):
        return failure
    if batches_differ:
        raise NotRunError(
            f"The last release ({baseline.releases}) trains on other batches from the first step on, so no "
            "loss could be compared. Seed the order of the rows. If the change is meant, waive the check."
        )
    message = f"Since {baseline.releases}: {'; '.join(map(str, changes)) or 'nothing is comparable'}.{aside}"
    return finding("passed" if changes else "not-applicable", message)
