"""Finds tensors that one run trains and another gives no gradient at all, which no rounding explains."""

import math

from acceptance.checks.traces import RunTrace, Sketches, norms, total

# A gradient that should cancel to zero, as a key's bias's does, keeps about 2⁻⁸ of its terms in bf16.
_RESIDUE = 0.02
# One token can stray to a module that is otherwise idle.
_LEAST_STEPS = 2


def _is_substantial(gradient: Sketches, unit: str) -> bool:
    average = total(norms(gradient)) / math.sqrt(len(gradient))
    return gradient[unit][0] > _RESIDUE * average


def _by_unit(run: RunTrace) -> list[Sketches]:
    return [step.gradient for step in run.steps if step.gradient.keys() == run.units.keys()]


def _without_gradient(run: RunTrace) -> set[str]:
    gradients = _by_unit(run)
    return {unit for unit in run.units if not any(gradient[unit][0] for gradient in gradients)}


def _with_gradient(run: RunTrace) -> set[str]:
    gradients = _by_unit(run)
    least = max(_LEAST_STEPS, len(gradients) / 2)
    return {
        unit for unit in run.units if sum(_is_substantial(gradient, unit) for gradient in gradients) >= least
    }


def starved_units(one: RunTrace, other: RunTrace) -> set[str]:
    """Those whose gradient is always zero in either run, and substantial at most steps of the other."""
    in_one = _without_gradient(one) & _with_gradient(other)
    in_other = _without_gradient(other) & _with_gradient(one)
    return in_one | in_other
