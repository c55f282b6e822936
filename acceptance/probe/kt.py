"""What the probe knows about KTransformers."""

import sys
from typing import Any

_FUSED = ("gate_lora_a", "gate_lora_b", "up_lora_a", "up_lora_b", "down_lora_a", "down_lora_b")


def layers(model: Any) -> list[Any]:
    """The MoE layers that KT has taken over."""
    return [module for module in model.modules() if type(module).__module__.startswith("kt_kernel.")]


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
