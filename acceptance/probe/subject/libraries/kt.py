"""KTransformers: rank 0 computes the experts in C++, and their gradients outside autograd."""

import os
import sys
from typing import Any

import torch

from ... import wire
from ...reference.recording import Lora
from ..adapters import Mapping, NamedModules
from ..kernels import Kernels
from ..names import name_in_files

_FUSED = ("gate_lora_a", "gate_lora_b", "up_lora_a", "up_lora_b", "down_lora_a", "down_lora_b")


def _is_layer(module: torch.nn.Module) -> bool:
    """Tells whether this is an MoE block that KT has taken over, and not one of its other modules."""
    is_kts = any(kind.__module__.startswith("kt_kernel.") for kind in type(module).__mro__)
    return is_kts and hasattr(module, "layer_idx")


def _layers(model: torch.nn.Module) -> list[Any]:
    return [module for module in model.modules() if _is_layer(module)]


def _fused_tensors(layer: torch.nn.Module) -> list[torch.Tensor]:
    return list(getattr(layer, "_fused_expert_lora_params", None) or ())


def _is_repeatable(model: torch.nn.Module) -> bool:
    """Tells whether the kernels apply the adapter, and alike twice. Their dropout cannot be steered."""
    backends = [layer.wrapper for layer in _layers(model) if getattr(layer, "wrapper", None) is not None]
    if not backends:
        return False
    return not any(
        getattr(backend, "lora_dropout", 0) or "SkipLoRA" in backend.method for backend in backends
    )


def _bits(layer: torch.nn.Module, args: dict[str, Any]) -> int | None:
    """Returns what experts are quantised to, by the backend that was asked for: KT's choice is under test."""
    settings = args["kt_config"] if isinstance(args.get("kt_config"), dict) else args
    backend = settings.get("kt_backend") or os.environ.get("ACCELERATE_KT_BACKEND")
    if backend in (None, "auto"):
        backend = getattr(getattr(layer, "wrapper", None), "method", "")
    backend = str(backend).upper()
    if "AMXINT4" in backend and "KGROUP" not in backend:
        return 4
    # Activations are rounded to 8 bits as well, which costs 8-bit weights about one more.
    return 7 if "INT8" in backend else None


class Kt(Kernels):
    present = True

    @staticmethod
    def is_in(model: torch.nn.Module) -> bool:
        return bool(_layers(model))

    def describe(self, setup: wire.Setup, called: set[int]) -> None:
        # In a compiled model no calls are seen.
        setup.kt_layers = sum(id(layer) in called or not called for layer in _layers(self.model))
        variant = getattr(sys.modules.get("kt_kernel"), "__cpu_variant__", None)
        setup.kt_variant = None if variant is None else str(variant)

    def refresh(self) -> None:
        """The kernels keep a packed copy of the adapter."""
        update = getattr(sys.modules.get("kt_kernel.sft"), "update_kt_lora_pointers", None)
        if update:
            update(self.model)

    def adds(self, name: str) -> bool:
        """KT's "LoRA experts" are ordinary modules, but are saved under keys of KT's own."""
        return ".lora_experts." in name

    def manages(self, name: str) -> bool:
        return ".experts." in name and not self.adds(name)

    def outside_keys(self) -> dict[int, str]:
        return {
            id(parameter): f"layers.{layer.layer_idx}.experts.{name}"
            for layer in _layers(self.model)
            for parameter, name in zip(_fused_tensors(layer), _FUSED, strict=False)
        }

    def is_repeatable(self) -> bool:
        return _is_repeatable(self.model)

    def _alpha(self, layer: Any, rank: int) -> float:
        """Returns the case's alpha where it has one, since KT's own is under test."""
        if "lora_rank" in self.job.args:
            return float(self.job.args.get("lora_alpha") or 2 * rank)
        return float(layer._lora_alpha)

    def map_module(self, name: str, module: torch.nn.Module, mapping: Mapping) -> dict[str, str]:
        if not _is_layer(module):
            return {}
        experts = f"{name}.{getattr(module, '_experts_attr', 'experts')}"
        if bits := _bits(module, self.job.args):
            mapping.adapter.rounded[experts] = bits
        fused = [tensor for tensor in _fused_tensors(module) if id(tensor) in mapping.names]
        if _is_repeatable(module):
            for projection, a, b in zip(("gate", "up", "down"), fused[::2], fused[1::2], strict=False):
                rank = a.shape[1]
                lora = Lora(mapping.names[id(a)], mapping.names[id(b)], self._alpha(module, rank) / rank)
                mapping.adapter.loras[f"{experts}.*.{projection}"] = [lora]
        return {mapping.names[id(tensor)]: experts for tensor in fused}

    def adapted_routers(self, modules: NamedModules) -> list[str]:
        replaced = [
            layer for layer in _layers(self.model) if getattr(layer, "_original_router", None) is not None
        ]
        proxies = {id(getattr(layer, layer._router_attr)) for layer in replaced}
        return [
            name_in_files(name)
            for name, module in modules
            if id(module) in proxies and hasattr(module, "lora_A")
        ]


KERNELS = Kt
