"""Recomputes each kept step's loss and gradient from logits, with no help from the trainer."""

import math
from collections.abc import Iterator

import torch

from .. import wire
from ..observers.history import Snapshot
from ..stash import Stash
from ..tensors import Pairs, norm, ratio, squared
from .registry import analysis
from .replayer import Clipping, Replayer, Sums

_WORST = 5
# A tensor is measured against at least this share of an average tensor's gradient; below it is noise.
_SMALLEST_SHARE = 0.1
_SHARED_AT_ONCE = 2**22


def _groups(parameters: dict[str, torch.Tensor]) -> Iterator[list[str]]:
    group, size = [], 0
    for name, parameter in parameters.items():
        group.append(name)
        if (size := size + parameter.numel()) >= _SHARED_AT_ONCE:
            yield group
            group, size = [], 0
    if group:
        yield group


def _mean_over_ranks(replayer: Replayer, scale: float) -> Pairs:
    parameters = {name: entry.parameter for name, entry in replayer.adapter.items() if not entry.external}
    gradient, is_split = replayer.subject.gradient, replayer.layout.is_split
    yield from ((name, gradient(name) / scale) for name, p in parameters.items() if is_split(p))
    for group in _groups({name: p for name, p in parameters.items() if not is_split(p)}):
        total = sum(replayer.peers.gather(torch.cat([gradient(n).reshape(-1) for n in group])))
        pieces = torch.split(total / scale / replayer.job.world_size, [parameters[n].numel() for n in group])
        yield from (
            (name, piece.view(parameters[name].shape)) for name, piece in zip(group, pieces, strict=True)
        )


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
    """The gradients that autograd makes, those of managed tensors, and each batch's summed loss."""
    stash = replayer.training.history.stash
    replayer.subject.clear_gradients()
    sums, managed, repeats = [], stash(iter(())), replayer.subject.kernels.is_repeatable()
    for batch, weight in zip(snapshot.batches, weights, strict=True):
        # Trainers scale by the number of ranks too; doing the same rounds 16-bit gradients as they do.
        scaled = weight * snapshot.scale * replayer.job.world_size, snapshot.scale / len(weights)
        sums.append(replayer.summed(batch, scaled))
        if repeats:
            managed = stash(_add_managed(replayer, managed, snapshot.scale))
            replayer.subject.kernels.refresh()
    return stash(_mean_over_ranks(replayer, snapshot.scale)), managed, sums


def _clipping(step: wire.Step, inside: float, outside: float, observed: float) -> Clipping:
    """`inside` is the reference's norm. `outside` and `observed` are norms, at the optimizer, of the
    gradients that autograd did not and did produce. Trainers differ in whether they clip the former.
    """
    limit, reported = step.clip, step.reported_norm
    if not limit:
        return Clipping(1.0, 1.0, math.hypot(inside, outside))
    options = [Clipping(min(1.0, limit / (inside + 1e-6)), 1.0, inside)]
    if outside:
        # The external gradients were seen only after clipping, so the factor comes from the trainer's
        # norm, which is then held against the one that follows from it. Failing that, from the result.
        reached = math.isclose(math.hypot(observed, outside), limit, rel_tol=1e-2)
        factor = (
            min(1.0, limit / reported if reported else ratio(observed, inside) if reached else 1.0) or 1.0
        )
        options.insert(0, Clipping(factor, factor, math.hypot(inside, outside / factor)))
    if reported is not None:
        return min(options, key=lambda option: abs(option.norm - reported))
    return min(options, key=lambda option: abs(option.inside * inside - observed))


def _replay(replayer: Replayer, snapshot: Snapshot) -> wire.Replay:
    observed = snapshot.gradients
    objective = replayer.objective
    replayer.restore(snapshot.values)
    weights = replayer.task.weights(snapshot.batches)
    reference, managed, sums = _reference(replayer, snapshot, weights[objective])
    external = (observed[name] for name in observed if name not in reference and replayer.owns(name))
    outside = math.sqrt(replayer.peers.total(norm(external) ** 2) + snapshot.unsampled_norm**2)
    seen = norm(observed[name] for name in observed if name in reference)
    clipping = _clipping(snapshot.facts, norm(reference.values()), outside, seen)
    replayer.clippings[snapshot.facts.number] = clipping
    gaps, sizes = {}, {}
    for stash, factor in ((reference, clipping.inside), (managed, clipping.outside)):
        for name, expected in stash.items():
            if snapshot.clip_value is not None:
                expected = expected.clamp(-snapshot.clip_value, snapshot.clip_value)
            gaps[name] = squared(observed.get(name, torch.zeros(())).float() - factor * expected)
            sizes[name] = squared(factor * expected)
        stash.discard()
    floor = _SMALLEST_SHARE**2 * sum(sizes.values()) / max(len(sizes), 1)
    errors = {name: math.sqrt(ratio(gap, max(sizes[name], floor))) for name, gap in gaps.items()}
    own = weights[objective]
    mistakes = {
        name: replayer.total(
            [right._replace(loss=value) for value, right in zip(values, sums, strict=True)], own
        )
        for name, values in replayer.task.mistakes(snapshot.batches).items()
    }
    return wire.Replay(
        objective=objective,
        mistakes=mistakes or None,
        step=snapshot.facts.number,
        losses={way: replayer.total(sums, weights[way]) for way in weights},
        terms=replayer.task.terms | {"a router's loss": replayer.total(sums, [0.0] * len(sums))},
        tokens=int(replayer.peers.total(sum(map(replayer.task.units, snapshot.batches)))),
        grad_error=math.sqrt(ratio(sum(gaps.values()), sum(sizes.values()))),
        external=len(managed),
        grad_norm=clipping.norm,
        worst=[
            wire.TensorError(name=name, error=errors[name])
            for name in sorted(errors, key=lambda n: -errors[n])[:_WORST]
        ],
    )


@analysis("replay", after=("rows",))
def replay_steps(replayer: Replayer) -> list[wire.Replay]:
    replayer.set_mode(training=True)
    return [_replay(replayer, snapshot) for snapshot in replayer.replayed]
