"""Analyses that read the final weights and run no forward pass."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import torch

from ..tensors import digest, layer_of, norm, ratio
from .replayer import Replayer

_LAYERS = 256


def compare_base(replayer: Replayer) -> dict[str, Any]:
    training = replayer.training
    return training.base.facts(training.files, training.compute_dtype, replayer.parameters.trained_base)


def digest_layers(replayer: Replayer) -> dict[str, Any]:
    layers: dict[str, list[torch.Tensor]] = defaultdict(list)
    for name, value in replayer.final.items():
        if name not in replayer.rank_local:
            layer = layer_of(name)
            layers[layer if layer in layers or len(layers) < _LAYERS else "others"].append(value)
    return {"layers": {layer: digest(values) for layer, values in layers.items()}}


def distance_from_uninterrupted(replayer: Replayer) -> float:
    """The uninterrupted run leaves its B matrices for the resumed one to compare itself with."""
    path = Path(replayer.job.kept) / f"adapter-{replayer.job.rank}.pt"
    if replayer.job.resume_from is None:
        torch.save(
            {name: v for name, v in replayer.final.items() if not replayer.initial[name].any()}
            or replayer.final,
            path,
        )
        return 0.0
    expected = torch.load(path, weights_only=True)
    gap = norm(replayer.final[name].float() - value.float() for name, value in expected.items())
    return ratio(gap, norm(expected.values()))
