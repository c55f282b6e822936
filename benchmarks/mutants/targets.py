"""The released wheels that are edited, each with the case that a maintainer would write for it."""

from dataclasses import dataclass
from typing import Any

from benchmarks.stacks import wheels
from benchmarks.stacks.cases import FACTORY, on_rollouts, with_trl


@dataclass(frozen=True)
class Target:
    pin: str
    case: dict[str, Any]
    edits: int
    only: tuple[str, ...] = ()
    """All of transformers would be mostly the loading of models and tokenizers."""
    is_control: bool = False
    """Whether it is left out of the total."""

    @property
    def requirements(self) -> list[str]:
        return wheels.LLAMAFACTORY_STACK if self.pin == wheels.LLAMAFACTORY else wheels.TRAINER_STACK


_OFF = {"bf16": False}
_SFT = with_trl("completion", supervise="last-answer", args=_OFF | {"packing": False})
_DPO = with_trl("dpo", objective="dpo", args=_OFF)
_SHORT = _OFF | {"max_completion_length": 32}
_OF_DPO = ("trl/trainer/dpo_trainer.py", "trl/trainer/utils.py")
_CUSTOM = with_trl("grpo", objective="custom", args=_SHORT | {"num_generations": 2})
TARGETS = {
    "trl-sft": Target(wheels.TRL, _SFT, 350),
    "trl-dpo": Target(wheels.TRL, _DPO, 300, _OF_DPO),
    "trl-grpo": Target(wheels.TRL, on_rollouts("grpo", **_SHORT), 400),
    "trl-grpo-custom": Target(wheels.TRL, _CUSTOM, 400, is_control=True),
    "peft": Target(wheels.PEFT, {"lora": {"lora_dropout": 0.1}}, 350),
    "llamafactory": Target(wheels.LLAMAFACTORY, FACTORY, 350),
    "transformers": Target(
        wheels.TRANSFORMERS,
        {},
        400,
        ("transformers/trainer*.py", "transformers/optimization.py", "transformers/loss"),
    ),
}
