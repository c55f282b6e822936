"""At each optimizer step, records the window of micro-batches that led up to it."""

import math
from dataclasses import replace

import torch

from .. import wire
from ..naming import matches
from ..tensors import Pairs, can_move, digest, norm, ratio
from ..trainers import ShardedOptimizer
from .batches import Window
from .history import Snapshot
from .optimizers import Clip
from .record import Record


def describe_window(number: int, window: Window) -> wire.Step:
    content = [
        tensor
        for batch in window.batches
        for tensor in (batch.ids, batch.labels, batch.aligned)
        if tensor is not None
    ]
    return wire.Step(
        number=number,
        batch_sizes=[len(batch.ids) for batch in window.batches],
        model_losses=[batch.loss for batch in window.batches if batch.loss is not None],
        backward_losses=window.backward_losses,
        batches_digest=digest(content),
    )


def describe_skipped(number: int, window: Window, scale: float) -> wire.Step:
    return replace(describe_window(number, window), skipped_at_scale=scale)


def _freeze(record: Record) -> None:
    """This is the one place where the probe steers training: in loss.overfit's own launch, when it asks."""
    for pattern in record.subject.job.freeze:
        chosen = [entry for name, entry in record.subject.adapter.items() if matches(name, pattern)]
        record.frozen[pattern] = len(chosen)
        for entry in chosen:
            entry.drop_gradient()


def _unseen_clip_limit(record: Record, step: wire.Step) -> float | None:
    """Returns the limit that the case states, or the recipe's default if the gradient's norm is just that."""
    job = record.subject.job
    if job.stated_clip is not None:
        return job.stated_clip
    default = job.args.get("max_grad_norm")
    # An unclipped norm may be just above it by chance, and clipping that would look like a wrong gradient.
    rounding = 1e-4 if record.compute_dtype == torch.float32 else 1e-2
    return default if default and 0.99 * default <= step.grad_norm <= (1 + rounding) * default else None


def _note_clipping(record: Record, step: wire.Step, optimizer: torch.optim.Optimizer, seen: Clip) -> None:
    statement = record.statement
    step.norm_before_clipping = seen.norm
    if isinstance(optimizer, ShardedOptimizer):
        limit: float | None = optimizer.clip
    elif statement.clip is not None:
        limit = statement.clip
    elif seen.limit is not None:
        limit = seen.limit
    else:
        limit = _unseen_clip_limit(record, step)
    if not (statement.logs_the_norm or isinstance(optimizer, ShardedOptimizer)):
        step.reported_norm = seen.norm
    step.clip = limit if limit and math.isfinite(limit) else None


def _note_learning_rates(record: Record, step: wire.Step, optimizer: torch.optim.Optimizer) -> None:
    step.learning_rate = max(float(group.get("lr") or 0) for group in optimizer.param_groups)
    step.initial_rate = max(float(group.get("initial_lr") or 0) for group in optimizer.param_groups)
    step.rates = [float(group.settings.get("lr") or 0) for group in record.groups]


def _count_nonzero_gradients(record: Record, snapshot: Snapshot) -> int:
    """In 16 bits, only where an update would not be lost to rounding."""
    count = 0
    for name, gradient in snapshot.gradients.items():
        if record.subject.adapter[name].parameter.element_size() < 4:
            gradient = gradient * can_move(snapshot.values[name], min(snapshot.facts.rates or [0]))
        count += int(gradient.count_nonzero())
    return count


def take_snapshot(
    record: Record,
    step: wire.Step,
    window: Window,
    optimizer: torch.optim.Optimizer,
    clip: Clip,
    scale: float,
) -> Snapshot:
    """Copies the adapter and its gradients, and completes the facts of this step and the one before."""
    _freeze(record)
    # A fused optimizer is handed scaled gradients, and the scale.
    divisor = float(getattr(optimizer, "grad_scale", None) or 1)

    def unscaled_gradients() -> Pairs:
        for name, gradient in record.subject.gradients():
            yield name, gradient if divisor == 1 else gradient / divisor

    values = record.history.stash(record.subject.values())
    gradients = record.history.stash(unscaled_gradients())
    record.history.close_step(values)
    unsampled_norm = math.sqrt(record.unsampled.squared_gradient()) / divisor
    snapshot = Snapshot(step, window.batches, scale, values, gradients, unsampled_norm, clip.value)
    if record.history.is_opening:
        snapshot.masters = record.history.stash(record.subject.masters())
        snapshot.settings = [group.settings for group in record.groups]
    step.grad_norm = math.hypot(norm(gradients.values()), unsampled_norm)
    step.grad_digest = digest(gradients.values())
    _note_clipping(record, step, optimizer, clip)
    _note_learning_rates(record, step, optimizer)
    step.nonzero_gradients = _count_nonzero_gradients(record, snapshot)
    return snapshot


def rescale(snapshot: Snapshot, given_norm: float) -> None:
    """For an optimizer that unscales and clips inside its step, so that by how much is known only after."""
    step = snapshot.facts
    factor = ratio(given_norm, step.grad_norm) or 1.0
    step.norm_before_clipping = step.grad_norm / snapshot.scale
    step.grad_norm = given_norm
    step.layer_norms = {layer: size * factor for layer, size in step.layer_norms.items()}
    snapshot.gradients.factor = factor
    snapshot.unsampled_norm *= factor
