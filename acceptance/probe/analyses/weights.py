"""Analyses that read the final weights and run no forward pass."""

import pickle
from collections import defaultdict
from pathlib import Path

from .. import wire
from ..stash import Stash
from ..tensors import digest, layer_of, norm, ratio
from .registry import analysis
from .replayer import Replayer

_LAYERS = 256


@analysis("base")
def compare_base(replayer: Replayer) -> wire.Base:
    training = replayer.training
    return training.base.facts(training.files, training.compute_dtype, replayer.parameters.trained_base)


@analysis("sync")
def digest_layers(replayer: Replayer) -> wire.Sync:
    layers: dict[str, list[str]] = defaultdict(list)
    for name in replayer.final:
        if name not in replayer.rank_local:
            layer = layer_of(name)
            layers[layer if layer in layers or len(layers) < _LAYERS else "others"].append(name)
    return wire.Sync(
        layers={layer: digest(replayer.final[n] for n in names) for layer, names in layers.items()}
    )


@analysis("final_distance")
def distance_from_uninterrupted(replayer: Replayer) -> float:
    """The uninterrupted run leaves its B matrices for the resumed one to compare itself with."""
    path, final = Path(replayer.job.kept) / f"adapter-{replayer.job.rank}", replayer.final
    if replayer.job.resume_from is None:
        names = [name for name in final if not replayer.initial[name].any()] or list(final)
        path.with_suffix(".index").write_bytes(pickle.dumps(Stash(path, ((n, final[n]) for n in names))))
        return 0.0
    expected = pickle.loads(path.with_suffix(".index").read_bytes())
    gap = norm(final[name].float() - value.float() for name, value in expected.items())
    return ratio(gap, norm(expected.values()))
