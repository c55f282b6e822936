"""Recomputes each kept step's loss and gradient from logits, with no help from the trainer."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from .. import kt
from ..observers.history import Snapshot
from ..stash import Stash
from ..tensors import Pairs, is_sharded, norm, ratio, squared, whole
from .replayer import OBJECTIVES, Clipping, Replayer, count_targets

_WORST = 5
# A tensor is measured against at least this share of an average tensor's gradient; below it is noise.
_SMALLEST_SHARE = 0.1
_SHARED_AT_ONCE = 2**22


def _gradient(parameter: torch.Tensor) -> torch.Tensor:
    return torch.zeros(parameter.shape) if parameter.grad is None else whole(parameter.grad).float()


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
    yield from ((name, _gradient(p) / scale) for name, p in parameters.items() if is_sharded(p))
    for group in _groups({name: p for name, p in parameters.items() if not is_sharded(p)}):
        total = sum(replayer.peers.gather(torch.cat([_gradient(parameters[n]).reshape(-1) for n in group])))
        pieces = torch.split(total / scale / replayer.job.world_size, [parameters[n].numel() for n in group])
        yield from (
            (name, piece.view(parameters[name].shape)) for name, piece in zip(group, pieces, strict=True)
        )


def _add_kt_gradients(replayer: Replayer, total: Stash, scale: float) -> Pairs:
    """KT accumulates in its own kernels. Here they give one micro-batch at a time, averaged over ranks."""
    for name, entry in replayer.adapter.items():
        if entry.under_kt and replayer.job.rank == 0:
            yield name, total.get(name, 0) + _gradient(entry.parameter) / scale
            entry.drop_gradient()
    total.discard()


def _reference(
    replayer: Replayer, snapshot: Snapshot, weights: list[float]
) -> tuple[Stash, Stash, list[float]]:
    """The gradients that autograd makes, those that KT makes, and each batch's summed cross-entropy."""
    stash = replayer.training.history.stash
    replayer.parameters.clear_gradients()
    sums, of_kt = [], stash(iter(()))
    for batch, weight in zip(snapshot.batches, weights, strict=True):
        # Trainers scale by the number of ranks too; doing the same rounds 16-bit gradients as they do.
        sums.append(replayer.cross_entropy(batch, weight * snapshot.scale * replayer.job.world_size))
        if kt.is_repeatable(replayer.parameters.model):
            of_kt = stash(_add_kt_gradients(replayer, of_kt, snapshot.scale))
            kt.refresh(replayer.parameters.model)
    return stash(_mean_over_ranks(replayer, snapshot.scale)), of_kt, sums


def _clipping(step: dict[str, Any], inside: float, outside: float, observed: float) -> Clipping:
    """`inside` is the reference's norm. `outside` and `observed` are norms, at the optimizer, of the
    gradients that autograd did not and did produce. Trainers differ in whether they clip the former.
    """
    limit, reported = step["clip"], step["reported_norm"]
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


def _replay(replayer: Replayer, snapshot: Snapshot) -> dict[str, Any]:
    observed = snapshot.gradients
    replayer.parameters.set_values(snapshot.values.items())
    weights = replayer.weights(snapshot.batches)
    reference, of_kt, sums = _reference(replayer, snapshot, weights[replayer.job.objective])
    external = (observed[name] for name in observed if name not in reference and replayer.owns(name))
    outside = math.sqrt(replayer.peers.total(norm(external) ** 2))
    seen = norm(observed[name] for name in observed if name in reference)
    clipping = _clipping(snapshot.facts, norm(reference.values()), outside, seen)
    replayer.clippings[snapshot.facts["number"]] = clipping
    gaps, sizes = {}, {}
    for stash, factor in ((reference, clipping.inside), (of_kt, clipping.outside)):
        for name, expected in stash.items():
            gaps[name] = squared(observed.get(name, torch.zeros(())).float() - factor * expected)
            sizes[name] = squared(factor * expected)
        stash.discard()
    floor = _SMALLEST_SHARE**2 * sum(sizes.values()) / max(len(sizes), 1)
    errors = {name: math.sqrt(ratio(gap, max(sizes[name], floor))) for name, gap in gaps.items()}
    return {
        "step": snapshot.facts["number"],
        "losses": {
            objective: replayer.peers.total(sum(w * s for w, s in zip(weights[objective], sums, strict=True)))
            for objective in OBJECTIVES
        },
        "tokens": int(replayer.peers.total(sum(map(count_targets, snapshot.batches)))),
        "grad_error": math.sqrt(ratio(sum(gaps.values()), sum(sizes.values()))),
        "external": len(of_kt),
        "grad_norm": clipping.norm,
        "worst": [
            {"name": name, "error": errors[name]}
            for name in sorted(errors, key=lambda n: -errors[n])[:_WORST]
        ],
    }


def replay_steps(replayer: Replayer) -> list[dict[str, Any]]:
    replayer.set_mode(training=True)
    return [_replay(replayer, snapshot) for snapshot in replayer.snapshots if snapshot.batches]
