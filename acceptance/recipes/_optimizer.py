"""What TrainingArguments says about the optimizer and its schedule."""

import json
from typing import Any

from acceptance.contracts.expected import Optimizer, Schedule
from acceptance.recipes._recipe import Arguments

ADAMW = ("adamw_torch", "adamw_torch_fused")
DEFAULTS = {
    "optim": ADAMW[0],
    "adam_beta1": 0.9,
    "adam_beta2": 0.999,
    "adam_epsilon": 1e-8,
    "weight_decay": 0,
}
OF_SCHEDULE = ("lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "warmup_ratio")
_CLASSES = ("sgd", "adagrad", "rmsprop", "adafactor")
_FORMULAS: dict[str, str] = {
    **dict.fromkeys(("adamw_bnb_8bit", "adamw_8bit", "paged_adamw_8bit", "paged_adamw_32bit"), "AdamW"),
    **dict.fromkeys(("lion_8bit", "lion_32bit", "paged_lion_8bit", "paged_lion_32bit"), "Lion"),
    "sgd": "SGD",
    "adafactor": "Adafactor",
}
_OF_KERNELS = ("torch", "fused", "apex", "npu", "xla", "bnb", "paged", "32bit")
_FOLLOW_A_METRIC = ("reduce_lr_on_plateau", "greedy")


def _number(args: Arguments, name: str) -> float | None:
    return float(value) if isinstance(value := args.get(name), int | float) else None


def _options(value: Any) -> dict[str, Any]:
    return dict(json.loads(value) if isinstance(value, str) else value or {})


def _schedule(args: Arguments) -> Schedule | None:
    steps, ratio = _number(args, "warmup_steps") or 0, _number(args, "warmup_ratio") or 0
    # Releases differ in which of the two wins.
    if "lr_scheduler_type" not in args or (steps and ratio and steps != ratio):
        return None
    try:
        options = _options(args.get("lr_scheduler_kwargs"))
    except (ValueError, TypeError):
        return None
    share = ratio or (steps if steps < 1 else 0)
    return Schedule(str(args["lr_scheduler_type"]), 0 if share else int(steps), share, options)


def optimizer_of(args: Arguments, *, usual_groups: bool) -> Optimizer:
    name = str(args.get("optim", ADAMW[0]))
    # Others take betas and epsilon from elsewhere, or have none.
    adam = args if "adamw" in name and not args.get("optim_args") else {}
    return Optimizer(
        name=name if name in _CLASSES else None,
        rule="_".join(word for word in name.split("_") if word not in _OF_KERNELS),
        formula=None if args.get("optim_args") else _FORMULAS.get(name),
        rate=_number(args, "learning_rate"),
        schedule=_schedule(args),
        betas=(_number(adam, "adam_beta1"), _number(adam, "adam_beta2")),
        epsilon=_number(adam, "adam_epsilon"),
        weight_decay=_number(args, "weight_decay"),
        usual_groups=usual_groups,
    )


def rates_held(optimizer: Optimizer) -> list[str]:
    exact = optimizer.schedule and optimizer.schedule.shape not in _FOLLOW_A_METRIC
    flat = optimizer.schedule and optimizer.schedule.shape == "constant"  # It has no warm-up.
    return ["learning_rate", *(OF_SCHEDULE[: 2 if flat else None] if exact else ())]


def rules_held(optimizer: Optimizer) -> list[str]:
    names = ("optim", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon")
    values = (
        optimizer.name or optimizer.formula,
        optimizer.weight_decay,
        *optimizer.betas,
        optimizer.epsilon,
    )
    return [name for name, value in zip(names, values, strict=True) if value is not None]
