"""Lets ZeRO-3 treat a tiny model's tensors as it treats a large model's."""

from collections.abc import Callable
from typing import Any

from ..patching import wrap


def partition_small_tensors(config: Any) -> None:
    """Called with `deepspeed.runtime.config`. Tensors below the threshold would stay whole on every rank."""

    def construct(original: Callable[..., None], settings: Any, *args: Any, **kwargs: Any) -> None:
        original(settings, *args, **kwargs)
        settings.zero_config.param_persistence_threshold = 0

    wrap(config.DeepSpeedConfig, "__init__", construct)
