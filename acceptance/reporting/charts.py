"""The geometry of the page's charts. The template draws them, and escapes their text."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from pygal.util import compute_scale

from acceptance.contracts.evidence import Evidence, Phase
from acceptance.contracts.plan import INTERRUPT, RESUMES, TRAIN
from acceptance.contracts.rank import RankEvidence
from acceptance.contracts.verdict import Comparison

Point = tuple[float, float]
LEFT, RIGHT, TOP, BOTTOM = 58, 332, 10, 160
_MOST_POINTS = 200
_MOST_MARKED_STEPS = 8
_NARROWEST = 1e-30
_LEAST_EXPONENT = -8
_COLOURS = ("#2f6fdb", "#e07b12", "#1a9a6c", "#a04fc9", "#c2407a", "#0f93a8", "#8a7a1e", "#6b7280")


class Axis(NamedTuple):
    low: float
    high: float
    ticks: list[tuple[float, str]]


@dataclass
class Line:
    label: str
    points: list[Point]
    colour: str = ""
    joined: bool = True
    broken: list[float] = field(default_factory=list)
    """Where the value is not finite."""


@dataclass
class Chart:
    title: str
    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    quantity: str = "loss"

    @property
    def legend(self) -> list[Line]:
        return self.lines if len(self.lines) <= len(_COLOURS) else [self.lines[0], self.lines[-1]]


def _colour(at: int, count: int) -> str:
    return _COLOURS[at] if count <= len(_COLOURS) else f"hsl({220 - 190 * at // (count - 1)} 70% 48%)"


def _is_drawable(value: float) -> bool:
    return abs(value) < 1e300


def _value_range(values: list[float]) -> tuple[float, float]:
    """Returns the values' range with a margin, which never goes below 0 unless a value does."""
    low = min(values, default=0.0)
    high = max(values, default=0.0)
    if low == high == 0:
        return 0, 1
    margin = max((high - low) * 0.08, abs(high) * 0.01, _NARROWEST)
    return low - margin if low < 0 else max(low - margin, 0), high + margin


def _round_values(low: float, high: float) -> list[float]:
    ticks: list[float] = compute_scale(low, high, logarithmic=False, order_min=None, min_scale=3, max_scale=6)
    return ticks


def _linear_axis(values: list[float]) -> Axis:
    low, high = _value_range(values)
    return Axis(low, high, [(value, f"{value:g}") for value in _round_values(low, high)])


def _exponent(distance: float) -> float:
    return math.log10(min(max(distance, 10**_LEAST_EXPONENT), 2))


def _exponent_axis(_values: list[float]) -> Axis:
    """It is the same in every chart, so that rounding always lies low and a fault high."""
    ticks = [(float(exponent), f"1e{exponent}") for exponent in range(_LEAST_EXPONENT + 2, 0, 2)]
    return Axis(_LEAST_EXPONENT - 0.4, 0.7, [(_LEAST_EXPONENT, "0"), *ticks, (0, "1")])


def _chart(
    title: str,
    lines: list[Line],
    quantity: str = "loss",
    axis_of: Callable[[list[float]], Axis] = _linear_axis,
) -> Chart | None:
    lines = [line for line in lines if line.points]
    steps = sorted({x for line in lines for x, _ in line.points})
    if not steps:
        return None
    low, high, ticks = axis_of([y for line in lines for _, y in line.points if _is_drawable(y)])

    def x_of(step: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * (step - steps[0] + 0.3) / (steps[-1] - steps[0] + 0.6), 1)

    def y_of(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - low) / (high - low), 1)

    for at, line in enumerate(lines):
        finite = [(x_of(x), y_of(y)) for x, y in line.points if _is_drawable(y)]
        line.broken = [x_of(x) for x, y in line.points if not _is_drawable(y)][:_MOST_POINTS]
        line.points = finite[:: math.ceil(len(finite) / _MOST_POINTS) or 1]
        line.colour = _colour(at, len(lines))
    marked = steps if len(steps) <= _MOST_MARKED_STEPS else _round_values(steps[0], steps[-1])
    x_ticks = [(x_of(step), f"{step:g}") for step in marked]
    y_ticks = [(y_of(value), label) for value, label in ticks]
    return Chart(title, lines, x_ticks, y_ticks, quantity)


def _losses(facts: RankEvidence) -> list[Point]:
    points = [(float(step.number), sum(step.backward_losses or step.model_losses)) for step in facts.steps]
    stopped = facts.non_finite
    return [*points, (stopped.step, stopped.value)] if stopped and stopped.where == "loss" else points


def _mean_losses(phase: Phase) -> list[Point]:
    by_step: dict[float, list[float]] = {}
    for step, loss in (point for facts in phase.ranks.values() for point in _losses(facts)):
        by_step.setdefault(step, []).append(loss)
    return [(step, sum(losses) / len(losses)) for step, losses in sorted(by_step.items())]


def _distance_charts(comparison: Comparison) -> Iterator[Chart | None]:
    for stage in ("gradient", "update"):
        layers: dict[str, list[Point]] = {}
        for distance in (distance for distance in comparison.distances if distance.stage == stage):
            for layer, value in distance.by_layer.items():
                layers.setdefault(layer, []).append((distance.step, _exponent(value)))
        lines = [Line(layer, points) for layer, points in layers.items()]
        title = f"Distance of the {stage} from {comparison.against}"
        yield _chart(title, lines, "relative distance", _exponent_axis)


def case_charts(phases: dict[str, Phase], comparisons: Sequence[Comparison] = ()) -> list[Chart]:
    train = phases.get(TRAIN, Phase())
    ranks = [Line(f"rank {rank}", _losses(facts)) for rank, facts in sorted(train.ranks.items())]
    layers: dict[str, list[Point]] = {}
    for step in train.ranks[0].steps if 0 in train.ranks else ():
        for layer, norm in step.layer_norms.items():
            layers.setdefault(layer, []).append((step.number, norm))
    resumed = [
        Line(name, _mean_losses(phases[name]), joined=False)
        for name in (INTERRUPT, *RESUMES)
        if name in phases
    ]
    charts = [
        _chart("Loss per rank", ranks),
        _chart(
            "Gradient norm per layer",
            [Line(layer, points) for layer, points in layers.items()],
            "gradient norm",
        ),
        _chart("Resumed loss", [Line("uninterrupted", _mean_losses(train)), *resumed] if resumed else []),
        *(chart for comparison in comparisons for chart in _distance_charts(comparison)),
    ]
    return [chart for chart in charts if chart]


@dataclass(frozen=True)
class Bar:
    activity: str
    label: str
    seconds: float
    start: float
    width: float
    """Like `start`, a percentage of the whole."""


def _stretches(evidence: Evidence) -> Iterator[tuple[str, str, str, datetime, float]]:
    for span in evidence.run.timeline:
        yield span.subject, span.activity, span.activity, span.started, span.seconds
    earlier = evidence.baseline.cases if evidence.baseline else {}
    for case, phases in (
        evidence.cases | {f"{case}, last release": own for case, own in earlier.items()}
    ).items():
        for name, launch in ((name, phase.launch) for name, phase in phases.items()):
            is_kept = launch and launch.started and launch.started < evidence.run.started
            if launch and launch.started and not is_kept:
                yield case, "train", name, launch.started, launch.seconds


def timeline(runs: Sequence[Evidence]) -> tuple[dict[str, list[Bar]], float]:
    """The bars of each subject, and the seconds that they span."""
    stretches = sorted(
        (s for evidence in runs for s in _stretches(evidence) if s[4] >= 0.1), key=lambda s: s[3]
    )
    offsets = [(stretch[3] - stretches[0][3]).total_seconds() for stretch in stretches]
    total = max((offset + stretch[4] for offset, stretch in zip(offsets, stretches, strict=True)), default=0)
    rows: dict[str, list[Bar]] = {}
    for offset, (subject, activity, label, _, seconds) in zip(offsets, stretches, strict=True):
        bar = Bar(activity, label, seconds, round(100 * offset / total, 2), round(100 * seconds / total, 2))
        rows.setdefault(subject, []).append(bar)
    return rows, total
