"""Analyses of the logits of a short, fixed input."""

from dataclasses import replace

import torch

from .. import routing
from ..blame import NotUnderstoodError
from ..encoding import IGNORED
from ..reference.kept import AFTER_AN_IMAGE, KeptLogits, at_text, logits_file
from ..subject.batch import Batch
from ..subject.names import name_in_files
from ..subject.roles import has_role
from ..tensors import Tensors, Values, relative_error
from .registry import analysis
from .replayer import Replayer

_LENGTH = 48


def _samples(replayer: Replayer) -> list[Batch]:
    """Returns tokens from training, once unpadded and once padded: attention takes another path for each."""
    like = replayer.first_batch
    length = _LENGTH
    if not replayer.architecture.takes_any_text:
        length = min(length, *replayer.peers.gather(like.ids.shape[1]))
    tokens = replayer.snapshots[0].tokens
    ids = tokens.repeat(-(-2 * length // len(tokens)))[: 2 * length].reshape(2, length)
    mask = torch.ones_like(ids)
    mask[1, -length // 4 :] = 0
    unpadded = replayer.architecture.sample(like, ids[:1].clone(), mask[:1])
    return [unpadded, replayer.architecture.sample(like, ids, mask)]


def _logits(replayer: Replayer, sample: Batch) -> torch.Tensor:
    with torch.no_grad():
        return replayer.run(sample.call, sample).float().cpu()


def _predicting_tokens(replayer: Replayer, batch: Batch) -> torch.Tensor:
    """Returns the tokens from which each position predicts the next: the decoder's, where there is one."""
    if replayer.job.head == "causal":
        return batch.ids
    if batch.decoder_ids is None:
        raise NotUnderstoodError(
            "The model is not given the decoder's tokens as an argument. Waive the check."
        )
    return batch.decoder_ids


def _leak(replayer: Replayer, batch: Batch, changed: torch.Tensor, compared: torch.Tensor) -> float:
    """Returns how far the logits at the `compared` places move when the tokens at the `changed` ones do."""
    ids = _predicting_tokens(replayer, batch)
    is_text = ~replayer.architecture.image_places(batch) if ids is batch.ids else torch.ones_like(ids).bool()
    text = ids[is_text]
    others = torch.where(ids == text.max(), text.min(), text.max()).where(is_text, ids)
    disturbed = replace(batch, call=batch.call.replacing(ids, ids.where(~changed, others)))
    with torch.no_grad():
        with routing.recorded() as choices:
            expected = replayer.logits_at(batch, compared)
        with routing.repeated(choices, routing.close_call(replayer.training.compute_dtype)):
            found = replayer.logits_at(disturbed, compared)
    return relative_error(found, expected)


def _as_trained_without_dropout(replayer: Replayer) -> None:
    replayer.put(replayer.final)
    replayer.set_mode(training=True)
    for module, _ in replayer.training.modes:
        # Later tokens decide how many rows an expert gets, and with that its dropout mask.
        if isinstance(module, torch.nn.Dropout):
            module.training = False


@analysis("causal_error", tokens=True)
def measure_causality(replayer: Replayer) -> float:
    _as_trained_without_dropout(replayer)
    real = replayer.first_batch
    errors = []
    for sample in _samples(replayer) if replayer.architecture.takes_any_text else [real]:
        ids = _predicting_tokens(replayer, sample)
        length = ids.shape[1]
        # An odd cut falls inside any block that a kernel works in.
        for cut in (3, length // 2 + 1):
            later = (torch.arange(length) >= cut).expand_as(ids)
            errors.append(_leak(replayer, sample, later, ~later))
    # In a batch as the trainer made it, with its own mask and positions, the answers change.
    if all(replayer.peers.gather(real.is_labelled and replayer.job.head == "causal")):
        predicting = real.targets != IGNORED
        first = predicting & (predicting.cumsum(dim=1) == 1)
        answers = torch.nn.functional.pad(predicting[:, :-1], (1, 0))
        errors.append(_leak(replayer, real, answers, first))
    return float(torch.tensor(errors).max())


@analysis("crossing", needs=("rows",))
def measure_crossing(replayer: Replayer) -> float | None:
    batches = [batch for snapshot in replayer.snapshots for batch in snapshot.batches]
    batch = next((batch for batch in batches if any(batch.borders)), batches[0])
    if not any(replayer.peers.gather(any(batch.borders))):
        return None
    _as_trained_without_dropout(replayer)
    changed = torch.zeros_like(batch.ids, dtype=torch.bool)
    compared = torch.zeros_like(changed)
    for row, border in enumerate(batch.borders):
        if border:
            end_of_first, start_of_second = border
            changed[row, :end_of_first] = True
            compared[row, start_of_second : start_of_second + _LENGTH] = True
    if not compared.any():
        compared[0, 0] = True  # A rank with no packed rows takes part in the passes all the same.
    return _leak(replayer, batch, changed, compared)


@analysis("randomness", tokens=True)
def measure_randomness(replayer: Replayer) -> float:
    """Returns how far two passes in training mode are apart, as the generator moves on."""
    replayer.put(replayer.final)
    replayer.set_mode(training=True)
    sample = _samples(replayer)[0]
    with routing.recorded() as choices:
        first = _logits(replayer, sample)
    with routing.repeated(choices):
        return relative_error(_logits(replayer, sample), first)


def _initial_head(replayer: Replayer) -> Values:
    """Returns the tensors of a head that is not in the model's files, as they began."""
    subject = replayer.subject
    head = {}
    for name, tensor in subject.tensors.items():
        # The frozen original of a module that is trained as a copy is what the copy began as.
        if has_role(name, "new-head") and not has_role(name, "adapter") and subject.stored(name) is None:
            is_trained = name in replayer.initial
            head[name_in_files(name)] = (
                replayer.initial[name] if is_trained else replayer.layout.whole(tensor)
            )
    return head


@analysis("logits_kept", tokens=True)
def keep_logits(replayer: Replayer) -> bool:
    """Leaves the logits before and after training for the reload launch."""
    subject = replayer.subject
    samples = _samples(replayer)
    images = replayer.architecture.images if replayer.has_images else None
    with_image = images.sample(rows=1) if images else None
    unloadable = {
        name for name, entry in replayer.adapter.items() if entry.external or subject.kernels.adds(name)
    }

    def logits(values: Tensors, of_unloadable: Tensors) -> list[torch.Tensor]:
        replayer.training.unsampled.put(final=values is replayer.final)
        subject.set_values((name, (of_unloadable if name in unloadable else values)[name]) for name in values)
        of_image = [_logits(replayer, with_image)[0, -AFTER_AN_IMAGE:]] if with_image else []
        return [*(_logits(replayer, sample) for sample in samples), *of_image]

    # Training mode is the one that matters, but only without dropout can it be compared.
    replayer.set_mode(training=True)
    once = logits(replayer.final, replayer.final)
    is_repeatable = all(map(torch.equal, once, logits(replayer.final, replayer.final)))
    replayer.set_mode(training=all(replayer.peers.gather(is_repeatable)))
    # The adapter's library cannot load external tensors, so they are left as they began.
    with routing.recorded() as initial_choices:
        initial = logits(replayer.initial, replayer.initial)
    with routing.recorded() as trained_choices:
        trained = logits(replayer.final, replayer.initial)
    autocast = replayer.training.precision.autocast
    positions = initial[0].shape[1]
    is_loadable = subject.trains_weights or subject.adapters.has_config
    kept = KeptLogits(
        samples=[(sample.ids, sample.mask) for sample in samples],
        with_image=with_image.call if with_image else None,
        positions=positions,
        initial=at_text(initial, samples, positions),
        trained=at_text(trained, samples, positions),
        initial_choices=initial_choices,
        trained_choices=trained_choices,
        reference=replayer.architecture.reference(),
        new_head=_initial_head(replayer),
        dtype=subject.weights_dtype if autocast else replayer.training.compute_dtype,
        autocast=autocast,
        folder=str(replayer.training.saved_in),
        own_start=subject.adapters.own_start(),
        trains_weights=subject.trains_weights,
        has_kernels=subject.kernels.present,
        routers=subject.kernels.adapted_routers(subject.modules),
        is_loadable=replayer.job.saves_peft and is_loadable and not unloadable >= set(replayer.adapter),
    )
    if replayer.job.rank == 0:
        torch.save(kept, logits_file(replayer.job.kept))
    return True
