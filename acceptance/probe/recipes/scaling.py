"""fp16 loss scaling for the built-in recipes."""

from collections.abc import Callable
from typing import Any

import torch

from ..patching import wrap
from .zero import INITIAL_SCALE


def start_fp16_scale_low() -> None:
    """At torch's 65536 a healthy run skips its first steps, and a run of one step would train nothing."""

    def construct(original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        if args[0].is_enabled():
            args[0]._init_scale = min(args[0]._init_scale, INITIAL_SCALE)

    wrap(torch.amp.GradScaler, "__init__", construct)
