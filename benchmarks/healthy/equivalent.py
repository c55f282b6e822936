"""Cases that must train alike, on healthy wheels."""

from typing import Any

from benchmarks.healthy.stack import Stack, released
from benchmarks.stacks import wheels
from benchmarks.stacks.cases import FSDP2, split, with_trl, zero

_BESIDE_TRANSFORMERS = [wheels.TORCH, wheels.ACCELERATE, wheels.PEFT]
_STANDARD = {"depth": "standard"}
_MOE = {"model": "tiny:qwen3-moe"}
_TRL = with_trl("completion", supervise="last-answer")


def _alike(name: str, shared: dict[str, Any], **ways: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Each way is the same as one that takes four rows at once, on one rank."""
    cases = {name: split(4, 1)} | {f"{name}-{way}": keys | {"same-as": name} for way, keys in ways.items()}
    return {
        key: _STANDARD | shared | case | {"args": shared.get("args", {}) | case["args"]}
        for key, case in cases.items()
    }


def _noisy(folder):
    edits = {"transformers/trainer.py": wheels.ROUNDING_NOISE}
    return wheels.plant(wheels.released(wheels.TRANSFORMERS), edits, folder)


_BF16 = {"args": {"bf16": True}}
STACKS = {
    "equivalent": Stack(
        released(wheels.TRANSFORMERS),
        _BESIDE_TRANSFORMERS,
        _alike(
            "whole",
            {},
            accumulated=split(1, 4),
            ranks=split(1, 2, 2),
            checkpointed=split(4, 1, gradient_checkpointing=True),
            unfused=split(2, 2, optim="adamw_torch"),
            mixed=split(2, 2, bf16=True),
        )
        | _alike("bf16", _BF16, accumulated=split(1, 4), ranks=split(2, 1, 2))
        | _alike("moe", _MOE, accumulated=split(1, 4))
        | _alike("moe-bf16", _MOE | _BF16, accumulated=split(1, 4))
        | _alike("weights", {"trains": "all", "model": "tiny:qwen2"}, accumulated=split(2, 2))
        | _alike("fsdp2", FSDP2, ranks=split(1, 2, 2)),
    ),
    "equivalent-in-trl": Stack(
        released(wheels.TRANSFORMERS),
        [*_BESIDE_TRANSFORMERS, wheels.TRL],
        _alike(
            "sft", _TRL, packed=split(4, 1, packing=True, max_length=256), plain=split(2, 2, loss_type="nll")
        )
        | _alike("dpo", with_trl("dpo", objective="dpo"), accumulated=split(1, 2, 2)),
    ),
    "equivalent-under-zero": Stack(
        released(wheels.TRANSFORMERS),
        [pin for pin in wheels.ZERO_STACK if pin != wheels.TRANSFORMERS],
        _alike("ddp", {}, zero2=split(1, 2, 2, deepspeed=zero(2)), zero3=split(2, 1, 2, deepspeed=zero(3))),
    ),
    "noisier-than-its-release": Stack(
        _noisy,
        _BESIDE_TRANSFORMERS,
        {
            f"{model}-{dtype}": _STANDARD
            | {"model": f"tiny:{model}", "same-as": "last-release"}
            | {"args": {"bf16": dtype == "bf16", "num_train_epochs": 4}}
            for model in ("gpt2", "qwen3-moe")
            for dtype in ("fp32", "bf16")
        },
    ),
}
