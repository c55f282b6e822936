"""What the probe knows about KTransformers."""

import os
import sys
from typing import Any

from .tensors import plain_name
from .weight_files import base_name

_FUSED = ("gate_lora_a", "gate_lora_b", "up_lora_a", "up_lora_b", "down_lora_a", "down_lora_b")


def is_layer(module: Any) -> bool:
    """An MoE block that KT has taken over. KT has other modules too, such as DeepSeek's router."""
    return any(kind.__module__.startswith("kt_kernel.") for kind in type(module).__mro__) and hasattr(
        module, "layer_idx"
    )


def layers(model: Any) -> list[Any]:
    return [module for module in model.modules() if is_layer(module)]


def adds(name: str) -> bool:
    """KT's "LoRA experts": ordinary modules, but saved under keys of KT's own, which peft does not load."""
    return ".lora_experts." in name


def manages(name: str) -> bool:
    return ".experts." in name and not adds(name)


def fused_keys(model: Any) -> dict[int, str]:
    """For each fused expert tensor, by id: the key that KT's loader looks for."""
    return {
        id(parameter): f"layers.{layer.layer_idx}.experts.{name}"
        for layer in layers(model)
        for parameter, name in zip(
            getattr(layer, "_fused_expert_lora_params", None) or (), _FUSED, strict=False
        )
    }


def cpu_variant() -> str | None:
    variant = getattr(sys.modules.get("kt_kernel"), "__cpu_variant__", None)
    return None if variant is None else str(variant)


def refresh(model: Any) -> None:
    """KT's kernels keep a packed copy of the adapter, and must be told when it changes."""
    if update := getattr(sys.modules.get("kt_kernel.sft"), "update_kt_lora_pointers", None):
        update(model)


def _backends(model: Any) -> list[Any]:
    """Only rank 0 has any."""
    return [backend for layer in layers(model) if (backend := getattr(layer, "wrapper", None)) is not None]


def is_repeatable(model: Any) -> bool:
    """Whether KT's kernels apply the adapter, and in the same way twice. Their dropout cannot be steered."""
    backends = _backends(model)
    return bool(backends) and not any(
        getattr(backend, "lora_dropout", 0) or "SkipLoRA" in backend.method for backend in backends
    )


def rounds_to(layer: Any, args: dict[str, Any]) -> int | None:
    """The bits that KT quantises a layer's experts to, where it does not take them as the files have them.

    By the backend that was asked for, since the one that KT chose is being tested.
    """
    settings = args["kt_config"] if isinstance(args.get("kt_config"), dict) else args
    asked = settings.get("kt_backend") or os.environ.get("ACCELERATE_KT_BACKEND")
    chosen = getattr(getattr(layer, "wrapper", None), "method", "")
    backend = str(chosen if asked in (None, "auto") else asked).upper()
    # Activations are rounded to 8 bits as well, which costs 8-bit weights about one more.
    return 4 if "AMXINT4" in backend and "KGROUP" not in backend else 7 if "INT8" in backend else None


def routers(model: Any) -> list[str]:
    """The routers that KT has turned into linear layers, so that peft would adapt them."""
    proxies = {
        id(getattr(layer, layer._router_attr))
        for layer in layers(model)
        if getattr(layer, "_original_router", None) is not None
    }
    adapted = (
        name for name, module in model.named_modules() if id(module) in proxies and hasattr(module, "lora_A")
    )
    return [base_name(plain_name(name)) for name in adapted]
