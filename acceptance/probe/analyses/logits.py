"""Analyses of the logits of a short, fixed input."""

from pathlib import Path

import torch

from .. import routing
from ..observers.setup import weights_dtype
from ..tensors import Values, relative_error
from .replayer import Replayer

_LENGTH = 48


def _samples(replayer: Replayer) -> list[Values]:
    """Tokens from training, once unpadded and once padded: attention takes another path for each."""
    batches = replayer.snapshots[0].batches
    tokens = torch.cat([b.ids.flatten() if b.mask is None else b.ids[b.mask != 0] for b in batches])
    ids = tokens.repeat(-(-2 * _LENGTH // len(tokens)))[: 2 * _LENGTH].reshape(2, _LENGTH)
    mask = torch.ones_like(ids)
    mask[1, -_LENGTH // 4 :] = 0
    return [{"input_ids": ids[:1], "attention_mask": mask[:1]}, {"input_ids": ids, "attention_mask": mask}]


def _logits(replayer: Replayer, sample: Values) -> torch.Tensor:
    with torch.no_grad():
        return replayer.call(**sample).float().cpu()


def measure_causality(replayer: Replayer) -> float:
    replayer.parameters.set_values(replayer.final)
    replayer.set_mode(training=True)
    errors = []
    for sample in _samples(replayer):
        ids = sample["input_ids"]
        # An odd cut falls inside any block that a kernel works in.
        for cut in (3, _LENGTH // 2 + 1):
            later = torch.where(ids[:, cut:] == ids.max(), ids.min(), ids.max())
            changed = sample | {"input_ids": torch.cat([ids[:, :cut], later], dim=1)}
            replayer.restore_randomness(replayer.snapshots[0].batches[0])
            with routing.recorded() as choices:
                expected = _logits(replayer, sample)
            replayer.restore_randomness(replayer.snapshots[0].batches[0])
            with routing.repeated(choices, routing.close_call(replayer.training.compute_dtype)):
                errors.append(relative_error(_logits(replayer, changed)[:, :cut], expected[:, :cut]))
    return float(torch.tensor(errors).max())


def keep_logits(replayer: Replayer) -> bool:
    """Leaves the logits before and after training for the reload launch."""
    samples = _samples(replayer)

    def logits(values: Values) -> torch.Tensor:
        replayer.parameters.set_values(values)
        return torch.cat([_logits(replayer, sample)[sample["attention_mask"].bool()] for sample in samples])

    # Training mode is the one that matters, but only without dropout can it be compared.
    replayer.set_mode(training=True)
    repeatable = torch.equal(logits(replayer.final), logits(replayer.final))
    replayer.set_mode(training=all(replayer.peers.gather(repeatable)))
    # peft cannot load external tensors, so they are left as they began.
    external = {name: replayer.initial[name] for name, entry in replayer.adapter.items() if entry.external}
    compute, autocast = replayer.training.compute_dtype, replayer.training.batches.autocast
    with routing.recorded() as initial_choices:
        initial = logits(replayer.initial)
    with routing.recorded() as trained_choices:
        trained = logits(replayer.final | external)
    kept = {
        "samples": samples,
        "initial": initial,
        "trained": trained,
        "choices": {"initial": initial_choices, "trained": trained_choices},
        "weights": weights_dtype(replayer.parameters) if autocast else compute,
        "autocast": autocast,
        "adapter": any(entry.key and not entry.external for entry in replayer.adapter.values()),
    }
    if replayer.job.rank == 0:
        torch.save(kept, Path(replayer.job.kept) / "logits.pt")
    return True
