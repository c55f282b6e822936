"""Healthy runs of GRPO, RLOO, KTO, a case's own loss, and other optimizers than AdamW in fp32."""

import random
from typing import Any

from benchmarks.healthy.stack import Stack, released
from benchmarks.stacks import wheels
from benchmarks.stacks.cases import (
    FACTORY,
    distillation,
    example,
    on_rollouts,
    with_optimizer,
    with_own_policy,
    with_trl,
    zero,
)

STANDARD = {"depth": "standard"}
SHORT = {"max_completion_length": 24}
KTO = with_trl("kto", objective="kto")
LARGE_ENOUGH_FOR_8_BITS = {"lora": {"r": 64, "lora_alpha": 64}}
LETTERS = [{"prompt": f"Write the letter {letter} often.", "letter": letter} for letter in "abcdefghijkl"]

_OF_ANY_POLICY = {
    "beta": [0.0, 0.04, 0.5],
    "temperature": [1.0, 0.7, 1.3],
    "num_iterations": [1, 1, 2],
    "steps_per_generation": [2, 2, 1, 4],
    "num_generations": [2, 4],
    "epsilon": [0.2, 0.05],
    "epsilon_high": [None, 0.1],
    "mask_truncated_completions": [False, False, True],
    "max_completion_length": [64, 96],
    "top_k": [0, 0, 50],
}
_SETTINGS = {
    "grpo": _OF_ANY_POLICY
    | {
        "loss_type": ["grpo", "dapo", "dr_grpo", "bnpo"],
        "scale_rewards": ["group", "batch", "none"],
        "use_bias_correction_kl": [True, False],
        "delta": [None, None, 1.25],
    },
    "rloo": _OF_ANY_POLICY
    | {"normalize_advantages": [False, True], "reward_clip_range": [None, [-1.0, 2.0]]},
    "kto": {
        "beta": [0.1, 0.5],
        "loss_type": ["kto", "kto", "apo_zero_unpaired"],
        "desirable_weight": [1.0, 1.5],
        "undesirable_weight": [1.0, 2.0],
        "per_device_train_batch_size": [2, 3, 4],
        "precompute_ref_log_probs": [False, True],
    },
}
_OF_ANY = {"gradient_checkpointing": [False, True], "bf16": [False, False, False, True]}


def drawn(seed: int) -> dict[str, Any]:
    generator = random.Random(seed)
    objective = ("grpo", "rloo", "grpo", "kto")[seed % 4]
    args = {name: generator.choice(values) for name, values in (_SETTINGS[objective] | _OF_ANY).items()}
    if args.get("mask_truncated_completions"):
        args["top_k"] = 0  # A random model's end token may never be among its likeliest, and all be masked.
    model = generator.choice(["llama", "qwen2", "qwen3", "gpt2", "qwen3-moe", "llama+pad-is-end"])
    own = {"model": f"tiny:{model}", "ranks": generator.choice([1, 1, 2]), "args": args | {"seed": seed}}
    return (KTO if objective == "kto" else on_rollouts(objective)) | own | STANDARD


def _trl(cases: dict[str, dict[str, Any]]) -> Stack:
    return Stack(released(wheels.TRL), wheels.TRAINER_STACK, cases)


def _optim(name: str, **keys: Any) -> dict[str, Any]:
    return {"args": {"optim": name, "weight_decay": 0.1}} | STANDARD | keys


STACKS = {
    "grpo": _trl({"grpo": on_rollouts("grpo"), "grpo-2": on_rollouts("grpo", ranks=2, num_generations=16)}),
    "rloo": _trl({"rloo": on_rollouts("rloo"), "rloo-2": on_rollouts("rloo", ranks=2)}),
    "kto": _trl({"kto": KTO, "kto-2": KTO | {"ranks": 2}}),
    "own-rewards": _trl(
        {
            "columns": on_rollouts("grpo", "asked_letter", "length", reward_weights=[2.0, 0.5], **SHORT)
            | {"data": LETTERS}
            | STANDARD,
            "by-sequence": on_rollouts(
                "grpo", importance_sampling_level="sequence", num_iterations=3, epsilon=0.01, **SHORT
            )
            | STANDARD,
            "no-formula": on_rollouts("grpo", loss_type="cispo", **SHORT)
            | {"model": "tiny:qwen3-moe"}
            | STANDARD,
            "smoke": on_rollouts("grpo", steps_per_generation=4) | {"depth": "smoke"},
        }
    ),
    "factory-kto": Stack(
        released(wheels.LLAMAFACTORY),
        wheels.LLAMAFACTORY_STACK,
        {
            "kto": FACTORY | {"args": {"stage": "kto"}},
            "kto-2": FACTORY
            | {"ranks": 2, "args": {"stage": "kto", "pref_ftx": 0.2, "kto_rejected_weight": 1.5}},
            "muon": FACTORY | STANDARD | {"args": {"use_muon": True}},
        },
    ),
    "swift-grpo": Stack(
        released(wheels.SWIFT), [wheels.TORCH, "msgspec"], {"grpo": example("ms-swift", "grpo")}
    ),
    "own-objectives": Stack(
        released(wheels.PEFT),
        wheels.TRAINER_STACK,
        {
            "grpo": with_own_policy("grpo", args=SHORT, depth="full"),
            "reinforce": with_own_policy("grpo", "reinforce", "population", "shifts", args=SHORT),
            "elsewhere": with_own_policy("rloo", "elsewhere", args=SHORT),
            "distillation-2": distillation(ranks=2, **STANDARD),
        },
    ),
    "optimizers": Stack(
        released(wheels.BITSANDBYTES),
        wheels.TRAINER_STACK,
        {
            "adam-8-bit": _optim("adamw_bnb_8bit", **LARGE_ENOUGH_FOR_8_BITS),
            "paged-8-bit": _optim("paged_adamw_8bit", **LARGE_ENOUGH_FOR_8_BITS),
            "paged": _optim("paged_adamw_32bit"),
            "lion-8-bit": _optim("lion_8bit", **LARGE_ENOUGH_FOR_8_BITS),
        },
    ),
    "more-optimizers": Stack(
        released(wheels.TRANSFORMERS),
        [*wheels.TRAINER_STACK[:1], *wheels.TRAINER_STACK[2:], wheels.LION],
        {
            "sgd": _optim("sgd"),
            "adafactor": _optim("adafactor"),
            "muon": with_optimizer("muon"),
            "lion": with_optimizer("lion"),
            "adamw-bf16": with_optimizer("adamw", "bf16"),
        },
    ),
    "masters": Stack(
        released(wheels.DEEPSPEED),
        [*wheels.TRAINER_STACK, "setuptools"],
        {
            f"zero{stage}": {
                "ranks": 2,
                "args": {"bf16": True, "deepspeed": zero(stage) | {"bf16": {"enabled": True}}},
            }
            | STANDARD
            for stage in (2, 3)
        },
    ),
    **{
        f"sweep-objectives-{start}": _trl({f"seed-{seed}": drawn(seed) for seed in range(start, start + 5)})
        for start in range(0, 20, 5)
    },
}
