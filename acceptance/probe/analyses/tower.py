"""Records two images' way through the tower and the projector, and back, for the layers launch to compare."""

import math
from contextlib import ExitStack
from functools import partial

import torch

from ..reference.recording import CannotRebuildError, Point, Tap, TowerPass, Trace, tap_features, tap_layer
from ..subject.images import Images
from ..tensors import whole
from .replayer import Replayer

_LAST_PLACES = 4


def _observe(trace: Trace, point: Point, tensor: torch.Tensor) -> torch.Tensor:
    def on_value(value: torch.Tensor) -> torch.Tensor:
        trace.values.setdefault(point, whole(value))  # Checkpointing comes by again.
        return value

    def on_gradient(gradient: torch.Tensor) -> torch.Tensor:
        trace.gradients[point] = whole(gradient)
        return gradient

    return Tap.apply(tensor, on_value, on_gradient)


def record_tower(replayer: Replayer, images: Images, layers: dict[str, torch.nn.Module]) -> TowerPass:
    """`layers` are the sampled ones, by their names. The gradients stay on the trained tensors."""
    sample = images.sample()
    recorded = TowerPass(sample.call, images.places(sample), {name: Trace() for name in layers}, Trace())
    replayer.subject.clear_gradients()
    with ExitStack() as held, torch.enable_grad():
        for name, layer in layers.items():
            for undo in tap_layer(layer, partial(_observe, recorded.layers[name]), first=True):
                held.callback(undo)
        language_model = replayer.architecture.language_model
        held.callback(tap_features(language_model, recorded.places, partial(_observe, recorded.features)))
        logits = replayer.logits_at(sample, sample.last_places(_LAST_PLACES))
        gradient = torch.randn(logits.shape, generator=torch.Generator().manual_seed(replayer.job.rank))
        if logits.requires_grad:
            with replayer.in_pass():
                logits.backward((gradient / math.sqrt(logits.shape[-1])).to(logits.dtype))
    if not recorded.features.values:
        raise CannotRebuildError("the language model is not given the images' features among its inputs")
    return recorded
