"""transformers' Trainer, with peft."""

from dataclasses import replace

from acceptance.contracts.config import Case, Training
from acceptance.contracts.expected import UNSTATED, Expected, unless
from acceptance.errors import UsageError
from acceptance.recipes._hugging_face import OnTrainer
from acceptance.recipes._methods import weights_of
from acceptance.recipes._peft import REWRITES, STARTED, adapter_of, kind_of, with_defaults
from acceptance.recipes._recipe import Arguments, Stated, Vocabulary


class Trainer(OnTrainer):
    entry_modules = ("transformers.trainer", "peft")
    keys = ("lora",)

    def validate(self, name: str, case: Case) -> None:
        if self.takes_pairs(case):
            problem = f"cases.{name}.objective: a plain Trainer has no {case.objective} loss."
            raise UsageError(problem, "Use 'recipe: llamafactory', or a script.")
        if (task := case.lora.get("task_type", "CAUSAL_LM")) not in ("CAUSAL_LM", None):
            problem = (
                f"cases.{name}.lora.task_type: the trainer recipe trains causal language models, not {task}."
            )
            raise UsageError(problem, "Remove the key, and name a causal model.")
        super().validate(name, case)

    def lora(self, case: Training) -> Arguments:
        return {} if weights_of(case.trains, case.args) else with_defaults(case.lora)

    def vocabularies(self, case: Training) -> list[Vocabulary]:
        handed = tuple(name for name in case.args if name not in ("trust_remote_code", "quantization_bit"))
        of_lora = tuple(case.lora) if kind_of(case.lora) == "LORA" else ()
        return [
            Vocabulary(
                "args", handed, ("transformers:TrainingArguments",), ("transformers/training_args.py",)
            ),
            Vocabulary(
                "lora", of_lora, ("peft:LoraConfig",), ("peft/config.py", "peft/tuners/lora/config.py")
            ),
        ]

    def expect(self, stated: Stated) -> Expected:
        known, start = super().expect(stated), stated.lora.get("init_lora_weights", True)
        kind = UNSTATED if known.weights else kind_of(stated.lora)
        return replace(
            known,
            dtypes=known.dtypes or ("fp32",),
            adapter_kind=kind,
            adapter=adapter_of(stated.lora) if kind == "LORA" else UNSTATED,
            supervision=known.supervision and replace(known.supervision, template="plain"),
            base_as_stored=unless(start not in (True, False, "gaussian"), REWRITES),
            starts_plain=unless(start is False, STARTED),
        )


RECIPE = Trainer()
