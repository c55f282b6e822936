"""Recomputes each kept step's loss and gradient from logits, with no help from the trainer."""

import math
from collections.abc import Iterator

import torch

from .. import wire
from ..observers.history import Snapshot
from ..stash import Stash
from ..tensors import Pairs, Values, norm, ratio, squared
from .registry import analysis
from .replayer import Clipping, Replayer, Sums

_WORST = 5
_SETTLED = 1e-4
_SETTLED_IN_16_BITS = 1e-2
# A tensor is measured against at least this share of an average tensor's gradient; below it is noise.
_SMALLEST_SHARE = 0.1
_SHARED_AT_ONCE = 2**22


def _groups(parameters: Values) -> Iterator[list[str]]:
    group = []
    size = 0
    for name, parameter in parameters.items():
        group.append(name)
        size += parameter.numel()
        if size >= _SHARED_AT_ONCE:
            yield group
            group = []
            size = 0
    if group:
        yield group


def _mean_over_ranks(replayer: Replayer, scale: float) -> Pairs:
    """A sharded tensor's gradient has been averaged in the backward pass. The others are averaged here."""
    replicated = {}
    for name, entry in replayer.adapter.items():
        if entry.external:
            continue
        if replayer.layout.is_split(entry.parameter):
            yield name, replayer.subject.gradient(name) / scale
        else:
            replicated[name] = entry.parameter
    for group in _groups(replicated):
        flat = torch.cat([replayer.subject.gradient(name).reshape(-1) for name in group])
        mean = sum(replayer.peers.gather(flat)) / scale / replayer.job.world_size
        pieces = torch.split(mean, [replicated[name].numel() for name in group])
        for name, piece in zip(group, pieces, strict=True):
            yield name, piece.view(replicated[name].shape)


def _add_managed(replayer: Replayer, total: Stash, scale: float) -> Pairs:
    """Kernels such as KT's accumulate by themselves. Here they give one micro-batch at a time."""
    for name, entry in replayer.adapter.items():
        if entry.managed and replayer.job.rank == 0:
            yield name, total.get(name, 0) + replayer.subject.gradient(name) / scale
            entry.drop_gradient()
    total.discard()


def _reference(
    replayer: Replayer, snapshot: Snapshot, weights: list[float]
) -> tuple[Stash, Stash, list[Sums]]:
    """Returns the gradients that autograd makes, those of managed tensors, and each batch's summed loss."""
    stash = replayer.training.history.stash
    replayer.subject.clear_gradients()
    sums = []
    managed = stash(iter(()))
    is_repeatable = replayer.subject.kernels.is_repeatable()
    for batch, weight in zip(snapshot.batches, weights, strict=True):
        # Trainers scale by the number of ranks too; doing the same rounds 16-bit gradients as they do.
        of_the_loss = weight * snapshot.scale * replayer.job.world_size
        of_the_auxiliary_loss = snapshot.scale / len(weights)
        sums.append(replayer.summed(batch, (of_the_loss, of_the_auxiliary_loss)))
        if is_repeatable:
            managed = stash(_add_managed(replayer, managed, snapshot.scale))
            replayer.subject.kernels.refresh()
    return stash(_mean_over_ranks(replayer, snapshot.scale)), managed, sums


def _factor_of_all(step: wire.Step, limit: float, inside: float, outside: float, observed: float) -> float:
    """Returns what a trainer that clips the external gradients too has multiplied by.

    Those were seen only after clipping, so the factor comes from the trainer's norm, which is then held
    against the one that follows from it. Without that norm, it comes from the result.
    """
    if step.reported_norm:
        factor = limit / step.reported_norm
    elif math.isclose(math.hypot(observed, outside), limit, rel_tol=1e-2):
        factor = ratio(observed, inside)
    else:
        factor = 1.0
    return min(1.0, factor) or 1.0


def _clipping(step: wire.Step, inside: float, outside: float, observed: float) -> Clipping:
    """Clipping by norm multiplies every gradient by min(1, limit / (norm + 1e-6)).

    `inside` is the reference's norm. `outside` and `observed` are norms, at the optimizer, of the
    gradients that autograd did not and did produce. Trainers differ in whether they clip the former.
    """
    if not step.clip:
        return Clipping(1.0, 1.0, math.hypot(inside, outside))
    of_autograd_alone = Clipping(min(1.0, step.clip / (inside + 1e-6)), 1.0, inside)
    if not outside:
        return of_autograd_alone
    factor = _factor_of_all(step, step.clip, inside, outside, observed)
    options = [Clipping(factor, factor, math.hypot(inside, outside / factor)), of_autograd_alone]
    reported = step.reported_norm
    if reported is not None:
        return min(options, key=lambda option: abs(option.norm - reported))
    return min(options, key=lambda option: abs(option.inside * inside - observed))


def _clipping_of(replayer: Replayer, snapshot: Snapshot, reference: Stash) -> Clipping:
    observed = snapshot.gradients
    external = (observed[name] for name in observed if name not in reference and replayer.owns(name))
    outside = math.sqrt(replayer.peers.total(norm(external) ** 2) + snapshot.unsampled_norm**2)
    seen = norm(observed[name] for name in observed if name in reference)
    return _clipping(snapshot.facts, norm(reference.values()), outside, seen)


class _Comparison:
    """The error of a gradient is |observed - expected| / |expected|."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._squared_gaps: dict[str, float] = {}
        self._squared_sizes: dict[str, float] = {}

    def add(self, unclipped: Stash, factor: float) -> None:
        clip_value = self._snapshot.clip_value
        for name, gradient in unclipped.items():
            if clip_value is not None:
                gradient = gradient.clamp(-clip_value, clip_value)
            expected = factor * gradient
            observed = self._snapshot.gradients.get(name, torch.zeros(()))
            self._squared_gaps[name] = squared(observed.float() - expected)
            self._squared_sizes[name] = squared(expected)
        unclipped.discard()

    def of_all_tensors(self) -> float:
        return math.sqrt(ratio(sum(self._squared_gaps.values()), sum(self._squared_sizes.values())))

    def worst_tensors(self) -> list[wire.TensorError]:
        sizes = self._squared_sizes
        floor = _SMALLEST_SHARE**2 * sum(sizes.values()) / max(len(sizes), 1)
        errors = [
            wire.TensorError(name=name, error=math.sqrt(ratio(gap, max(sizes[name], floor))))
            for name, gap in self._squared_gaps.items()
        ]
        return sorted(errors, key=lambda found: -found.error)[:_WORST]


def _mistakes(
    replayer: Replayer, snapshot: Snapshot, sums: list[Sums], weights: list[float]
) -> dict[str, float]:
    """Returns the loss that each of the task's known mistakes would give."""
    mistakes = {}
    for name, losses in replayer.task.mistakes(snapshot.batches).items():
        wrong = [right._replace(loss=loss) for loss, right in zip(losses, sums, strict=True)]
        mistakes[name] = replayer.total(wrong, weights)
    return mistakes


def _replay(replayer: Replayer, snapshot: Snapshot) -> wire.Replay:
    objective = replayer.objective
    replayer.restore(snapshot.values)
    weights = replayer.task.weights(snapshot.batches)
    reference, managed, sums = _reference(replayer, snapshot, weights[objective])
    clipping = _clipping_of(replayer, snapshot, reference)
    replayer.clippings[snapshot.facts.number] = clipping
    comparison = _Comparison(snapshot)
    comparison.add(reference, clipping.inside)
    comparison.add(managed, clipping.outside)
    return wire.Replay(
        objective=objective,
        mistakes=_mistakes(replayer, snapshot, sums, weights[objective]) or None,
        step=snapshot.facts.number,
        losses={way: replayer.total(sums, weights[way]) for way in weights},
        terms=replayer.task.terms | {"a router's loss": replayer.total(sums, [0.0] * len(sums))},
        tokens=int(replayer.peers.total(sum(map(replayer.task.units, snapshot.batches)))),
        margins=replayer.task.margins(snapshot.batches),
        grad_error=comparison.of_all_tensors(),
        external=len(managed),
        grad_norm=clipping.norm,
        worst=comparison.worst_tensors(),
    )


def _distance(replay: wire.Replay, step: wire.Step) -> float:
    """Clipping hides a gradient's size, so the norm before it counts too."""
    before = step.reported_norm or step.norm_before_clipping
    return replay.grad_error + (abs(ratio(before, replay.grad_norm) - 1) if before else 0)


def _nearest_replay(replayer: Replayer, snapshot: Snapshot) -> wire.Replay:
    number = snapshot.facts.number
    earlier = list(replayer.variants.values())
    variants = sorted(replayer.task.variants(snapshot.batches), key=lambda variant: variant not in earlier)
    settled = _SETTLED if replayer.training.setup.dtype == "fp32" else _SETTLED_IN_16_BITS
    tried = []
    for variant in variants:
        replayer.task.variant = variant
        replay = _replay(replayer, snapshot)
        distance = max(replayer.peers.gather(_distance(replay, snapshot.facts))) if variants[1:] else 0.0
        tried.append((distance, replay, variant, replayer.clippings[number]))
        if distance < settled:
            break
    _, replay, replayer.variants[number], replayer.clippings[number] = min(tried, key=lambda entry: entry[0])
    return replay


@analysis("replay", after=("rows", "rollouts"))
def replay_steps(replayer: Replayer) -> list[wire.Replay]:
    replayer.set_mode(training=True)
    return [_nearest_replay(replayer, snapshot) for snapshot in replayer.replayed]
