"""One launch's trace, joined over its ranks, and distances between sketches."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from acceptance.checks.case_facts import CaseFacts
from acceptance.checks.findings import NotRunError
from acceptance.checks.launches import launch_problem
from acceptance.contracts.plan import TRAIN
from acceptance.contracts.rank import RowSet, Step, TracedStep, Unit
from acceptance.probe.wire import ROW_HASHES

Sketches = dict[str, list[float]]
"""By unit: a norm, and then sums under random signs. The unit "" stands for all tensors together."""
ByUnit = dict[str, float]


@dataclass(frozen=True)
class StepTrace:
    number: int
    rows: RowSet
    loss: float
    """Summed over micro-batches, and averaged over ranks."""
    micro_batches: int
    gradient: Sketches
    gradient_digest: str
    unclipped_norm: float
    update: Sketches


@dataclass(frozen=True)
class RunTrace:
    ranks: int
    units: dict[str, Unit]
    start: Sketches
    steps: list[StepTrace]
    saved: Sketches
    routes: bool
    samples: bool


def norms(sketches: Sketches) -> ByUnit:
    return {unit: sketch[0] for unit, sketch in sketches.items()}


def total(by_unit: ByUnit) -> float:
    return math.hypot(*by_unit.values())


def sizes(these: Sketches, those: Sketches) -> ByUnit:
    """What a distance is relative to: the larger of the two norms."""
    return {unit: max(sketch[0], those[unit][0]) for unit, sketch in these.items()}


def _distance(this: list[float], that: list[float]) -> float:
    """Estimates ‖x - y‖, which lies between the difference and the sum of the two norms."""
    estimate = math.dist(this[1:], that[1:])
    return min(max(estimate, abs(this[0] - that[0])), this[0] + that[0])


def distances(these: Sketches, those: Sketches) -> ByUnit:
    return {unit: _distance(sketch, those[unit]) for unit, sketch in these.items()}


def relative(part: float, size: float) -> float:
    return part / size if size else 0.0


def _named(units: Iterable[str], sketches: list[list[float]]) -> Sketches:
    names = list(units)
    if len(sketches) == 1 and len(names) > 1:
        return {"": sketches[0]}
    return dict(zip(names, sketches, strict=True)) if sketches else {}


def _step(units: Iterable[str], traced: tuple[TracedStep, ...], steps: list[Step]) -> StepTrace:
    """Both are by rank."""
    rows = RowSet(
        count=sum(own.rows.count for own in traced),
        tokens=sum(own.rows.tokens for own in traced) % ROW_HASHES,
        targets=sum(own.rows.targets for own in traced) % ROW_HASHES,
    )
    first = steps[0]
    return StepTrace(
        number=first.number,
        rows=rows,
        loss=sum(sum(own.backward_losses) for own in steps) / len(steps),
        micro_batches=max(len(first.backward_losses), 1),
        gradient=_named(units, traced[0].gradient),
        gradient_digest=first.grad_digest,
        unclipped_norm=first.norm_before_clipping or 0.0,
        update=_named(units, traced[0].update),
    )


def trace_of(case: CaseFacts, phase: str = TRAIN) -> RunTrace:
    problem = launch_problem(case.phase(phase))
    if problem and problem.status == "not-run":
        raise NotRunError(problem.message)
    traces = list(case.each("trace", lambda facts: facts.trace, phase).values())
    numbered = [{step.number: step for step in facts.steps} for facts in case.ranks(phase).values()]
    first = traces[0]
    units = {unit.name: unit for unit in first.units}
    steps = [
        _step(units, traced, [recorded[traced[0].number] for recorded in numbered])
        for traced in zip(*(trace.steps for trace in traces), strict=False)
    ]
    if not (steps and units and all(step.gradient for step in steps)):
        raise NotRunError(f"The {phase} launch left no gradient to compare.")
    return RunTrace(
        ranks=len(traces),
        units=units,
        start=_named(units, first.start),
        steps=steps,
        saved=first.saved,
        routes=first.routes,
        samples=any(trace.samples for trace in traces),
    )
