"""Analyses of the logits of a short, fixed input."""

from dataclasses import replace
from pathlib import Path

import torch

from .. import routing
from ..encoding import IGNORED
from ..naming import matches
from ..observers.batches import Batch
from ..observers.setup import weights_dtype
from ..tensors import Tensors, Values, relative_error
from .registry import analysis
from .replayer import Replayer

_LENGTH = 48


def _samples(replayer: Replayer) -> list[Values]:
    """Tokens from training, once unpadded and once padded: attention takes another path for each."""
    tokens = replayer.snapshots[0].tokens
    ids = tokens.repeat(-(-2 * _LENGTH // len(tokens)))[: 2 * _LENGTH].reshape(2, _LENGTH)
    mask = torch.ones_like(ids)
    mask[1, -_LENGTH // 4 :] = 0
    return [{"input_ids": ids[:1], "attention_mask": mask[:1]}, {"input_ids": ids, "attention_mask": mask}]


def _logits(replayer: Replayer, sample: Values) -> torch.Tensor:
    with torch.no_grad():
        return replayer.call(**sample).float().cpu()


def _leak(replayer: Replayer, batch: Batch, changed: torch.Tensor, compared: torch.Tensor) -> float:
    """How far the logits at the `compared` places move when the tokens at the `changed` ones do."""
    ids = batch.ids
    other = ids.where(~changed, torch.where(ids == ids.max(), ids.min(), ids.max()))
    inputs = (
        ((other, *batch.args[1:]), batch.kwargs) if batch.args else ((), batch.kwargs | {"input_ids": other})
    )
    with torch.no_grad():
        with routing.recorded() as choices:
            expected = replayer.logits_at(batch, compared)
        with routing.repeated(choices, routing.close_call(replayer.training.compute_dtype)):
            found = replayer.logits_at(replace(batch, args=inputs[0], kwargs=inputs[1]), compared)
    return relative_error(found, expected)


def _as_trained_without_dropout(replayer: Replayer) -> None:
    replayer.put(replayer.final)
    replayer.set_mode(training=True)
    for module, _ in replayer.training.modes:
        # Later tokens decide how many rows an expert gets, and with that its dropout mask.
        module.training = module.training and not isinstance(module, torch.nn.Dropout)


@analysis("causal_error")
def measure_causality(replayer: Replayer) -> float:
    _as_trained_without_dropout(replayer)
    real = replayer.snapshots[0].batches[0]
    errors = []
    for sample in _samples(replayer):
        batch = Batch(sample["input_ids"], None, (), sample, real.random_state)
        # An odd cut falls inside any block that a kernel works in.
        for cut in (3, _LENGTH // 2 + 1):
            later = (torch.arange(_LENGTH) >= cut).expand_as(batch.ids)
            errors.append(_leak(replayer, batch, later, ~later))
    # A batch as the trainer made it, with its own mask and positions: its answers change.
    if all(replayer.peers.gather(real.labels is not None or real.shifted is not None)):
        predicting = real.targets != IGNORED
        first = predicting & (predicting.cumsum(dim=1) == 1)
        answers = torch.nn.functional.pad(predicting[:, :-1], (1, 0))
        errors.append(_leak(replayer, real, answers, first))
    return float(torch.tensor(errors).max())


@analysis("crossing")
def measure_crossing(replayer: Replayer) -> float | None:
    batches = [batch for snapshot in replayer.snapshots for batch in snapshot.batches]
    batch = next((batch for batch in batches if any(batch.borders)), batches[0])
    if not any(replayer.peers.gather(any(batch.borders))):
        return None
    _as_trained_without_dropout(replayer)
    changed, compared = (torch.zeros_like(batch.ids, dtype=torch.bool) for _ in range(2))
    for at, border in enumerate(batch.borders):
        if border:
            changed[at, : border[0]] = compared[at, border[1] : border[1] + _LENGTH] = True
    compared[0, 0] |= not compared.any()  # A rank with no packed rows takes part in the passes all the same.
    return _leak(replayer, batch, changed, compared)


@analysis("randomness")
def measure_randomness(replayer: Replayer) -> float:
    """How far two passes in training mode are apart, as the generator moves on."""
    replayer.put(replayer.final)
    replayer.set_mode(training=True)
    sample = _samples(replayer)[0]
    with routing.recorded() as choices:
        first = _logits(replayer, sample)
    with routing.repeated(choices):
        return relative_error(_logits(replayer, sample), first)


def _own_start(replayer: Replayer) -> str | None:
    parameters = replayer.parameters
    if getattr(parameters.config, "is_prompt_learning", False):
        return "prompt learning"
    return parameters.start if parameters.start in ("false", "loftq") else None


def _initial_score(replayer: Replayer) -> torch.Tensor | None:
    """A classifier's head is not in the model's files."""
    if replayer.classifier is None:
        return None
    trained = (name for name in replayer.initial if matches(name, "score") and name.endswith("weight"))
    name = next(trained, None)
    return replayer.initial[name] if name else replayer.layout.whole(replayer.classifier.score.weight)


@analysis("logits_kept")
def keep_logits(replayer: Replayer) -> bool:
    """Leaves the logits before and after training for the reload launch."""
    samples = _samples(replayer)
    # peft cannot load external tensors, so they are left as they began.
    unloadable = {
        name for name, entry in replayer.adapter.items() if entry.external or replayer.layout.adds(name)
    }

    def logits(values: Tensors, external: Tensors) -> torch.Tensor:
        replayer.training.unsampled.put(final=values is replayer.final)
        replayer.parameters.set_values((n, (external if n in unloadable else values)[n]) for n in values)
        return torch.cat([_logits(replayer, sample)[sample["attention_mask"].bool()] for sample in samples])

    # Training mode is the one that matters, but only without dropout can it be compared.
    replayer.set_mode(training=True)
    repeatable = torch.equal(*(logits(replayer.final, replayer.final) for _ in range(2)))
    replayer.set_mode(training=all(replayer.peers.gather(repeatable)))
    compute, autocast = replayer.training.compute_dtype, replayer.training.batches.autocast
    with routing.recorded() as initial_choices:
        initial = logits(replayer.initial, replayer.initial)
    with routing.recorded() as trained_choices:
        trained = logits(replayer.final, replayer.initial)
    kept = {
        "samples": samples,
        "initial": initial,
        "trained": trained,
        "choices": {"initial": initial_choices, "trained": trained_choices},
        "weights": weights_dtype(replayer.parameters) if autocast else compute,
        "autocast": autocast,
        "folder": str(replayer.training.saved_in),
        "own_start": _own_start(replayer),
        "trains_weights": replayer.parameters.trains_weights,
        "score": _initial_score(replayer),
        "own_reader": replayer.layout.keeps_a_copy,
        "routers": replayer.layout.routers(),
        "adapter": replayer.job.saves_peft
        and (replayer.parameters.trains_weights or replayer.parameters.config is not None)
        and not all(entry.external for entry in replayer.adapter.values()),
    }
    if replayer.job.rank == 0:
        torch.save(kept, Path(replayer.job.kept) / "logits.pt")
    return True
