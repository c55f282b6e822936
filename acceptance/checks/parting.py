"""Finds where two runs part, in the order of cause: start, batches, loss, gradient, update, saved files."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

from acceptance.checks.allowances import Allowance, Allowances, Limits
from acceptance.checks.findings import exceeds, severity
from acceptance.checks.starved import starved_units
from acceptance.checks.traces import RunTrace, Sketches, StepTrace, distances, norms, relative, sizes, total
from acceptance.contracts.verdict import Distance, Stage

_NOISE_FACTOR = 3
SHARP = 0.5
"""A relative limit above this lets much pass."""


@dataclass(frozen=True)
class Gap:
    """One measurement of two runs. Its figures are relative."""

    stage: Stage
    step: int | None
    how: str
    """What differs, in words, for the case that it is beyond its limit."""
    distance: float = 1.0
    limit: float = 0.0
    tensor: str | None = None

    @property
    def is_beyond(self) -> bool:
        return exceeds(self.distance, self.limit)


@dataclass
class Outcome:
    gaps: list[Gap] = field(default_factory=list)
    """All that were measured, up to the first that is beyond its limit."""
    was_identical: bool = True
    """Whether the runs agreed bit for bit, up to there."""

    @property
    def first_gradient(self) -> Gap | None:
        """The first that is not zero on both sides."""
        return next((gap for gap in self.gaps if gap.stage == "gradient" and gap.limit), None)

    @property
    def parting(self) -> Gap | None:
        return self.gaps[-1] if self.gaps and self.gaps[-1].is_beyond else None


def _gap(
    stage: Stage, step: int | None, ours: Sketches, theirs: Sketches, allowance: Allowance, floor: float
) -> Gap:
    """The whole, unless that is within its limit and one unit is not."""
    apart = distances(ours, theirs)
    own = sizes(ours, theirs)
    allowed = allowance.for_one(floor)
    worst = max(apart, key=lambda unit: severity(relative(apart[unit], allowed[unit])))
    size = total(own)
    whole = Gap(stage, step, "", relative(total(apart), size), relative(allowance.whole, size), worst or None)
    in_worst = relative(apart[worst], own[worst])
    if whole.is_beyond:
        most = f", most of all in {worst} ({in_worst:.2g})" if len(apart) > 1 else ""
        return replace(whole, how=f"the two are {whole.distance:.2g} of their size apart{most}")
    if exceeds(apart[worst], allowed[worst]):
        how = f"in {worst}, the two are {in_worst:.2g} of their size apart"
        return Gap(stage, step, how, in_worst, relative(allowed[worst], own[worst]), worst)
    return whole


def _number_gap(stage: Stage, step: int, what: str, ours: float, theirs: float, allowed: float) -> Gap:
    size = max(abs(ours), abs(theirs))
    how = f"{what} is {ours:.6g} here, and {theirs:.6g} there"
    return Gap(stage, step, how, relative(abs(ours - theirs), size), relative(allowed, size))


def _with_noise(allowance: Allowance, theirs: Sketches, again: Sketches) -> Allowance:
    if again.keys() != theirs.keys():
        return allowance
    noise = distances(theirs, again)
    by_unit = {unit: allowed + _NOISE_FACTOR * noise[unit] for unit, allowed in allowance.by_unit.items()}
    return replace(allowance, by_unit=by_unit)


def other_tensors(ours: RunTrace, theirs: RunTrace) -> Gap | None:
    for name, unit in theirs.units.items():
        if name not in ours.units:
            return Gap("start", None, f"{name} is trained there, and not here", tensor=name)
        if (size := ours.units[name].size) != unit.size:
            return Gap("start", None, f"{name} has {size} elements here, and {unit.size} there", tensor=name)
    for name in (name for name in ours.units if name not in theirs.units):
        return Gap("start", None, f"{name} is trained here, and not there", tensor=name)
    return None


def unsaved_tensor(ours: RunTrace, theirs: RunTrace) -> Gap | None:
    for key in (key for key in theirs.saved if key not in ours.saved):
        return Gap("saved", None, f"{key} is in the files there, and not here", tensor=key)
    return None


def _other_rows(ours: StepTrace, theirs: StepTrace) -> Gap:
    if ours.rows.count != theirs.rows.count:
        how = f"there are {ours.rows.count} rows here, and {theirs.rows.count} there"
    elif ours.rows.tokens != theirs.rows.tokens:
        how = "the rows have other tokens"
    else:
        how = "the rows have the same tokens, with other labels"
    return Gap("batches", theirs.number, how)


class _Walk:
    """`again` is a repeat of `theirs`, or else `theirs` itself."""

    def __init__(self, ours: RunTrace, theirs: RunTrace, again: RunTrace, limits: Limits) -> None:
        self._ours = ours
        self._theirs = theirs
        self._again = again
        self._limits = limits
        self.allowances = Allowances(ours, theirs, limits)
        self._starved = starved_units(ours, theirs) & starved_units(ours, again)
        self._rows_can_be_compared = True
        """Not once they are seen to be padded or sliced in another way, to no effect."""

    def _sketch_gap(self, stage: Stage, step: int | None, allowance: Allowance, *sketches: Sketches) -> Gap:
        ours, theirs, again = sketches
        return _gap(stage, step, ours, theirs, _with_noise(allowance, theirs, again), self._limits.floor)

    def _loss(self, ours: StepTrace, theirs: StepTrace, again: StepTrace) -> Gap:
        """A loop may divide by the ranks or the micro-batches before its backward pass, or after it."""
        factors = [1, self._ours.ranks, 1 / self._theirs.ranks, theirs.micro_batches, 1 / ours.micro_batches]
        # One pair of losses can be close by chance, so the noise of the gradient has a say too.
        noise = relative(total(distances(theirs.gradient, again.gradient)), total(norms(theirs.gradient)))
        allowed = self.allowances.loss(theirs, _NOISE_FACTOR * noise)
        allowed += _NOISE_FACTOR * abs(theirs.loss - again.loss)
        readings = (ours.loss * factor for factor in factors)
        loss = next((loss for loss in readings if abs(loss - theirs.loss) <= allowed), ours.loss)
        return _number_gap("loss", theirs.number, "it", loss, theirs.loss, allowed)

    def _starvation(self, ours: StepTrace, theirs: StepTrace) -> Gap | None:
        """The limit of a small tensor can exceed its whole gradient."""
        for unit, size in sizes(ours.gradient, theirs.gradient).items():
            if size and unit in self._starved:
                lacks, has = ("there", "here") if ours.gradient[unit][0] else ("here", "there")
                how = f"{unit} gets one {has}, and never {lacks}"
                return Gap("gradient", theirs.number, how, limit=self._limits.gradient, tensor=unit)
        return None

    def _gradient(self, ours: StepTrace, theirs: StepTrace, again: StepTrace) -> Gap:
        allowance = self.allowances.gradient(ours, theirs)
        gap = self._sketch_gap(
            "gradient", theirs.number, allowance, ours.gradient, theirs.gradient, again.gradient
        )
        starvation = self._starvation(ours, theirs)
        if starvation and starvation.is_beyond and not gap.is_beyond:
            return starvation
        if gap.is_beyond or not (ours.unclipped_norm and theirs.unclipped_norm and gap.limit):
            return gap
        allowed = gap.limit * max(ours.unclipped_norm, theirs.unclipped_norm)
        allowed += _NOISE_FACTOR * abs(theirs.unclipped_norm - again.unclipped_norm)
        unclipped = _number_gap(
            "gradient",
            theirs.number,
            "its norm before clipping",
            ours.unclipped_norm,
            theirs.unclipped_norm,
            allowed,
        )
        return unclipped if unclipped.is_beyond else gap

    def _update(self, ours: StepTrace, theirs: StepTrace, again: StepTrace) -> Gap:
        allowance = self.allowances.update(ours, theirs)
        gap = self._sketch_gap("update", theirs.number, allowance, ours.update, theirs.update, again.update)
        our_norm, their_norm, repeated = (total(norms(step.update)) for step in (ours, theirs, again))
        allowed = self.allowances.update_size(ours, theirs)
        allowed += _NOISE_FACTOR * abs(their_norm - repeated)
        size = _number_gap("update", theirs.number, "its norm", our_norm, their_norm, allowed)
        return size if size.is_beyond and not gap.is_beyond else gap

    def _step(self, ours: StepTrace, theirs: StepTrace, again: StepTrace) -> Iterator[Gap]:
        if ours.number != theirs.number:
            first = min(ours.number, theirs.number)
            yield Gap("update", first, "an fp16 scaler withholds it in one of the two")
        gradient = self._gradient(ours, theirs, again)
        if ours.rows != theirs.rows and self._rows_can_be_compared:
            if gradient.is_beyond or gradient.limit > SHARP:
                yield _other_rows(ours, theirs)
            # Really other rows have no effect either, if their advantage or the whole gradient is zero.
            self._rows_can_be_compared = self._theirs.samples or not gradient.limit
        loss = self._loss(ours, theirs, again)
        if gradient.is_beyond:
            yield replace(loss, how=f"{loss.how}, and its gradients are {gradient.distance:.2g} apart")
        elif self._limits.loss_alone:
            yield loss
        yield gradient
        self.allowances.accept_gradient(ours, theirs)
        if theirs.update:
            yield self._update(ours, theirs, again)
            self.allowances.accept_update(ours, theirs)

    def _saved(self) -> Iterator[Gap]:
        theirs = self._theirs.saved
        lacking = unsaved_tensor(self._ours, self._theirs)
        if lacking and self._limits.same_settings:
            yield lacking
        if theirs and not lacking:
            ours = {key: self._ours.saved[key] for key in theirs}
            yield self._sketch_gap("saved", None, self.allowances.saved(), ours, theirs, self._again.saved)

    def gaps(self, most_steps: int | None) -> Iterator[Gap]:
        """The caller stops at the first that is beyond its limit."""
        runs = (self._ours, self._theirs, self._again)
        if self._theirs.start:
            yield self._sketch_gap("start", None, self.allowances.start(), *(run.start for run in runs))
        for at in range(min(len(self._ours.steps), len(self._theirs.steps)))[:most_steps]:
            yield from self._step(*(run.steps[at] for run in runs))
        if most_steps is not None:
            return
        made, due = len(self._ours.steps), len(self._theirs.steps)
        if made != due:
            yield Gap("batches", min(made, due) + 1, f"there are {made} steps here, and {due} there")
        yield from self._saved()


def compare(
    ours: RunTrace,
    theirs: RunTrace,
    limits: Limits,
    repeat: RunTrace | None = None,
    most_steps: int | None = None,
) -> Outcome:
    """What a `repeat` of theirs differs by widens each limit. Nothing past `most_steps` is compared."""
    if gap := other_tensors(ours, theirs):
        return Outcome([gap], was_identical=False)
    walk = _Walk(ours, theirs, repeat or theirs, limits)
    outcome = Outcome()
    for gap in walk.gaps(most_steps):
        outcome.gaps.append(gap)
        if gap.is_beyond:
            break
    outcome.was_identical = walk.allowances.is_identical
    return outcome


def _by_layer(run: RunTrace, ours: Sketches, theirs: Sketches) -> dict[str, float]:
    layers: dict[str, list[str]] = defaultdict(list)
    for unit in theirs:
        layers[run.units[unit].layer].append(unit)
    apart = distances(ours, theirs)
    own = sizes(ours, theirs)
    return {
        layer: relative(
            total({unit: apart[unit] for unit in units}), total({unit: own[unit] for unit in units})
        )
        for layer, units in layers.items()
    }


def distances_by_layer(ours: RunTrace, theirs: RunTrace) -> Iterator[Distance]:
    """For each step that was sketched by unit, past any parting too."""
    if other_tensors(ours, theirs):
        return
    stages: tuple[Literal["gradient", "update"], ...] = ("gradient", "update")
    for our_step, their_step in zip(ours.steps, theirs.steps, strict=False):
        for stage in stages:
            sketches = getattr(their_step, stage)
            if sketches and "" not in sketches:
                by_layer = _by_layer(theirs, getattr(our_step, stage), sketches)
                yield Distance(stage=stage, step=their_step.number, by_layer=by_layer)
