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


_DPO = with_trl("dpo", objective="dpo")
_OF_DPO = ("trl/trainer/dpo_trainer.py", "trl/trainer/utils.py")
_CUSTOM = with_trl("grpo", objective="custom", args={"num_generations": 2, "max_completion_length": 8})
TARGETS = {
    "trl-sft": Target(wheels.TRL, with_trl("completion", supervise="last-answer"), 200),
    "trl-dpo": Target(wheels.TRL, _DPO, 200, _OF_DPO),
    "trl-grpo": Target(wheels.TRL, on_rollouts("grpo"), 250),
    "trl-grpo-custom": Target(wheels.TRL, _CUSTOM, 250, is_control=True),
    "peft": Target(wheels.PEFT, {"lora": {"lora_dropout": 0.1}}, 250),
    "llamafactory": Target(wheels.LLAMAFACTORY, FACTORY, 250),
    "transformers": Target(
        wheels.TRANSFORMERS,
        {},
        250,
        ("transformers/trainer*.py", "transformers/optimization.py", "transformers/loss"),
    ),
}
