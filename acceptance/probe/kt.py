"""Where KTransformers keeps things."""

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch.nn import Module

_FUSED = ("gate_lora_a", "gate_lora_b", "up_lora_a", "up_lora_b", "down_lora_a", "down_lora_b")


def is_layer(module: "Module") -> bool:
    """An MoE block that KT has taken over. KT has other modules too, such as DeepSeek's router."""
    return any(kind.__module__.startswith("kt_kernel.") for kind in type(module).__mro__) and hasattr(
        module, "layer_idx"
    )


def layers(model: "Module") -> list["Module"]:
    return [module for module in model.modules() if is_layer(module)]


def adds(name: str) -> bool:
    """KT's "LoRA experts": ordinary modules, but saved under keys of KT's own, which peft does not load."""
    return ".lora_experts." in name


def manages(name: str) -> bool:
    return ".experts." in name and not adds(name)


def fused_keys(model: "Module") -> dict[int, str]:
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


def refresh(model: "Module") -> None:
    """KT's kernels keep a packed copy of the adapter, and must be told when it changes."""
    if update := getattr(sys.modules.get("kt_kernel.sft"), "update_kt_lora_pointers", None):
        update(model)
