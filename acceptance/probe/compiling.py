"""Keeps the probe out of torch.compile's graphs, and makes a compiled step one that can be replayed."""

import sys
from typing import Any

from .patching import Imports


def _draw_as_eager_does(config: Any) -> None:
    """Inductor has a generator of its own, whose dropout masks no replay could repeat."""
    config.fallback_random = True


def prepare_compiling(imports: Imports) -> None:
    imports.after("torch._inductor.config", _draw_as_eager_does)


def stop_compiling() -> None:
    """The reference is the eager model: a fault that shows only when compiled must not be in it too."""
    compiler = sys.modules["torch"].compiler
    if "torch._dynamo" in sys.modules and hasattr(compiler, "set_stance"):  # From torch 2.6 on.
        compiler.set_stance("force_eager")
