"""How far two healthy runs may lie apart at each stage. docs/comparing.md derives the terms."""

import math
from dataclasses import dataclass

from acceptance.checks.tolerances import SINGLE_TENSOR_FACTOR
from acceptance.checks.traces import (
    ByUnit,
    RunTrace,
    Sketches,
    StepTrace,
    distances,
    norms,
    relative,
    sizes,
    total,
)

EXACT = 1e-3
"""For what no forward or backward pass has rounded."""

# Once the weights differ at all, a token can fall on the other side of a kink or go to another expert.
_AFTER_DRIFT = 1e-2
_AFTER_DRIFT_WITH_EXPERTS = 0.1
_DRIFT_FACTOR = 3
# A gradient far below the run's largest is mostly rounding.
_LEAST_GRADIENT = 0.01
_SMALL_LOSS = 0.1
# Adam's step is about the gradient's sign. An error of e flips a share e of the signs, a distance of √e.
_SIGN_FACTOR = 3
_FLIPS = 2
_UNEQUAL_UPDATE = 0.03
# Muon orthogonalises in bf16, which changes a small update's norm by up to this.
_UNEQUAL_SIZE = 2e-3
_UPDATE_SIZE = 0.1
_IN_16_BITS = 1e-2
# A file may hold weights with the adapter's product merged in.
_MERGE_FACTOR = 10


@dataclass(frozen=True)
class Limits:
    """Relative, for two runs that start a step from the same weights."""

    gradient: float
    loss: float
    exact: float = EXACT
    in_16_bits: bool = False
    same_settings: bool = True
    """Without it, the two may scale their losses and save their files in different ways."""
    loss_alone: bool = True
    """Whether a loss that differs counts though the gradient agrees."""

    @property
    def floor(self) -> float:
        """A small tensor is measured against this share of the average one."""
        return 1.0 if self.in_16_bits else 0.1


@dataclass(frozen=True)
class Allowance:
    """Absolute distances."""

    by_unit: ByUnit
    slack: float = 0.0
    """For the whole, and just as much for any one unit."""

    @property
    def whole(self) -> float:
        return total(self.by_unit) + self.slack

    def for_one(self, floor: float) -> ByUnit:
        """One unit is noisier than the whole, and so is the estimate of its distance."""
        count = sum(allowed > 0 for allowed in self.by_unit.values())
        least = floor * total(self.by_unit) / math.sqrt(max(count, 1))
        return {
            unit: SINGLE_TENSOR_FACTOR * max(allowed, least) + self.slack
            for unit, allowed in self.by_unit.items()
        }


class Allowances:
    """Follows two runs through their steps. What has been accepted so far decides what is allowed next."""

    def __init__(self, ours: RunTrace, theirs: RunTrace, limits: Limits) -> None:
        self.is_identical = True
        """Whether all gradients and updates so far agree bit for bit."""
        self._theirs = theirs
        self._limits = limits
        self._rounding = {
            name: max(unit.rounding, ours.units[name].rounding) for name, unit in theirs.units.items()
        }
        self._largest_gradient = max(total(norms(step.gradient)) for step in theirs.steps)
        self._gradient_sizes: ByUnit = {}
        """The largest so far."""
        self._errors: ByUnit = {}
        """The largest relative distance of each unit's gradient so far."""
        self._whole_error = 0.0
        self._update_share = 0.0
        """What the last update that was sketched by unit was allowed, relative to its size."""
        self._sign_share = 0.0
        """The largest share of an update so far that the gradients' errors could explain."""
        self._apart: Sketches = {}
        """The sums of our weights, less theirs."""
        self._moved: ByUnit = {}
        """Their updates' norms, added in squares."""

    @property
    def _weights_apart(self) -> float:
        return math.hypot(*(number for sums in self._apart.values() for number in sums))

    @property
    def _after_drift(self) -> float:
        if not self._weights_apart:
            return 0.0
        return _AFTER_DRIFT_WITH_EXPERTS if self._theirs.routes else _AFTER_DRIFT

    def start(self) -> Allowance:
        """An adapter may be made in the base's dtype, and then widened."""
        share = self._limits.exact + (_IN_16_BITS if self._limits.in_16_bits else 0)
        return Allowance({unit: share * norm for unit, norm in norms(self._theirs.start).items()})

    def loss(self, theirs: StepTrace, gradient_noise: float) -> float:
        """To first order, weights that are δw apart give losses that are ‖g‖ ‖δw‖ apart."""
        share = max(self._limits.loss, self._after_drift / 10) + gradient_noise / 10
        gradient = max(theirs.unclipped_norm, total(norms(theirs.gradient)))
        return share * max(abs(theirs.loss), _SMALL_LOSS) + 2 * gradient * self._weights_apart

    def gradient(self, ours: StepTrace, theirs: StepTrace) -> Allowance:
        share = max(self._limits.gradient, self._after_drift)
        drift = _DRIFT_FACTOR * relative(self._weights_apart, total(self._moved))
        own = sizes(ours.gradient, theirs.gradient)
        largest = {
            unit: max(size, self._gradient_sizes.get(unit, self._largest_gradient))
            for unit, size in own.items()
        }
        lacking = max(_LEAST_GRADIENT * self._largest_gradient - total(own), 0.0)
        return Allowance({unit: share * own[unit] + drift * largest[unit] for unit in own}, share * lacking)

    def accept_gradient(self, ours: StepTrace, theirs: StepTrace) -> None:
        apart = distances(ours.gradient, theirs.gradient)
        own = sizes(ours.gradient, theirs.gradient)
        for unit, size in own.items():
            self._errors[unit] = max(self._errors.get(unit, 0.0), relative(apart[unit], size))
            if unit:
                self._gradient_sizes[unit] = max(self._gradient_sizes.get(unit, 0.0), size)
        self._whole_error = max(self._whole_error, relative(total(apart), total(own)))
        self.is_identical &= ours.gradient_digest == theirs.gradient_digest and not total(apart)

    def _stored(self, unit: str) -> float:
        """The error of storing a unit's weights."""
        if not unit:
            return math.hypot(*map(self._stored, self._rounding))
        return self._rounding[unit] * (self._theirs.start[unit][0] + self._moved.get(unit, 0.0))

    def update(self, ours: StepTrace, theirs: StepTrace) -> Allowance:
        own = sizes(ours.update, theirs.update)
        least = self._limits.exact if self.is_identical else max(self._limits.exact, _UNEQUAL_UPDATE)
        by_unit = {}
        for unit, size in own.items():
            share = least + _SIGN_FACTOR * math.sqrt(self._errors[unit]) + self._rounding.get(unit, 0.0)
            by_unit[unit] = size * max(share, 0 if unit else self._update_share) + self._stored(unit)
        elements = sum(unit.size for unit in self._theirs.units.values())
        one_flip = 0.0 if self.is_identical else 2 * total(own) / math.sqrt(elements)
        return Allowance(by_unit, math.sqrt(_FLIPS) * one_flip)

    def _share_from_signs(self, own: ByUnit) -> float:
        explained = {unit: size * _SIGN_FACTOR * math.sqrt(self._errors[unit]) for unit, size in own.items()}
        return max(self._sign_share, relative(total(explained), total(own)))

    def update_size(self, ours: StepTrace, theirs: StepTrace) -> float:
        """Rounding turns an update far more than it stretches it, so its norm has a limit of its own."""
        own = sizes(ours.update, theirs.update)
        size = max(total(norms(step.update)) for step in (ours, theirs))
        least = self._limits.exact if self.is_identical else max(self._limits.exact, _UNEQUAL_SIZE)
        explained = least + self._share_from_signs(own) + max(self._rounding.values())
        at_most = max(self._limits.exact, _UPDATE_SIZE) + self._whole_error
        return size * min(explained, at_most) + self._stored("")

    def accept_update(self, ours: StepTrace, theirs: StepTrace) -> None:
        self._sign_share = self._share_from_signs(sizes(ours.update, theirs.update))
        if "" not in ours.update:
            size = total(sizes(ours.update, theirs.update))
            self._update_share = relative(total(self.update(ours, theirs).by_unit), size)
        for unit, (norm, *their_sums) in theirs.update.items():
            our_sums = ours.update[unit][1:]
            earlier = self._apart.get(unit, [0.0] * len(our_sums))
            self._apart[unit] = [
                before + our - their for before, our, their in zip(earlier, our_sums, their_sums, strict=True)
            ]
            self._moved[unit] = math.hypot(self._moved.get(unit, 0.0), norm)
        self.is_identical &= not self._weights_apart

    def saved(self) -> Allowance:
        """A file may hold 16-bit copies, and the optimizer's moments, which differ as the gradients do."""
        share = self._limits.exact + self._whole_error
        if not (self.is_identical and self._limits.same_settings):
            share += _IN_16_BITS
        by_key = {key: share * norm for key, norm in norms(self._theirs.saved).items()}
        return Allowance(by_key, _MERGE_FACTOR * self._weights_apart)
