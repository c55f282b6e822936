"""Healthy runs of each method, layout and entry point, at full depth, on one rank and on two."""

from typing import Any

from benchmarks.healthy.stack import Stack, released
from benchmarks.stacks import wheels
from benchmarks.stacks.cases import FACTORY, SMOL, example, with_trl, zero

_CLIPPED = {"max_grad_norm": 0.5}
_SIMPO = {"loss_type": "simpo", "cpo_alpha": 0.0, "beta": 2.0}
_BY_ACCELERATE = {"distributed_type": "DEEPSPEED", "deepspeed_config": {"deepspeed_config_file": zero(1)}}


def _factory(model: str = "llama", **args: Any) -> dict[str, Any]:
    return FACTORY | {"model": f"tiny:{model}", "args": args}


_WITH_PEFT = (wheels.PEFT, wheels.TRAINER_STACK)
_WITH_TRL = (wheels.TRL, wheels.TRAINER_STACK)
_WITH_FACTORY = (wheels.LLAMAFACTORY, wheels.LLAMAFACTORY_STACK)
_GROUPS: dict[str, tuple[str, list[str], dict[str, dict[str, Any]]]] = {
    "factory-pairs": (
        *_WITH_FACTORY,
        {
            "dpo": _factory(stage="dpo"),
            "orpo": _factory("qwen3", stage="dpo", pref_loss="orpo"),
            "simpo": _factory("qwen2", stage="dpo", pref_loss="simpo", pref_beta=2.0),
            "reward": _factory(stage="rm"),
        },
    ),
    "factory-weights": (
        *_WITH_FACTORY,
        {
            "full": _factory("gpt2", finetuning_type="full"),
            "freeze": _factory(finetuning_type="freeze", freeze_trainable_layers=1),
        },
    ),
    "factory-command": (*_WITH_FACTORY, {"cli": example("llamafactory-cli", "cli")}),
    "trl-methods": (
        *_WITH_TRL,
        {
            "dpo": example("trl-dpo", "dpo"),
            "full": with_trl("messages", "all", trains="all", supervise="all"),
            "cli": example("trl-cli", "cli"),
        },
    ),
    "swift": (wheels.SWIFT, [wheels.TORCH], {"cli": example("ms-swift", "cli")}),
    "zero": (
        wheels.ACCELERATE,
        wheels.ZERO_STACK,
        {
            "zero1": {"accelerate": _BY_ACCELERATE},
            "zero2": {"trains": "all", "args": {"deepspeed": zero(2), **_CLIPPED}},
            "zero3": {"args": {"deepspeed": zero(3), **_CLIPPED}},
        },
    ),
    "adapters": (
        wheels.PEFT,
        [*wheels.TRAINER_STACK, wheels.BITSANDBYTES],
        {
            "qlora": {"args": {"quantization_bit": 4}},
            "dora": {"lora": {"use_dora": True}},
            "ia3": {"lora": {"peft_type": "IA3"}},
            "loha": {"lora": {"peft_type": "LOHA"}},
            "prompt": {"lora": {"peft_type": "PROMPT_TUNING"}, "args": {"learning_rate": 1e-2}},
        },
    ),
    "families": (
        *_WITH_PEFT,
        {
            "mamba": {"model": "tiny:mamba"},
            "gemma3": {"model": "tiny:gemma3"},
            "shrunk-full": {"model": f"tiny:{SMOL}", "trains": "all"},
        },
    ),
}
STACKS = {
    f"{name}-{ranks}": Stack(
        released(pin), requirements, {key: case | {"ranks": ranks} for key, case in cases.items()}
    )
    for name, (pin, requirements, cases) in _GROUPS.items()
    for ranks in (1, 2)
}
_STANDARD = {"depth": "standard"}
STACKS["trl-pairs"] = Stack(
    released(wheels.TRL),
    wheels.TRAINER_STACK,
    {
        "reward": with_trl("reward", objective="reward"),
        "orpo": with_trl("orpo", objective="orpo", **_STANDARD),
        "simpo": with_trl("simpo", objective="simpo", args=_SIMPO, **_STANDARD),
        "ipo-full": with_trl(
            "dpo",
            "all",
            objective="dpo",
            trains="all",
            args={"loss_type": "ipo", "eval_strategy": "epoch"},
            **_STANDARD,
        ),
    },
)
