"""Analyses that read the final weights and run no forward pass."""

import math
import pickle
from collections import defaultdict
from pathlib import Path

from .. import wire
from ..recorder import joined
from ..stash import Stash
from ..subject.names import layer_of
from ..tensors import digest, norm, ratio
from .registry import analysis
from .replayer import Replayer

_MOST_LAYERS = 256


@analysis("base")
def compare_base(replayer: Replayer) -> wire.Base:
    training = replayer.training
    subject = replayer.subject
    facts = training.base.facts(subject, training.compute_dtype, replayer.initial)
    facts.incomparable = sum(
        name in subject.inactive or subject.holds_codes(tensor) or tensor.element_size() == 1
        for name, tensor in subject.base.items()
        if not tensor.is_meta
    )
    if loaded := training.loaded:
        facts.tensors += loaded.tensors
        facts.compared += loaded.compared
        facts.sampled |= loaded.sampled
        facts.unmatched = joined(facts.unmatched, loaded.unmatched)
        facts.different = joined(facts.different, loaded.different)
    return facts


@analysis("sync")
def digest_layers(replayer: Replayer) -> wire.Sync:
    layers: dict[str, list[str]] = defaultdict(list)
    for name in replayer.final:
        if name not in replayer.rank_local:
            layer = layer_of(name)
            layers[layer if layer in layers or len(layers) < _MOST_LAYERS else "others"].append(name)
    digests = {layer: digest(replayer.final[name] for name in names) for layer, names in layers.items()}
    if unsampled := replayer.training.unsampled.digest:
        digests["the unsampled tensors"] = unsampled
    return wire.Sync(layers=digests)


def _keep_for_the_resumed_run(replayer: Replayer, path: Path) -> None:
    """Of LoRA, only the B matrices: they start at zero, so all of their size is what training did."""
    final = replayer.final
    zero = [name for name in final if not replayer.initial[name].any()]
    kept = zero if zero and not replayer.subject.trains_weights else list(final)
    stash = Stash(path, ((name, final[name]) for name in kept))
    path.with_suffix(".index").write_bytes(pickle.dumps(stash))


def _distance_trained(replayer: Replayer, expected: Stash) -> float:
    moves = []
    for name, value in expected.items():
        start = replayer.subject.stored(name)
        if start and start.shape == value.shape:
            moves.append(norm([value.float() - start.load()]))
    return math.hypot(*moves)


@analysis("final_distance")
def distance_from_uninterrupted(replayer: Replayer) -> float:
    """The uninterrupted run leaves its tensors for the resumed one to compare itself with."""
    path = Path(replayer.job.kept) / f"adapter-{replayer.job.rank}"
    if replayer.job.resume_from is None:
        _keep_for_the_resumed_run(replayer, path)
        return 0.0
    expected = pickle.loads(path.with_suffix(".index").read_bytes())
    gap = norm(replayer.final[name].float() - value.float() for name, value in expected.items())
    trained = _distance_trained(replayer, expected) if replayer.subject.trains_weights else 0.0
    return ratio(gap, trained or norm(expected.values()))
