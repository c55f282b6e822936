"""Image-text models."""

from benchmarks.healthy.stack import Stack, released
from benchmarks.stacks import rows, wheels
from benchmarks.stacks.cases import FACTORY

STANDARD = {"depth": "standard"}
_FAMILIES = ("llava", "qwen3_vl", "gemma3")
_TRAINED = {"freeze_vision_tower": False, "freeze_multi_modal_projector": False}


def _case(family, **keys):
    return {"model": f"tiny:{family}"} | keys


STACKS = {
    "images-trainer": Stack(
        released(wheels.PEFT),
        wheels.TRAINER_STACK,
        {f"{family}-{ranks}": _case(family, ranks=ranks) for family in _FAMILIES for ranks in (1, 2)},
    ),
    "images-settings": Stack(
        released(wheels.PEFT),
        wheels.TRAINER_STACK,
        {
            "bf16": _case("qwen3_vl", args={"bf16": True, "gradient_checkpointing": True}, **STANDARD),
            "all-weights": _case("llava", trains="all", args={"learning_rate": 1e-4}, **STANDARD),
            "own-rows": _case("gemma3", data=rows.with_images(), **STANDARD),
            "one-step": _case("llava_next", depth="smoke", args={"per_device_train_batch_size": 1}),
            "windows": _case("qwen2_5_vl", supervise="all", **STANDARD),
            "experts": _case("qwen3_vl_moe", **STANDARD),
        },
    ),
    "images-factory": Stack(
        released(wheels.LLAMAFACTORY),
        wheels.LLAMAFACTORY_STACK,
        {
            "llava": _case("llava", ranks=2, **FACTORY),
            "gemma3-tower": _case("gemma3", args=_TRAINED, **FACTORY),
            "pairs": _case("llava", objective="dpo", **FACTORY, **STANDARD),
            "own-rows": _case("llava", data=rows.with_images(), **FACTORY, **STANDARD),
        },
    ),
}
