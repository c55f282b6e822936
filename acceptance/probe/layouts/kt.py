"""KTransformers: rank 0 computes the experts in C++, and their gradients outside autograd."""

import os
from typing import Any

import torch

from .. import kt, wire
from ..reference.recording import Adapter, Lora
from ..tensors import plain_name
from ..weight_files import base_name
from . import Layout


def _is_repeatable(model: torch.nn.Module) -> bool:
    """Whether its kernels apply the adapter, and in the same way twice. Their dropout cannot be steered."""
    backends = [layer.wrapper for layer in kt.layers(model) if getattr(layer, "wrapper", None) is not None]
    return bool(backends) and not any(
        getattr(one, "lora_dropout", 0) or "SkipLoRA" in one.method for one in backends
    )


def _bits(layer: torch.nn.Module, args: dict[str, Any]) -> int | None:
    """What it quantises experts to. By the backend that was asked for, since its choice is being tested."""
    settings = args["kt_config"] if isinstance(args.get("kt_config"), dict) else args
    asked = settings.get("kt_backend") or os.environ.get("ACCELERATE_KT_BACKEND")
    backend = str(
        getattr(getattr(layer, "wrapper", None), "method", "") if asked in (None, "auto") else asked
    ).upper()
    # Activations are rounded to 8 bits as well, which costs 8-bit weights about one more.
    return 4 if "AMXINT4" in backend and "KGROUP" not in backend else 7 if "INT8" in backend else None


class Kt(Layout):
    collective = keeps_a_copy = True
    manages, adds = staticmethod(kt.manages), staticmethod(kt.adds)

    @staticmethod
    def holds_for(model: torch.nn.Module) -> bool:
        return bool(kt.layers(model))

    def describe(self, setup: wire.Setup, called: set[int]) -> None:
        # In a compiled model no calls are seen.
        setup.kt_layers = sum(id(layer) in called or not called for layer in kt.layers(self.model))
        setup.kt_variant = kt.cpu_variant()

    def refresh(self) -> None:
        kt.refresh(self.model)

    def outside_keys(self) -> dict[int, str]:
        return kt.fused_keys(self.model)

    def repeats_managed(self) -> bool:
        return _is_repeatable(self.model)

    def map_module(
        self, name: str, module: torch.nn.Module, names: dict[int, str], adapter: Adapter
    ) -> dict[str, str]:
        if not kt.is_layer(module):
            return {}
        experts, args = f"{name}.{getattr(module, '_experts_attr', 'experts')}", self.job.args
        if bits := _bits(module, args):
            adapter.rounded[experts] = bits
        fused = [p for p in getattr(module, "_fused_expert_lora_params", None) or () if id(p) in names]
        for role, a, b in zip(
            ("gate", "up", "down") * _is_repeatable(module), fused[::2], fused[1::2], strict=False
        ):
            # The case's alpha where it has one: KT's own is what is being tested.
            alpha = args.get("lora_alpha") or 2 * a.shape[1] if "lora_rank" in args else module._lora_alpha
            adapter.loras[f"{experts}.*.{role}"] = [Lora(names[id(a)], names[id(b)], alpha / a.shape[1])]
        return {names[id(parameter)]: experts for parameter in fused}

    def routers(self) -> list[str]:
        replaced = (
            layer for layer in kt.layers(self.model) if getattr(layer, "_original_router", None) is not None
        )
        proxies = {id(getattr(layer, layer._router_attr)) for layer in replaced}
        modules = self.model.named_modules()
        return [
            base_name(plain_name(name))
            for name, one in modules
            if id(one) in proxies and hasattr(one, "lora_A")
        ]


LAYOUT = Kt
