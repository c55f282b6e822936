"""The names of transformers' TrainingArguments and peft's LoraConfig, which the training recipes share."""

import math
import re
from dataclasses import replace
from typing import Any

from acceptance.contracts.config import Case, Overfit, Training
from acceptance.contracts.expected import UNSTATED, Adapter, Expected, Supervision, Unknown, unless
from acceptance.errors import UsageError
from acceptance.recipes._recipe import Arguments, Recipe, Stated

CUSTOM = Unknown("The case's objective is custom, so it cannot be recomputed from logits.")
DORA = "DoRA treats its weight norm as a constant, so its gradient is not the slope."
REWRITES = "The adapter's initialisation rewrites the base weights."
STARTED = "The adapter changes the logits before training begins."
_FULL_STATE = "FULL_STATE_DICT"
_OWNED = {
    "output_dir": "The run chooses it; --keep-checkpoints keeps what is written there.",
    "resume_from_checkpoint": "Depth 'full' tests resuming by itself.",
    "model_name_or_path": "Name the model under 'model'.",
}
_NUMBERS = ("learning_rate", "max_grad_norm", "num_train_epochs", "max_steps", "lora_alpha", "lora_dropout")
_OVERFIT_RATE = 5e-3
_RANDOM = re.compile("dropout|noise|jitter")


def with_full_state(place: str, case: Case, given: Any) -> Arguments:
    """An fsdp_config. On a CPU, accelerate stays with DDP whatever is asked, and setup.effective says so."""
    fsdp = {"fsdp_state_dict_type": _FULL_STATE} | (given if isinstance(given, dict) else {})
    keys = {key.removeprefix("fsdp_"): value for key, value in fsdp.items()}
    if case.device == "cuda" and str(keys.get("version")) != "2":
        raise UsageError(
            f"{place}: the probe cannot observe FSDP1.", "Put 'fsdp_version: 2' under fsdp_config."
        )
    if keys["state_dict_type"] != _FULL_STATE:
        problem = f"{place}: with a sharded state dict, Trainer saves no adapter."
        raise UsageError(problem, f"Set fsdp_state_dict_type to {_FULL_STATE}.")
    return fsdp


def asked_dtype(stated: Stated) -> str | None:
    mixed = stated.settings.accelerate_settings.get("mixed_precision")
    return next((name for name in ("bf16", "fp16") if stated.args.get(name) or mixed == name), None)


def adapter_of(config: Stated) -> Adapter | Unknown:
    """Its `args` are those of a LoraConfig."""
    if config.any_of("rank_pattern", "alpha_pattern", "layers_to_transform", "exclude_modules"):
        return Unknown("Layers differ from each other on purpose.")
    rank, targets = max(int(config.number("r")), 1), config.args.get("target_modules")
    scaling = config.number("lora_alpha") / (math.sqrt(rank) if config.any_of("use_rslora") else rank)
    named = targets if isinstance(targets, list) or targets == "all-linear" else None
    return Adapter(rank, scaling, config.number("lora_dropout"), named)


class WithArguments(Recipe):
    """A recipe that is handed such arguments."""

    needs: tuple[str, ...] = ("torch", "transformers", "peft", "accelerate")
    counts: tuple[str, ...] = ("per_device_train_batch_size", "gradient_accumulation_steps", "r")
    flags: tuple[str, ...] = (
        "bf16",
        "fp16",
        "gradient_checkpointing",
        "packing",
        "use_dora",
        "use_rslora",
        "use_kt",
    )

    def validate(self, name: str, case: Case) -> None:
        place = f"cases.{name}.args"
        for key in _OWNED.keys() & case.args.keys():
            raise UsageError(f"{place}: {key!r} cannot be set.", _OWNED[key])
        own = {key: value for key, value in case.args.items() if key != "r"}
        for where, values in ((place, own), (f"cases.{name}.lora", case.lora)):
            for key, value in values.items():
                if key in self.counts and (type(value) is not int or value < 1):
                    raise UsageError(
                        f"{where}.{key}: {value!r} is not a count.", "Write a whole number above 0."
                    )
                if key in self.flags and not isinstance(value, bool):
                    raise UsageError(
                        f"{where}.{key}: {value!r} is not true or false.", "Write it without quotes."
                    )
                if (
                    key in _NUMBERS
                    and type(value) not in (int, float)
                    and (key, value) != ("lora_alpha", None)
                ):
                    raise UsageError(f"{where}.{key}: {value!r} is not a number.", "Write it without quotes.")
        if case.args.get("deepspeed"):
            raise UsageError(f"{place}: the probe cannot observe DeepSpeed.", "Use DDP or FSDP2.")
        if case.args.get("fsdp"):
            with_full_state(place, case, case.args.get("fsdp_config"))

    def defaults(self, case: Training) -> Arguments:
        """No clipping, dropout or warm-up, since each can hide a wrong gradient."""
        args = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_train_epochs": 2}
        smoke = {"gradient_accumulation_steps": 1, "max_steps": 1} if case.depth == "smoke" else {}
        return {**args, "learning_rate": 1e-3, "max_grad_norm": 0.0, "seed": 42, **smoke}

    def arguments(self, case: Training) -> Arguments:
        return self.defaults(case) | case.args

    def batch(self, args: Arguments) -> tuple[int, int]:
        return args["per_device_train_batch_size"], args["gradient_accumulation_steps"]

    def for_timing(self, args: Arguments, steps: int) -> Arguments:
        unpacked = {"packing": False} if args.get("packing") else {}
        return args | {"max_steps": steps, "num_train_epochs": steps} | unpacked

    def for_overfit(self, args: Arguments, overfit: Overfit) -> Arguments:
        steps = {
            "max_steps": overfit.steps,
            "num_train_epochs": overfit.steps,
            "gradient_accumulation_steps": 1,
        }
        args = args | steps | {"learning_rate": overfit.learning_rate or _OVERFIT_RATE}
        args.pop("train_on_prompt", None)
        return args if overfit.clipping else args | {"max_grad_norm": 0.0}

    def expect(self, stated: Stated) -> Expected:
        settings, args = stated.settings, stated.args
        custom = stated.any_of("label_smoothing_factor", "neftune_noise_alpha")
        objective = settings.objective or ("custom" if custom else "token-mean")
        sharded = args.get("fsdp") or settings.accelerate_settings.get("distributed_type") == "FSDP"
        builtin, steps = settings.data.startswith("builtin"), args.get("max_steps")
        ordered = args.get("group_by_length") or args.get("train_sampling_strategy", "random") != "random"
        return Expected(
            objective=CUSTOM if objective == "custom" else objective,
            dtypes=(dtype,) if (dtype := asked_dtype(stated)) else UNSTATED,
            sharding="fsdp2" if sharded else settings.sharding or UNSTATED,
            checkpointing=stated.any_of("gradient_checkpointing"),
            supervision=Supervision(may_cut=not builtin or stated.any_of("max_length", "packing")),
            shuffles=not ordered,
            drops_last=stated.any_of("dataloader_drop_last") or UNSTATED,
            full_windows=builtin and not stated.any_of("packing"),
            steps=steps if isinstance(steps, int) and steps > 0 else UNSTATED,
            epochs=stated.number("num_train_epochs"),
            ends_with_epochs="num_train_epochs" in args and stated.number("max_steps") <= 0,
            accumulation=int(stated.number("gradient_accumulation_steps")) or UNSTATED,
            clip=stated.number("max_grad_norm") if "max_grad_norm" in args else UNSTATED,
            learns=unless(args.get("learning_rate") == 0, "The learning rate is 0."),
            warms_up=any(value and key.startswith("warmup") for key, value in args.items()) or UNSTATED,
            resumes=unless(steps == 1, "The case has one step, so there is nothing to resume.")
            and stated.without("save_only_model", "leaves the optimizer out of checkpoints"),
            resumes_data=stated.without("ignore_data_skip", "asks for the data to start again"),
        )


class OnTrainer(WithArguments):
    """One that hands them to a Trainer, whose ways are known."""

    def defaults(self, case: Training) -> Arguments:
        logging = {
            "logging_steps": 1,
            "logging_nan_inf_filter": False,
            "report_to": "none",
            "disable_tqdm": True,
        }
        own = {"lr_scheduler_type": "linear", "save_strategy": "no", "use_cpu": case.device == "cpu"}
        return super().defaults(case) | logging | own

    def for_timing(self, args: Arguments, steps: int) -> Arguments:
        return super().for_timing(args, steps) | {"save_strategy": "no"}

    def for_overfit(self, args: Arguments, overfit: Overfit) -> Arguments:
        return super().for_overfit(args, overfit) | {"lr_scheduler_type": "constant"}

    def expect(self, stated: Stated) -> Expected:
        args, known = stated.args, super().expect(stated)
        adam = args.get("optim", "adamw_torch") in ("adamw_torch", "adamw_torch_fused")
        usual = adam and not (known.warms_up or stated.any_of("lr_scheduler_kwargs", "optim_args"))
        random = any(value and _RANDOM.search(key) for key, value in (args | stated.lora).items())
        return replace(
            known,
            sharding=known.sharding or "replicated",
            kt=False,
            deterministic=unless(
                random or not stated.settings.tiny, "The case or its model may have dropout."
            ),
            drops_last=bool(known.drops_last),
            warms_up=bool(known.warms_up),
            schedule=(str(args.get("lr_scheduler_type")), stated.number("learning_rate"))
            if usual
            else UNSTATED,
            adam=adam,
            plain_adam=adam and not args.get("optim_args"),
            reports_steps=True,
            logs_losses=(args.get("logging_steps"), args.get("logging_strategy", "steps")) == (1, "steps"),
        )
