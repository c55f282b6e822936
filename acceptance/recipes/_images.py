"""Which cases train on images, and which parts of the model they train."""

from acceptance.contracts.config import Training
from acceptance.recipes._recipe import Arguments

FACTORY_TEMPLATES = {
    "llava": ("llava",),
    "llava_next": ("llava_next",),
    "gemma3": ("gemma3",),
    "qwen2_vl": ("qwen2_vl",),
    "qwen2_5_vl": ("qwen2_vl",),
    "qwen3_vl": ("qwen3_vl_nothink", "qwen3_vl"),
    "qwen3_vl_moe": ("qwen3_vl_nothink", "qwen3_vl"),
}
"""The families whose tiny model gets images unasked, each with LLaMA-Factory's templates for it."""
_FREEZING = {
    "image-tower": ("freeze_vision_tower", "freeze_vit"),
    "projector": ("freeze_multi_modal_projector", "freeze_aligner"),
}


def tiny_family(model: str) -> str | None:
    return (
        model.removeprefix("tiny:").partition("+")[0].replace("-", "_") if model.startswith("tiny:") else None
    )


def has_tiny_tower(model: str) -> bool:
    return tiny_family(model) in FACTORY_TEMPLATES


def factory_templates(case: Training) -> tuple[str, ...]:
    return FACTORY_TEMPLATES.get(tiny_family(case.model) or "", ())


def trained_parts(args: Arguments, *, by_default: bool) -> dict[str, bool]:
    """By LLaMA-Factory's and ms-swift's names, which can mean nothing else."""
    return {
        part: next((not args[name] for name in names if name in args), by_default)
        for part, names in _FREEZING.items()
    }
