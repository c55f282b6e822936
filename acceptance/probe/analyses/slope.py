"""Holds the trainer's gradient against forward passes alone, which a wrong backward cannot fool.

For the weights w, their gradient g and a small step d:  (loss(w + d) - loss(w - d)) / 2 = g · d
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch

from .. import routing, wire
from ..blame import NotUnderstoodError
from ..observers.history import Snapshot
from ..subject.names import layer_of
from ..tensors import Values, norm, spread, squared
from .registry import analysis
from .replayer import Replayer


@dataclass(frozen=True)
class StepSizes:
    changes: tuple[float, ...]
    """The changes in the loss to aim for: above rounding noise, below where the loss curves."""
    floor: float
    """A change below this is noise."""
    settled: float
    """An error so small that the other sizes need not be tried."""


_FINE = StepSizes((1e-4, 2.5e-4, 6e-4, 1.5e-3), floor=2e-5, settled=3e-3)
_COARSE = StepSizes((0.01, 0.02, 0.04, 0.08), floor=8e-3, settled=2e-2)
_LONGEST_STEP = 0.2  # As a share of the layer's own norm.
_LAYERS = 3
_EXTERNAL_LAYERS = 8
_SMALL_MODEL = 50_000_000
_FAINTEST = 1e-3
_DOUBTFUL = 1e-3


def _direction(kind: str, gradients: Values, size: float) -> tuple[Values, dict[str, float]]:
    """Returns a direction, and each tensor's expected share of gradient · direction."""
    if kind == "gradient":
        return gradients, {name: squared(gradient) for name, gradient in gradients.items()}
    # The gradient itself is blind to a fault in its small tensors, and to a missing part that is at a
    # right angle to it. "balanced" sees the first, and "random" sees both.
    generator = torch.Generator().manual_seed(0)
    direction = {}
    for name, gradient in gradients.items():
        length = norm([gradient])
        if not length > _FAINTEST * size:
            continue
        if kind == "balanced":
            direction[name] = gradient / length**2
        else:
            direction[name] = torch.randn(gradient.shape, generator=generator) / length
    return direction, dict.fromkeys(direction, 1.0)


class _Slopes:
    def __init__(self, replayer: Replayer, snapshot: Snapshot) -> None:
        self._replayer = replayer
        self._batches = snapshot.batches
        self.values = snapshot.values
        self.observed = snapshot.gradients
        self._clipping = replayer.clippings[snapshot.facts.number]
        replayer.task.variant = replayer.variants[snapshot.facts.number]
        self._weights = replayer.task.weights(snapshot.batches)[replayer.objective]
        setup = replayer.training.setup
        exact = setup.dtype == "fp32" and not setup.tf32 and not replayer.subject.kernels.present
        exact = exact and all(entry.parameter.dtype == torch.float32 for entry in replayer.adapter.values())
        self.sizes = _FINE if all(replayer.peers.gather(exact)) else _COARSE
        replayer.set_mode(training=True)
        replayer.restore(self.values)
        with routing.recorded() as self._choices:
            replayer.loss(self._batches, self._weights)

    def _gradient(self, name: str) -> torch.Tensor:
        external = self._replayer.adapter[name].external
        return self.observed[name].float() / (self._clipping.outside if external else self._clipping.inside)

    def _total(self, by_tensor: dict[str, float]) -> float:
        replayer = self._replayer
        return replayer.peers.total(sum(value for name, value in by_tensor.items() if replayer.owns(name)))

    def _length(self, tensors: Values) -> float:
        return math.sqrt(self._total({name: squared(tensor) for name, tensor in tensors.items()}))

    def _moved(self, direction: Values, step: float) -> Values:
        return {
            name: (self.values[name] + step * way).to(self.values[name].dtype)
            for name, way in direction.items()
        }

    def _loss_at(self, values: Values) -> float:
        self._replayer.subject.set_values(values.items())
        with routing.repeated(self._choices):
            return self._replayer.loss(self._batches, self._weights)

    def _error(self, direction: Values, step: float, slope: float) -> float | None:
        """Returns None if the loss changes too little to tell."""
        ahead = self._moved(direction, step)
        behind = self._moved(direction, -step)
        measured = (self._loss_at(ahead) - self._loss_at(behind)) / 2
        # Rounding to the tensor's dtype changes the step, so the prediction uses the one really made.
        products = {}
        for name in direction:
            made = (ahead[name].double() - behind[name].double()) / 2
            products[name] = float((self._gradient(name) * made).sum())
        predicted = self._total(products)
        if max(step * slope, abs(measured)) < self.sizes.floor:
            return None
        return (measured - predicted) / (step * slope)

    def errors(self, kind: str, tensors: list[str]) -> list[float]:
        gradients = {name: self._gradient(name) for name in tensors}
        direction, shares = _direction(kind, gradients, self._length(gradients))
        slope = math.sqrt(self._total(shares)) if kind == "random" else self._total(shares)
        if not slope:
            return []
        longest = _LONGEST_STEP * max(self._length({name: self.values[name] for name in tensors}), 1.0)
        shrink = min(1.0, longest / (self.sizes.changes[-1] / slope * self._length(direction)))
        steps = [change * shrink / slope for change in self.sizes.changes]
        usual = steps[1]
        errors = [self._error(direction, usual, slope)]
        if abs(errors[0] or math.inf) > self.sizes.settled:
            errors = [errors[0] if step is usual else self._error(direction, step, slope) for step in steps]
        self._replayer.subject.set_values((name, self.values[name]) for name in tensors)
        return [error for error in errors if error is not None]


def _step(replayer: Replayer) -> Snapshot | None:
    """Returns a late step, when B is no longer zero. A full window takes in the accumulation.

    The replay vouches for that too, unless tensors are external, so a costly model gets the smallest.
    """
    steps = {at: snapshot for at, snapshot in enumerate(replayer.replayed) if snapshot.gradients}
    # Every ratio of a step may be clipped, and its gradient then has no slope to measure.
    steps = {at: snapshot for at, snapshot in steps.items() if snapshot.facts.grad_norm} or steps
    replays = replayer.recorder.facts.replay or []
    doubtful = {at for at, one in enumerate(replays) if one.margins and one.margins.uncertainty > _DOUBTFUL}
    steps = {at: snapshot for at, snapshot in steps.items() if at not in doubtful} or steps
    if not all(replayer.peers.gather(bool(steps))):
        return None
    external = any(replayer.peers.gather(any(entry.external for entry in replayer.adapter.values())))
    if replayer.is_costly and not external:
        chosen = min(steps, key=lambda at: (at == 0, len(steps[at].tokens)))
    else:
        chosen = max(steps, key=lambda at: (len(steps[at].batches), at))
    return replayer.replayed[int(replayer.peers.gather(chosen)[0])]


@analysis("slope", needs=("replay",))
def measure_slopes(replayer: Replayer) -> list[wire.Slope]:
    snapshot = _step(replayer)
    if snapshot is None:
        return []
    if snapshot.clip_value is not None:
        raise NotUnderstoodError(
            "Gradients were clipped by value, so they no longer give the loss's slope. Clip by norm, or "
            "waive the check."
        )
    slopes = _Slopes(replayer, snapshot)
    layers: dict[tuple[bool, str], list[str]] = defaultdict(list)
    for name in slopes.observed:
        layers[replayer.adapter[name].external, layer_of(name)].append(name)
    every = list(dict.fromkeys(key for keys in replayer.peers.gather(list(layers)) for key in keys))
    chosen = spread([(external, layer) for external, layer in every if not external], _LAYERS)
    chosen += spread([(external, layer) for external, layer in every if external], _EXTERNAL_LAYERS)
    small = replayer.size <= _SMALL_MODEL and not replayer.is_costly
    thorough = all(replayer.peers.gather(small)) and slopes.sizes is _FINE
    kinds: tuple[Any, ...] = ("gradient", "balanced", "random") if thorough else ("gradient",)
    return [
        wire.Slope(
            layer=f"{layer} (external)" if external and not layer.startswith("external") else layer,
            direction=kind,
            errors=slopes.errors(kind, layers[external, layer]),
        )
        for external, layer in chosen
        for kind in kinds
    ]
