"""Which adapter tensors never had a gradient or never moved, and whether routing excuses them."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace

import torch

from .. import wire
from ..naming import is_idle_for_text, matches
from ..observers.history import Snapshot
from ..recorder import joined, names
from ..tensors import Pairs, Tensors, Values
from .registry import analysis
from .replayer import Replayer
from .updates import replay_updates

_DISTURBANCE = 0.5
_MEDIA = ("pixel_values", "input_features", "input_values")


def _disturbed(replayer: Replayer, values: Tensors, idle: Values) -> Pairs:
    generator = torch.Generator().manual_seed(0)
    for name, flags in idle.items():
        value = values[name]
        noise = _DISTURBANCE * torch.randn(value.shape, generator=generator)
        replayer.adapter[name].by_expert(noise)[~flags] = 0
        yield name, (value + noise).to(value.dtype)


def _influence(replayer: Replayer, idle: Values, snapshots: list[Snapshot]) -> tuple[float, float]:
    """An expert is unrouted if the loss does not depend on it. That needs no knowledge of the router."""
    replayer.set_mode(training=True)
    steps = [(one, replayer.task.weights(one.batches)[replayer.task.default_objective]) for one in snapshots]

    def losses(*, disturbed: bool) -> Iterator[float]:
        for snapshot, weights in steps:
            replayer.restore(snapshot.values)
            if disturbed:
                replayer.parameters.set_values(_disturbed(replayer, snapshot.values, idle))
            yield replayer.loss(snapshot.batches, weights)

    first = list(losses(disturbed=False))
    changes = [abs(one - other) for one, other in zip(first, losses(disturbed=True), strict=True)]
    if not any(changes):  # Then there is nothing for noise to explain.
        return 0.0, 0.0
    noise = max(0.0, *(abs(one - other) for one, other in zip(first, losses(disturbed=False), strict=True)))
    return max(1.0 if math.isnan(change) else change for change in changes), noise


def _idle(replayer: Replayer, active: Values, judged: list[str], snapshots: list[Snapshot]) -> wire.Idle:
    idle = {name: ~active[name] for name in judged if not active[name].all()}
    experts = {name: flags for name, flags in idle.items() if replayer.adapter[name].experts}
    # One step does not reach every tensor that a longer run would.
    disturbed = idle if len(replayer.training.steps) == 1 else experts
    influence = noise = 0.0
    if any(replayer.peers.gather(bool(disturbed))):
        influence, noise = _influence(replayer, disturbed, snapshots)
    return wire.Idle(
        tensors=names(name for name in idle if name not in experts),
        experts=names(
            f"{name}[expert {expert}]" if len(flags) > 1 else name
            for name, flags in experts.items()
            for expert in flags.nonzero().flatten().tolist()
        ),
        influence=influence,
        noise=noise,
        all_disturbed=disturbed is idle,
    )


def _is_used(replayer: Replayer, name: str) -> bool:
    job, batches = replayer.job, replayer.snapshots[0].batches
    text_alone = not any(key.startswith(_MEDIA) for batch in batches for key in batch.kwargs)
    # A constant that is added to both rewards of a pair has no gradient.
    unused = [*job.unused, "v_head.summary.bias"]
    return not any(matches(name, p) for p in unused) and not (
        text_alone and is_idle_for_text(name, job.unreached)
    )


def _with_unsampled(replayer: Replayer, judged: list[str], *both: wire.Idle) -> list[wire.Idle]:
    """An expert that is stored apart may rightly be idle, and is not judged."""
    unsampled, rate = replayer.training.unsampled, max(min(s.rates or [0]) for s in replayer.training.steps)
    parts = replayer.peers.gather(unsampled.unmoved(rate))
    still = set.intersection(*(same for same, _ in parts)) & set().union(*(could for _, could in parts))
    judged = [name for name in judged if not re.search(r"experts\.\d", name)]
    found = [[n for n in judged if n not in unsampled.with_gradient], [n for n in judged if n in still]]
    return [
        replace(idle, tensors=joined(idle.tensors, names(more)), all_disturbed=False) if more else idle
        for idle, more in zip(both, found, strict=True)
    ]


@analysis("coverage")
def measure_coverage(replayer: Replayer) -> wire.Coverage:
    history = replayer.training.history
    used = [name for name in replayer.adapter if _is_used(replayer, name)]
    # A matrices can only be judged in a run that updates twice.
    updates = sum(step.learning_rate > 0 < step.grad_norm for step in replayer.training.steps)
    judged = [name for name in used if updates > 1 or not replayer.adapter[name].waits]
    learning = [snapshot for snapshot in replayer.snapshots if snapshot.facts.learning_rate > 0]
    no_gradient = _idle(replayer, history.had_gradient, judged, replayer.snapshots)
    alike = len(learning) == len(replayer.snapshots) and all(
        history.had_gradient[name].equal(history.moved[name]) for name in judged
    )
    unmoved = (
        no_gradient if all(replayer.peers.gather(alike)) else _idle(replayer, history.moved, judged, learning)
    )
    others = [name for name in replayer.parameters.unsampled if _is_used(replayer, name)]
    if others:
        no_gradient, unmoved = _with_unsampled(replayer, others, no_gradient, unmoved)
    return wire.Coverage(
        units=sum(len(history.moved[name]) for name in judged) + len(others),
        unused=len(replayer.adapter) + len(replayer.parameters.unsampled) - len(used) - len(others),
        no_gradient=no_gradient,
        unmoved=unmoved,
        updates=replay_updates(replayer),
    )
