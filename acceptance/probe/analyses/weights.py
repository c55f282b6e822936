"""Analyses that read the final weights and run no forward pass."""

import pickle
from collections import defaultdict
from pathlib import Path

from .. import wire
from ..observers.base import Start
from ..observers.placement import lora_layers
from ..recorder import joined
from ..stash import Stash
from ..tensors import digest, layer_of, norm, plain_name, ratio
from .registry import analysis
from .replayer import Replayer

_LAYERS = 256


@analysis("base")
def compare_base(replayer: Replayer) -> wire.Base:
    training, parameters = replayer.training, replayer.parameters
    layers = {f"{plain_name(one[0])}.base_layer.weight": one[1:] for one in lora_layers(parameters.model)}
    loftq = getattr(parameters.config, "loftq_config", None) if parameters.start == "loftq" else None

    def start_of(weight: str) -> Start | None:
        layer, adapter = layers.get(weight, (None, ""))
        names = [weight.replace("base_layer.", f"lora_{factor}.{adapter}.") for factor in "AB"]
        if layer is None or not all(name in replayer.initial for name in names):
            return None
        a, b = (replayer.initial[name].float() for name in names)
        if a.dim() != 2 or not b.any():
            return None
        left, right = (a.T, b.T) if getattr(layer, "fan_in_fan_out", False) else (b, a)
        return Start(
            left * layer.scaling[adapter], right, parameters.start, loftq and loftq.get("loftq_bits")
        )

    facts = training.base.facts(training.files, training.compute_dtype, parameters.trained_base, start_of)
    facts.incomparable = sum(
        name in parameters.idle or not tensor.is_floating_point() or tensor.element_size() == 1
        for name, tensor in parameters.base.items()
        if not tensor.is_meta
    )
    if loaded := training.loaded:
        facts.tensors, facts.compared = facts.tensors + loaded.tensors, facts.compared + loaded.compared
        facts.unmatched, facts.sampled = (
            joined(facts.unmatched, loaded.unmatched),
            facts.sampled or loaded.sampled,
        )
        facts.different = joined(facts.different, loaded.different)
    return facts


@analysis("sync")
def digest_layers(replayer: Replayer) -> wire.Sync:
    layers: dict[str, list[str]] = defaultdict(list)
    for name in replayer.final:
        if name not in replayer.rank_local:
            layer = layer_of(name)
            layers[layer if layer in layers or len(layers) < _LAYERS else "others"].append(name)
    found = {layer: digest(replayer.final[n] for n in names) for layer, names in layers.items()}
    whole = [name for name, one in replayer.parameters.unsampled.items() if not replayer.layout.is_split(one)]
    others = {"the unsampled tensors": digest(replayer.training.unsampled.final[n] for n in whole)}
    return wire.Sync(layers=found | (others if whole else {}))


@analysis("final_distance")
def distance_from_uninterrupted(replayer: Replayer) -> float:
    """The uninterrupted run leaves its B matrices for the resumed one to compare itself with."""
    path, final = Path(replayer.job.kept) / f"adapter-{replayer.job.rank}", replayer.final
    if replayer.job.resume_from is None:
        zero = (
            name for name in final if not (replayer.initial[name].any() or replayer.parameters.trains_weights)
        )
        names = list(zero) or list(final)
        path.with_suffix(".index").write_bytes(pickle.dumps(Stash(path, ((n, final[n]) for n in names))))
        return 0.0
    expected = pickle.loads(path.with_suffix(".index").read_bytes())
    gap = norm(final[name].float() - value.float() for name, value in expected.items())
    if replayer.parameters.trains_weights:  # Against how far training took them.
        starts = ((replayer.training.files.find(n, tuple(one.shape)), one) for n, one in expected.items())
        moved = (one.float() - start.load() for start, one in starts if start and start.shape == one.shape)
        return ratio(gap, norm(moved) or norm(expected.values()))
    return ratio(gap, norm(expected.values()))
