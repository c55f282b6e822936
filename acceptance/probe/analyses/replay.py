"""Recomputes each kept step's loss and gradient from logits, with no help from the trainer."""

import math
from typing import Any

import torch

from ..encoding import IGNORED
from ..observers.history import Snapshot
from ..tensors import Values, is_sharded, norm, ratio, squared, whole
from .replayer import OBJECTIVES, Clipping, Replayer, count_targets, cross_entropy_sum

_WORST = 5
# A tensor is measured against at least this share of an average tensor's gradient; below it is noise.
_SMALLEST_SHARE = 0.1


def _reset_reduction(model: Any) -> None:
    """FSDP2 reduces the replay's gradients too. Its settings must be torch's, not the trainer's."""
    for module in model.modules():
        if hasattr(type(module), "set_requires_gradient_sync"):
            module.set_requires_gradient_sync(True)
        if hasattr(type(module), "set_gradient_divide_factor"):
            module.set_gradient_divide_factor(None)


def _summed_over_ranks(replayer: Replayer, parameters: Values, scale: float) -> Values:
    reference: Values = {}
    for name, parameter in parameters.items():
        gradient = torch.zeros(parameter.shape) if parameter.grad is None else whole(parameter.grad).float()
        reference[name] = gradient * (replayer.job.world_size if is_sharded(parameter) else 1) / scale
    if replicated := [name for name, parameter in parameters.items() if not is_sharded(parameter)]:
        total = sum(replayer.peers.gather(torch.cat([reference[name].reshape(-1) for name in replicated])))
        pieces = torch.split(total, [reference[name].numel() for name in replicated])
        reference |= {name: p.view_as(reference[name]) for name, p in zip(replicated, pieces, strict=True)}
    return reference


def _reference(replayer: Replayer, snapshot: Snapshot, weights: list[float]) -> tuple[Values, list[float]]:
    parameters = {name: entry.parameter for name, entry in replayer.adapter.items() if not entry.external}
    for name, parameter in parameters.items():
        parameter.grad = None
        if replayer.adapter[name].optimized:
            parameter.requires_grad_(True)
    sums = []
    for batch, weight in zip(snapshot.batches, weights, strict=True):
        logits, targets = replayer.logits(batch), batch.targets
        sums.append(cross_entropy_sum(logits, targets))
        flat = logits.float().flatten(0, 1), targets.to(logits.device).flatten()
        loss = torch.nn.functional.cross_entropy(*flat, ignore_index=IGNORED, reduction="sum")
        # Trainers scale by the number of ranks too; doing the same rounds 16-bit gradients as they do.
        # Reentrant checkpointing refuses torch.autograd.grad, so the gradients are left on the parameters.
        (loss * (weight * snapshot.scale * replayer.job.world_size)).backward()
    return _summed_over_ranks(replayer, parameters, snapshot.scale * replayer.job.world_size), sums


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
    values, observed = snapshot.load()
    replayer.parameters.set_values(values)
    weights = replayer.weights(snapshot.batches)
    reference, sums = _reference(replayer, snapshot, weights[replayer.job.objective])
    external = (g for name, g in observed.items() if name not in reference and replayer.owns(name))
    outside = math.sqrt(replayer.peers.total(norm(external) ** 2))
    seen = norm(gradient for name, gradient in observed.items() if name in reference)
    size = norm(reference.values())
    clipping = _clipping(snapshot.facts, size, outside, seen)
    replayer.clippings[snapshot.facts["number"]], factor = clipping, clipping.inside
    gaps = {
        name: squared(observed.get(name, torch.zeros(())).float() - factor * expected)
        for name, expected in reference.items()
    }
    floor = _SMALLEST_SHARE * size / math.sqrt(max(len(reference), 1))
    errors = {n: ratio(math.sqrt(gap), factor * max(norm([reference[n]]), floor)) for n, gap in gaps.items()}
    return {
        "step": snapshot.facts["number"],
        "losses": {
            objective: replayer.peers.total(sum(w * s for w, s in zip(weights[objective], sums, strict=True)))
            for objective in OBJECTIVES
        },
        "tokens": int(replayer.peers.total(sum(map(count_targets, snapshot.batches)))),
        "grad_error": ratio(math.sqrt(sum(gaps.values())), factor * size),
        "grad_norm": clipping.norm,
        "worst": [
            {"name": name, "error": errors[name]}
            for name in sorted(errors, key=lambda n: -errors[n])[:_WORST]
        ],
    }


def replay_steps(replayer: Replayer) -> list[dict[str, Any]]:
    replayer.set_mode(training=True)
    _reset_reduction(replayer.parameters.model)
    with torch.enable_grad():
        return [_replay(replayer, snapshot) for snapshot in replayer.snapshots if snapshot.batches]
