"""transformers' Trainer, with peft."""

from dataclasses import replace

from acceptance.contracts.config import Training
from acceptance.contracts.expected import Expected, unless
from acceptance.recipes._hugging_face import OnTrainer
from acceptance.recipes._peft import REWRITES, STARTED, adapter_of
from acceptance.recipes._recipe import Arguments, Stated


class Trainer(OnTrainer):
    entry_modules = ("transformers.trainer", "peft")
    keys = ("lora",)

    def lora(self, case: Training) -> Arguments:
        return {"r": 8, "lora_alpha": 24, "lora_dropout": 0.0, "target_modules": "all-linear"} | case.lora

    def expect(self, stated: Stated) -> Expected:
        known, start = super().expect(stated), stated.lora.get("init_lora_weights", True)
        return replace(
            known,
            dtypes=known.dtypes or ("fp32",),
            adapter=adapter_of(stated.lora),
            supervision=known.supervision and replace(known.supervision, template="plain"),
            base_as_stored=unless(start not in (True, False, "gaussian"), REWRITES),
            starts_plain=unless(start is False, STARTED),
        )


RECIPE = Trainer()
