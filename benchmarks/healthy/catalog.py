"""Healthy runs, at full depth unless they say otherwise."""

import itertools
from typing import Any

from benchmarks.healthy import equivalent, gpu_methods, images, methods, objectives, pretraining, trainers
from benchmarks.healthy.stack import Stack, released
from benchmarks.healthy.sweep import drawn
from benchmarks.stacks import kt, rows, wheels
from benchmarks.stacks.cases import (
    FACTORY,
    FSDP2,
    OFFLOAD,
    QLORA,
    SFT_TRAINER,
    SMOL,
    serving_adapter_of,
    with_trl,
)

_seeds = itertools.count(101)


def case(model: str, ranks: int, keys: dict[str, Any] | None = None, **args: Any) -> dict[str, Any]:
    name = model if "/" in model else f"tiny:{model}"
    return {**(keys or {}), "model": name, "ranks": ranks, "args": {"seed": next(_seeds), **args}}


CLIPPED = {"max_grad_norm": 0.5}
RECOMPUTED = {"gradient_checkpointing": True}
OPT_INS = {"holdout": True, "overfit": True}
TIMED = {"depth": "standard", "perf": {"lengths": [100, 512]}}
SMOKE = {"depth": "smoke"}
CUTS = {"offers": [*FSDP2["offers"], "length"]}
SINCE_OTHER_START = {
    "baseline": {"releases": "peft==0.21.0"},
    "changed": {
        "since": "peft==0.21.0",
        "reason": "Fused experts now get their adapters first, so one seed gives other A matrices",
    },
}

STACKS = {
    "smol": Stack(
        released(wheels.PEFT),
        wheels.TRAINER_STACK,
        {
            "smol-fp32": case(SMOL, 1, {"holdout": True}, **CLIPPED),
        },
    ),
    "one-rank": Stack(
        released(wheels.PEFT),
        wheels.TRAINER_STACK,
        {
            "moe-bf16": case("qwen3-moe", 1, bf16=True, **CLIPPED),
            "gpt2-bf16": case("gpt2", 1, OPT_INS, bf16=True),
            "llama-dropout": case("llama", 1, {"lora": {"lora_dropout": 0.1}}, **RECOMPUTED),
            "qwen2-dora": case("qwen2", 1, {"lora": {"use_dora": True, "r": 4}}, learning_rate=1e-4),
            "qwen3-fp16": case("qwen3", 1, fp16=True, warmup_steps=2, **CLIPPED),
            "llama-unmasked": case("llama", 1, {"data": "builtin:unmasked"}, gradient_accumulation_steps=3),
            "llama-accelerate": case(
                "llama", 1, {"accelerate": {}}, bf16=True, per_device_train_batch_size=3
            ),
            "moe-fp16": case("qwen3-moe", 1, fp16=True),
        },
    ),
    "offload": Stack(
        wheels.offload_trainer,
        wheels.TRAINER_STACK,
        {
            "offload": case("llama", 2, OFFLOAD, max_grad_norm=0.1),
            "offload-clipped": case(
                "qwen3", 2, OFFLOAD | {"script": [*OFFLOAD["script"], "--clip-fused"]}, max_grad_norm=0.1
            ),
        },
    ),
    "llamafactory": Stack(
        released(wheels.LLAMAFACTORY),
        wheels.LLAMAFACTORY_STACK,
        {
            "factory-qwen3": case("qwen3", 2, FACTORY | OPT_INS),
            "factory-llama-bf16": case("llama", 2, FACTORY, bf16=True, **CLIPPED),
            "factory-moe": case("qwen3-moe", 1, FACTORY, disable_gradient_checkpointing=True),
            "factory-smol": case(SMOL, 1, FACTORY, template="smollm2"),
        },
    ),
    "ddp": Stack(
        released(wheels.TRANSFORMERS),
        [wheels.TORCH, wheels.ACCELERATE, wheels.PEFT],
        {
            "llama-3": case("llama", 3, **CLIPPED),
            "qwen2-bf16-3": case("qwen2", 3, bf16=True, **RECOMPUTED),
            "moe-2": case("qwen3-moe", 2, **RECOMPUTED),
            "gpt2-fp16-accelerate": case(
                "gpt2", 2, {"accelerate": {"distributed_type": "MULTI_CPU"}}, fp16=True
            ),
        },
    ),
    "fsdp2": Stack(
        released(wheels.PEFT),
        wheels.TRAINER_STACK,
        {
            "fsdp2-llama-3": case("llama", 3, FSDP2 | {"holdout": True}, **CLIPPED),
            "fsdp2-qwen3-bf16": case("qwen3", 2, FSDP2, bf16=True, **RECOMPUTED),
            "fsdp2-qwen2-fp16": case("qwen2", 2, FSDP2, fp16=True, **CLIPPED),
            "fsdp2-gpt2": case("gpt2", 2, FSDP2 | {"overfit": True}),
            "fsdp2-moe": case("qwen3-moe", 2, FSDP2),
        },
    ),
    "trl": Stack(
        released(wheels.TRL),
        wheels.TRAINER_STACK,
        {
            "trl-qwen3": case("qwen3", 2, SFT_TRAINER),
            "trl-llama-bf16": case("llama", 1, SFT_TRAINER, bf16=True, **CLIPPED),
        },
    ),
    "transformers-4": Stack(
        released("transformers==4.57.6"),
        [wheels.TORCH, wheels.ACCELERATE, "peft==0.17.1"],
        {"moe-unfused": case("qwen3-moe", 1, gradient_accumulation_steps=1)},
    ),
    "saved-head": Stack(
        released(wheels.ACCELERATE),
        wheels.TRAINER_STACK,
        {
            "llama-saved-head": case(
                "llama", 1, {"lora": {"modules_to_save": ["lm_head"], "use_rslora": True}}
            ),
        },
    ),
    "llamafactory-variants": Stack(
        released(wheels.LLAMAFACTORY),
        wheels.LLAMAFACTORY_STACK,
        {
            "factory-gpt2-packed": case("gpt2", 1, FACTORY, packing=True, cutoff_len=192),
            "factory-qwen2-fp16": case("qwen2", 1, FACTORY, fp16=True),
        },
    ),
    "budgets": Stack(
        released(wheels.PEFT),
        [*wheels.TRAINER_STACK, wheels.TRL],
        {
            "sweep": case("llama", 2, TIMED | {"baseline": True, "budgets": {"min-tokens-per-second": 50}}),
            "sweep-moe-bf16": case("qwen3-moe", 1, TIMED | SINCE_OTHER_START, bf16=True),
            "sweep-trl": case("qwen3", 1, SFT_TRAINER | TIMED | CUTS),
            "sweep-fsdp2": case("gpt2", 2, FSDP2 | TIMED | CUTS),
        },
    ),
    "serving": Stack(
        released(wheels.LLAMAFACTORY),
        wheels.LLAMAFACTORY_STACK,
        {
            "factory-sweep": case("qwen3", 2, FACTORY | TIMED),
            "adapter": case(SMOL, 1, {"depth": "smoke"}, learning_rate=1e-4),
            "chat": serving_adapter_of("adapter"),
        },
    ),
    "noisy": Stack(
        lambda folder: wheels.plant(
            wheels.released(wheels.TRANSFORMERS), {"transformers/trainer.py": wheels.ROUNDING_NOISE}, folder
        ),
        [wheels.TORCH, wheels.ACCELERATE, wheels.PEFT],
        {
            "noisy-dropout-bf16": case("llama", 1, {"lora": {"lora_dropout": 0.05}}, bf16=True),
            "noisy-moe-bf16": case("qwen3-moe", 1, bf16=True),
            "noisy-fp32": case("qwen3", 1),
        },
    ),
    "smoke": Stack(
        released(wheels.PEFT),
        [*wheels.TRAINER_STACK, wheels.BITSANDBYTES],
        {
            "smoke-smol-bf16": case(SMOL, 1, SMOKE, bf16=True),
            "smoke-warm-up": case("llama", 1, SMOKE, warmup_steps=1),
            "smoke-qlora": case("llama", 1, SMOKE | QLORA),
        },
    ),
    "kt": Stack(
        lambda folder: kt.lay_out(folder.parent),
        kt.ENVIRONMENT["requirements"],
        {
            f"kt-{depth}-{ranks}": kt.case(
                {"depth": depth, "ranks": ranks}, **CLIPPED if depth == "standard" else {}
            )
            for depth in ("smoke", "standard", "full")
            for ranks in (1, 2)
        },
        kt.ENVIRONMENT,
    ),
    "kt-quantised": Stack(
        lambda folder: kt.lay_out(folder.parent, ("fp8", "int4")),
        kt.ENVIRONMENT["requirements"],
        {
            "kt-fp8": kt.FP8 | SMOKE | {"ranks": 2},
            "kt-int4": kt.INT4,
            "kt-int4-on-loading": kt.case(SMOKE, {"kt_backend": "AMXINT4", "kt_expert_weight_format": None}),
        },
        kt.ENVIRONMENT,
    ),
}

STANDARD = {"depth": "standard"}
CUSTOM = {"objective": "custom"}
STACKS["rows"] = Stack(
    released(wheels.PEFT),
    wheels.TRAINER_STACK,
    {
        f"rows-{name.lower()}": STANDARD | {"data": getattr(rows, name)}
        for name in ("QUIZ", "LETTERS", "SPECIAL_TEXT", "TOOLS", "TEXT")
    },
)
STACKS["trl-objectives"] = Stack(
    released(wheels.TRL),
    wheels.TRAINER_STACK,
    {
        "kto": with_trl("kto", **CUSTOM),
        "grpo": with_trl(
            "grpo",
            **CUSTOM,
            args={"num_generations": 2, "max_completion_length": 8, "max_steps": 4, "beta": 0.04},
        ),
        "trl-text": with_trl("text", **STANDARD, data=rows.TEXT),
        "trl-router": with_trl(
            "completion",
            **STANDARD,
            model="tiny:qwen3-moe",
            supervise="last-answer",
            args={"router_aux_loss_coef": 0.5},
        ),
    },
)
STACKS["starts"] = Stack(
    released(wheels.PEFT),
    [*wheels.TRAINER_STACK, wheels.BITSANDBYTES, "scipy"],
    {
        "olora": case("gpt2", 1, {"lora": {"init_lora_weights": "olora"}}, learning_rate=1e-4),
        "loftq": case(
            "llama",
            1,
            {"lora": {"init_lora_weights": "loftq", "loftq_config": {"loftq_bits": 4, "loftq_iter": 1}}},
            learning_rate=1e-4,
        ),
    },
)
SWEEP = {
    f"sweep-{kind}-{start}": Stack(released(pin), stack, drawn(kind, range(start, start + 10)))
    for start in (0, 10)
    for kind, pin, stack in (
        ("trainer", wheels.PEFT, wheels.TRAINER_STACK),
        ("llamafactory", wheels.LLAMAFACTORY, wheels.LLAMAFACTORY_STACK),
        ("trl", wheels.TRL, wheels.TRAINER_STACK),
    )
}
STACKS |= SWEEP | methods.STACKS | trainers.STACKS | equivalent.STACKS | objectives.STACKS
STACKS |= images.STACKS | pretraining.STACKS | gpu_methods.STACKS
