"""The names of transformers' TrainingArguments, which the training recipes share."""

import math
import re
from dataclasses import replace
from typing import Any

from acceptance.contracts.config import Case, Overfit, Training
from acceptance.contracts.expected import UNSTATED, Condition, Expected, Supervision, Unknown, unless
from acceptance.contracts.plan import Settings
from acceptance.errors import UsageError
from acceptance.probe.preference import OBJECTIVES
from acceptance.recipes import _deepspeed, _images, _methods, _objectives, _optimizer, _peft
from acceptance.recipes._recipe import Arguments, Recipe, Stated

CUSTOM = Unknown("The case's objective is custom, so it cannot be recomputed from logits.")
_OPAQUE = Unknown("The case's objective is custom, and this does not hold for every objective.")
_ON_ROWS = ("data.", "loss.falls", "resume.data", "resume.continuity")
_FULL_STATE = "FULL_STATE_DICT"
_OWNED = {
    "output_dir": "The run chooses it; --keep-checkpoints keeps what is written there.",
    "resume_from_checkpoint": "Depth 'full' tests resuming by itself.",
    "model_name_or_path": "Name the model under 'model'.",
}
_NUMBERS = ("learning_rate", "max_grad_norm", "num_train_epochs", "max_steps", "lora_alpha", "lora_dropout")
_OVERFIT_RATE = 5e-3
_CLIP = 0.5
HOUSEKEEPING = re.compile(
    r"report_to|run_name|project|logging_\w+|log_(level\w*|on_each_node|completions)|disable_tqdm|plot_loss"
    r"|use_cpu|no_cuda|overwrite_(cache|output_dir)|cache_dir|trust_remote_code|ddp_timeout|skip_memory_metrics"
    r"|(preprocessing|dataloader)_num_workers|dataset_num_proc|dataloader_(pin_memory|prefetch_factor)"
    r"|(hub|hf_hub|ms_hub|om_hub|swanlab|wandb|trackio)_\w+|push_to_hub\w*|use_swanlab|save_total_limit"
)
"""Arguments that change nothing of what is trained."""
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


def _bits(args: Arguments) -> int:
    bits, method = args.get("quantization_bit"), args.get("quantization_method", "bnb")
    return bits if bits in (4, 8) and method in ("bnb", "bitsandbytes") and not args.get("use_kt") else 0


def _supervision(stated: Stated) -> Supervision:
    """LLaMA-Factory's two names for it can mean nothing else."""
    supervise, builtin = stated.settings.supervise, stated.settings.data.startswith("builtin")
    return Supervision(
        prompts=supervise == "all" or stated.any_of("train_on_prompt"),
        last_answer_only=supervise == "last-answer" or stated.any_of("mask_history"),
        may_cut=not builtin or stated.any_of("max_length", "cutoff_len", "packing"),
    )


def _evaluation(stated: Stated) -> Arguments:
    strategy = stated.args.get("eval_strategy", stated.args.get("evaluation_strategy")) or "no"
    due = {"epoch": 0, "steps": stated.number("eval_steps") or stated.number("logging_steps") or math.inf}
    step = math.inf if stated.any_of("eval_delay") else due.get(strategy, math.inf)
    return {
        "evaluates": strategy != "no" or stated.any_of("do_eval", "eval_on_start") or UNSTATED,
        "must_evaluate_by": 0 if stated.any_of("eval_on_start") else step,
    }


def _validate_method(place: str, case: Case, *, pairs: bool) -> None:
    weights, kind = _methods.weights_of(case.trains, case.args), case.args.get("finetuning_type")
    if kind and case.trains and case.trains != {"full": "all", "freeze": None}.get(str(kind), "adapter"):
        raise UsageError(f"{place}: args.finetuning_type contradicts 'trains'.", "Remove one of the two.")
    if type(layers := case.args.get("freeze_trainable_layers", 2)) is not int or not layers:
        raise UsageError(
            f"{place}.args.freeze_trainable_layers: {layers!r} is not a number of layers.", "Write 2, say."
        )
    for key in ("lora", "quantization_bit"):
        if weights and (case.lora if key == "lora" else case.args.get(key)):
            problem = f"{place}: {key!r} is for an adapter, and the case trains the model's own weights."
            raise UsageError(problem, "Remove one of the two.")
    if (
        pairs
        and case.holdout
        and not _evaluation(Stated(Settings(model=case.model), case.args, {}, None))["evaluates"]
    ):
        problem = f"{place}.holdout: held-out pairs are judged only through the trainer's own evaluation."
        raise UsageError(problem, "Set 'eval_strategy' in args, or remove 'holdout'.")
    if pairs and case.supervise not in (None, "last-answer"):
        raise UsageError(f"{place}.supervise: of a pair, only the last answers count.", "Remove the key.")


def _has_rows_for_a_step(stated: Stated) -> bool:
    """Unless the case counts them itself, there are as many built-in rows as it needs."""
    size = stated.number("per_device_train_batch_size") * stated.number("gradient_accumulation_steps")
    return (stated.settings.rows or math.inf) >= size * stated.settings.data_parallel


class WithArguments(Recipe):
    """A recipe that is handed such arguments."""

    needs: tuple[str, ...] = ("torch", "transformers", "peft", "accelerate")
    files = ("deepspeed",)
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

    def _validate_types(self, place: str, values: Arguments) -> None:
        for key, value in values.items():
            if key in self.counts and (type(value) is not int or value < 1):
                raise UsageError(f"{place}.{key}: {value!r} is not a count.", "Write a whole number above 0.")
            if key in self.flags and not isinstance(value, bool):
                raise UsageError(
                    f"{place}.{key}: {value!r} is not true or false.", "Write it without quotes."
                )
            if key in _NUMBERS and type(value) not in (int, float) and (key, value) != ("lora_alpha", None):
                raise UsageError(f"{place}.{key}: {value!r} is not a number.", "Write it without quotes.")

    def validate(self, name: str, case: Case) -> None:
        place = f"cases.{name}.args"
        for key in _OWNED.keys() & case.args.keys():
            raise UsageError(f"{place}: {key!r} cannot be set.", _OWNED[key])
        self._validate_types(place, {key: value for key, value in case.args.items() if key != "r"})
        self._validate_types(f"cases.{name}.lora", case.lora)
        for key, meaning in (("train_on_prompt", "all"), ("mask_history", "last-answer")):
            if case.supervise and key in case.args and bool(case.args[key]) != (case.supervise == meaning):
                raise UsageError(f"{place}.{key} contradicts 'supervise'.", "Remove one of the two.")
        for pattern in _peft.patterns(case.lora):
            try:
                re.compile(pattern)
            except re.error as error:
                problem = f"cases.{name}.lora: {pattern!r} is not a regular expression ({error})."
                raise UsageError(problem, "Correct it, or list the modules' names.") from None
        if self.takes_pairs(case) and case.head not in (None, "causal"):
            problem = f"cases.{name}.head: preference losses are recomputed for causal models alone."
            raise UsageError(problem, "Remove 'head', or set 'objective: custom'.")
        _objectives.validate(f"cases.{name}", case, self.objective(case))
        _deepspeed.validate(f"cases.{name}", case)
        _validate_method(f"cases.{name}", case, pairs=bool(self.takes_pairs(case)))
        if case.args.get("fsdp"):
            with_full_state(place, case, case.args.get("fsdp_config"))

    def defaults(self, case: Training) -> Arguments:
        """No dropout or warm-up, which can hide a wrong gradient. The limit clips a tiny model's steps."""
        args = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_train_epochs": 2}
        if case.trains_on_rollouts:
            steps = {} if "num_train_epochs" in case.args else {"max_steps": _objectives.STEPS}
            args |= _objectives.FOR_ROLLOUTS | steps
        smoke = {"gradient_accumulation_steps": 1, "max_steps": 1} if case.depth == "smoke" else {}
        return {**args, "learning_rate": 1e-3, "max_grad_norm": _CLIP, "seed": 42, **smoke}

    def arguments(self, case: Training) -> Arguments:
        return self.defaults(case) | _deepspeed.as_arguments(case) | case.args

    def stated_clip(self, case: Training) -> float | None:
        limit = case.args.get("max_grad_norm")
        return float(limit) if isinstance(limit, int | float) else None

    def partitions_all(self, settings: Settings) -> bool:
        return settings.tiny and _deepspeed.leaves_threshold_open(settings)

    def takes_pairs(self, case: Training) -> bool | None:
        return case.objective in OBJECTIVES

    def optional_modules(self, case: Training) -> list[str]:
        return ["deepspeed"] * (_deepspeed.config_of(case) is not None) + ["bitsandbytes"] * bool(
            _bits(case.args)
        )

    def refuses(self, case: Training, row: Arguments) -> tuple[str, str] | None:
        if case.supervise == "all" and any("weight" in message for message in row.get("messages", ())):
            return (
                "an answer is not to be learnt ('weight' 0), and 'supervise' is all.",
                "Change one of the two.",
            )
        return None

    def batch(self, args: Arguments) -> tuple[int, int]:
        return args["per_device_train_batch_size"], args["gradient_accumulation_steps"]

    def needs_width(self, settings: Settings) -> bool:
        return bool(settings.args.get("use_kt"))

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
        # A case that says what is supervised, or requires such a check, trains on its rows all the same.
        on_rows = settings.supervise or any(name.startswith(_ON_ROWS) for name in stated.required)
        is_custom = settings.objective == "custom" or settings.reference_loss
        usual: Condition = _OPAQUE if is_custom and not on_rows else True
        sharded = args.get("fsdp") or settings.accelerate_settings.get("distributed_type") == "FSDP"
        builtin, steps = settings.data.startswith("builtin"), args.get("max_steps")
        ordered = args.get("group_by_length") or args.get("train_sampling_strategy", "random") != "random"
        return Expected(
            task=usual and "sft",
            objective=CUSTOM if settings.objective == "custom" else settings.objective or "token-mean",
            label_smoothing=stated.number("label_smoothing_factor")
            if "label_smoothing_factor" in args
            else UNSTATED,
            neftune_alpha=stated.number("neftune_noise_alpha") if "neftune_noise_alpha" in args else UNSTATED,
            true_gradient=unless(args.get("use_dora") or stated.lora.get("use_dora"), _peft.DORA),
            quantised_on_loading=stated.any_of("quantization_bit"),
            bits=_bits(args) or UNSTATED,
            weights=_methods.weights_of(settings.trains, args),
            keeps_the_base=unless(stated.any_of("pissa_init"), _peft.REWRITES),
            optimizer=_optimizer.optimizer_of(args, usual_groups=False),
            batch_size=stated.without("accelerator_config auto_find_batch_size", "may change it")
            and (int(stated.number("per_device_train_batch_size")) or UNSTATED),
            **_evaluation(stated),
            dtypes=(dtype,) if (dtype := asked_dtype(stated)) else UNSTATED,
            without_bf16_autocast=settings.args.get("bf16") is False
            and not (dtype or _deepspeed.config_of(settings) or stated.any_of("use_kt")),
            without_packing=settings.args.get("packing") is False and not stated.any_of("neat_packing"),
            sharding="fsdp2" if sharded else settings.sharding or UNSTATED,
            checkpointing=stated.any_of("gradient_checkpointing"),
            supervision=usual and _supervision(stated),
            image_parts=_images.trained_parts(args, by_default=True) if settings.has_images else {},
            shuffles=not ordered,
            seeds=(args.get("seed"), args.get("data_seed")),
            packs=stated.any_of("packing", "neat_packing"),
            drops_last=stated.any_of("dataloader_drop_last") or UNSTATED,
            full_windows=builtin and _has_rows_for_a_step(stated) and not stated.any_of("packing"),
            steps=steps if isinstance(steps, int) and steps > 0 else UNSTATED,
            epochs=stated.number("num_train_epochs"),
            ends_with_epochs="num_train_epochs" in args and stated.number("max_steps") <= 0,
            accumulation=int(stated.number("gradient_accumulation_steps")) or UNSTATED,
            clip=stated.number("max_grad_norm") if "max_grad_norm" in args else UNSTATED,
            learns=unless(args.get("learning_rate") == 0, "The learning rate is 0."),
            warms_up=any(value and key.startswith("warmup") for key, value in args.items()) or UNSTATED,
            resumes=unless(steps == 1, "The case has one step, so there is nothing to resume.")
            and stated.without("save_only_model", "leaves the optimizer out of checkpoints"),
            resumes_data=usual and stated.without("ignore_data_skip", "asks for the data to start again"),
        )

    def checked_by(self, stated: Stated, expected: Expected) -> dict[str, str]:
        switched_on = (
            name for name in ("bf16", "fp16", "gradient_checkpointing", "use_kt") if stated.any_of(name)
        )
        by_check = {
            "setup.effective": [
                *(*switched_on, *_optimizer.rates_held(expected.optimizer)),
                *["max_grad_norm"] * (not isinstance(expected.clip, Unknown)),
                *["deepspeed"] * expected.uses_zero,
                *["quantization_bit"] * bool(expected.bits),
                *(_methods.OF_WEIGHTS if expected.weights or expected.adapter_kind else ()),
                *["fsdp"] * (stated.settings.ranks > 1),
                *["per_device_train_batch_size"] * bool(expected.batch_size and expected.task),
                *["gradient_accumulation_steps"] * bool(expected.task),
            ],
            "adapter.moved": [*_optimizer.rules_held(expected.optimizer), *["optim"] * expected.adam],
            "steps.completed": ["max_steps"],
            "loss.replay": ["label_smoothing_factor", "neftune_noise_alpha"] * (not expected.preference),
            "data.labels": ["train_on_prompt", "mask_history"],
            "data.coverage": [
                *["num_train_epochs"] * (expected.ends_with_epochs and expected.epochs.is_integer())
            ]
            + ["dataloader_drop_last"] * (expected.drops_last is False),
            "eval.replay": ["do_eval", "eval_strategy", "evaluation_strategy"],
        }
        held = {f"args.{name}": check for check, names in by_check.items() for name in names}
        held |= {f"args.{name}": check for name, check in _objectives.checked_by_the_loss(expected).items()}
        others = (
            [f"lora.{name}" for name in _peft.held_by_setup(expected.adapter, stated.lora)]
            if expected.adapter
            else []
        )
        others += ["accelerate.mixed_precision"] * bool(asked_dtype(stated))
        others += ["accelerate.distributed_type"] * (stated.settings.ranks > 1 or expected.uses_zero)
        others += ["lora.peft_type"] * bool(expected.adapter_kind)
        return held | dict.fromkeys(others, "setup.effective")


class OnTrainer(WithArguments):
    """One that hands them to a Trainer, whose ways are known."""

    def defaults(self, case: Training) -> Arguments:
        logging = {
            "logging_steps": 1,
            "logging_nan_inf_filter": False,
            "report_to": "none",
            "disable_tqdm": True,
        }
        # With use_cpu, accelerate leaves DeepSpeed out.
        on_cpu = case.device == "cpu" and _deepspeed.config_of(case) is None
        own = {"lr_scheduler_type": "linear", "save_strategy": "no", "use_cpu": on_cpu}
        # A batch of the usual 8 would drop all of the built-in held-out rows.
        own |= {"per_device_eval_batch_size": 1} if case.args.get("dataloader_drop_last") else {}
        return super().defaults(case) | logging | own

    def for_timing(self, args: Arguments, steps: int) -> Arguments:
        return super().for_timing(args, steps) | {"save_strategy": "no"}

    def for_overfit(self, args: Arguments, overfit: Overfit) -> Arguments:
        return super().for_overfit(args, overfit) | {"lr_scheduler_type": "constant"}

    def expect(self, stated: Stated) -> Expected:
        args, known = stated.args, super().expect(stated)
        adam = (_optimizer.DEFAULTS | args)["optim"] in _optimizer.ADAMW
        window = math.prod(self.batch(args)) * stated.settings.data_parallel
        ample = stated.rows >= 2 * window
        random = any(value and _RANDOM.search(key) for key, value in (args | stated.lora).items())
        return replace(
            known,
            sharding=known.sharding or "replicated",
            kt=False,
            seeds_the_adapter=True,
            deterministic=unless(
                random or not stated.settings.tiny, "The case or its model may have dropout."
            ),
            drops_last=bool(known.drops_last),
            warms_up=bool(known.warms_up),
            label_smoothing=known.label_smoothing or 0.0,
            neftune_alpha=known.neftune_alpha or 0.0,
            optimizer=_optimizer.optimizer_of(_optimizer.DEFAULTS | args, usual_groups=True),
            full_windows=known.full_windows or (ample and not stated.any_of("packing", "cutoff_len")),
            may_join_rows=False,
            deals_rows_in_order=known.shuffles and not known.packs,
            evaluates=bool(known.evaluates),
            evaluates_holdout=bool(known.evaluates) and not known.drops_last,
            must_evaluate_by=0 if stated.any_of("do_eval") else known.must_evaluate_by,
            may_evaluate=unless(not known.evaluates, "The case does not evaluate."),
            adam=adam,
            is_usual_adam=adam and not args.get("optim_args"),
            reports_steps=True,
            logs_losses=(args.get("logging_steps"), args.get("logging_strategy", "steps")) == (1, "steps"),
        )
