"""transformers' Trainer, with peft."""

from dataclasses import replace

from acceptance.contracts.config import Case, Training
from acceptance.contracts.expected import UNSTATED, Expected, unless
from acceptance.errors import UsageError
from acceptance.recipes._heads import TASK_TYPES, has_classes, head_of, stated_head
from acceptance.recipes._hugging_face import OnTrainer
from acceptance.recipes._images import has_tiny_tower
from acceptance.recipes._methods import weights_of
from acceptance.recipes._peft import REWRITES, STARTED, adapter_of, kind_of, with_defaults
from acceptance.recipes._recipe import Arguments, Stated, Vocabulary


class Trainer(OnTrainer):
    entry_modules = ("transformers.trainer", "peft")
    keys = ("lora",)

    def validate(self, name: str, case: Case) -> None:
        if self.takes_pairs(case) or case.objective == "kto":
            problem = f"cases.{name}.objective: a plain Trainer has no {case.objective} loss."
            raise UsageError(problem, "Use 'recipe: llamafactory', or a script.")
        task = case.lora.get("task_type")
        head = stated_head(case)
        if task is not None and (TASK_TYPES.get(str(task), "other") == "other"):
            known = ", ".join(name for name, its_head in TASK_TYPES.items() if its_head != "other")
            problem = f"cases.{name}.lora.task_type: the trainer recipe does not train for {task}."
            raise UsageError(problem, f"Choose from {known}, or use a script.")
        if head == "other":
            raise UsageError(
                f"cases.{name}.head: the trainer recipe has no loss for 'other'.", "Use a script."
            )
        if task is not None and TASK_TYPES[str(task)] != head:
            raise UsageError(f"cases.{name}: lora.task_type contradicts 'head'.", "Remove one of the two.")
        if head not in (None, "causal") and (case.supervise or case.data == "builtin:unmasked"):
            problem = f"cases.{name}: only a causal model can learn prompts or earlier answers."
            raise UsageError(problem, "Remove 'supervise', and use 'data: builtin' or your own rows.")
        super().validate(name, case)

    def takes_classes(self, case: Training) -> str | None:
        head = stated_head(case)
        return head if has_classes(head) else None

    def takes_images(self, case: Training) -> bool:
        return has_tiny_tower(case.model) and stated_head(case) in (None, "causal")

    def why_untrainable(self, stated: Stated) -> tuple[str, str] | None:
        shape = stated.model.shape if stated.model else None
        head = head_of(stated)
        if shape == "encoder" and not has_classes(stated_head(stated.settings)):
            return "it is an encoder", "Set 'head' to sequence-classification or token-classification."
        if shape == "encoder-decoder" and head == "causal":
            return "it is an encoder-decoder model, and the case plans a causal one", "Set 'head: seq2seq'."
        if shape != "encoder-decoder" and head == "seq2seq":
            return "it has no encoder, and the case plans a seq2seq head", "Name an encoder-decoder model."
        return None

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
            objective="batch-mean"
            if stated.settings.has_images and not stated.settings.objective
            else known.objective,
            dtypes=known.dtypes or ("fp32",),
            adapter_kind=kind,
            adapter=adapter_of(stated.lora) if kind == "LORA" else UNSTATED,
            supervision=known.supervision and replace(known.supervision, template="plain"),
            keeps_the_base=unless(start not in (True, False, "gaussian"), REWRITES),
            starts_as_stored=unless(start is False, STARTED),
        )


RECIPE = Trainer()
