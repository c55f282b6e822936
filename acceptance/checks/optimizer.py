"""Where the optimizer's groups and rates differ from the plan, tensor by tensor."""

import math
from collections.abc import Iterator

from acceptance.checks.findings import Mismatch
from acceptance.checks.roles import Roles
from acceptance.checks.schedules import share_of_peak
from acceptance.contracts.expected import Optimizer
from acceptance.contracts.rank import OptimizerGroup, RankEvidence, Step
from acceptance.probe.naming import matches, unfold

_FAR = 0.1


def _near(found: float | None, planned: float, scale: float = 0) -> bool:
    return found is not None and math.isclose(found, planned, rel_tol=1e-4, abs_tol=1e-9 * scale)


def _decay(planned: Optimizer, name: str, roles: Roles) -> set[float]:
    """Trainers differ in what else they spare."""
    decay = planned.weight_decay or 0
    if roles.has(name, "bias-or-norm") and planned.usual_groups:
        return {0}
    return {decay} if roles.has(name, "matrix") else {decay, 0}


def _settings(
    planned: Optimizer, group: OptimizerGroup, names: list[str], roles: Roles
) -> Iterator[Mismatch]:
    if planned.name and group.optimizer.lower() != planned.name:
        yield "the optimizer", group.optimizer, planned.name
    found = (*[*group.betas, None, None][:2], group.epsilon)
    for what, value, due in zip(
        ("beta 1", "beta 2", "epsilon"), found, (*planned.betas, planned.epsilon), strict=True
    ):
        if due is not None and not _near(value, due):
            yield f"{what} of {names[0]}", value, due
    for name in names if planned.weight_decay is not None else ():
        if not any(_near(group.weight_decay or 0, due) for due in _decay(planned, name, roles)):
            yield f"the weight decay of {name}", group.weight_decay, max(_decay(planned, name, roles))
            return


def _peak(group: OptimizerGroup, rates: list[float], due: float) -> float:
    """With no scheduler to say so, rates that change below the planned peak may be a warm-up to it."""
    if group.peak is not None:
        return group.peak
    return due if max(rates) < due and (len(set(rates)) > 1 or len(rates) == 1) else max(rates)


def _unlike_any_schedule(name: str, peak: float, rates: list[float]) -> Iterator[Mismatch]:
    """Whatever its shape, it stays below its peak, and is far below it throughout only as it warms up."""
    rises = rates == sorted(rates) and (len(rates) == 1 or rates[0] < rates[-1])
    if max(rates) > peak * (1 + 1e-4) or (max(rates) < _FAR * peak and not rises):
        yield f"the highest learning rate of {name}", f"{max(rates):.6g}", f"{peak:.6g}"


def stays_far_below(planned: Optimizer, facts: RankEvidence) -> bool:
    peaks = [rate for rate in (planned.rate, *planned.rates.values()) if rate]
    highest = max((step.learning_rate for step in facts.steps), default=0)
    return not planned.schedule and highest < _FAR * min(peaks, default=0)


def _rates(
    planned: Optimizer, name: str, peak: float, steps: list[Step], rates: list[float], total: int
) -> Iterator[Mismatch]:
    """The schedule stands still on a skipped step, and runs out after surplus ones."""
    for made, (step, rate) in enumerate(zip(steps[:total], rates, strict=False)):
        share = (
            share_of_peak(planned.schedule, made, total, planned.rate or peak) if planned.schedule else None
        )
        if share is not None and not _near(rate, peak * share, peak):
            yield f"the learning rate of {name} at step {step.number}", f"{rate:.6g}", f"{peak * share:.6g}"
            return


def rule_mismatches(planned: Optimizer, groups: list[OptimizerGroup], roles: Roles) -> Iterator[Mismatch]:
    for group in groups:
        yield from _settings(planned, group, list(unfold(group.tensors)), roles)


def rate_mismatches(
    planned: Optimizer, facts: RankEvidence, groups: list[OptimizerGroup], total: int
) -> Iterator[Mismatch]:
    steps = [step for step in facts.steps if step.skipped_at_scale is None]
    unused, peaks = dict(planned.rates), []
    for at, group in enumerate(groups if steps else ()):
        names, rates = list(unfold(group.tensors)), [(step.rates or [])[at] for step in steps]
        dues: dict[float | None, str] = {}
        for name in names:
            pattern = next((pattern for pattern in planned.rates if matches(name, pattern)), None)
            unused.pop(pattern or "", None)
            shared = planned.rate if planned.usual_groups or planned.rates or len(groups) == 1 else None
            dues.setdefault(planned.rates[pattern] if pattern else shared, name)
        peaks.append(_peak(group, rates, planned.rate or 0))
        for due, name in dues.items():
            if due is not None and not _near(peak := _peak(group, rates, due), due):
                yield f"the peak learning rate of {name}", f"{peak:.6g}", f"{due:.6g}"
            elif (peak_rate := group.peak if due is None else due) is not None:
                yield from _rates(planned, name, peak_rate, steps, rates, total)
                if due and not planned.schedule:
                    yield from _unlike_any_schedule(name, due, rates)
    if peaks[1:] and planned.rate and not planned.rates and not any(_near(p, planned.rate) for p in peaks):
        yield "the peak learning rate", " and ".join(f"{peak:.6g}" for peak in peaks[:4]), planned.rate
    # A rank other than the first may lack some tensors.
    for pattern in unused if steps and not planned.optional_rates and facts.rank == 0 else ():
        yield f"the number of tensors with the rate of {pattern!r}", 0, "at least 1"
