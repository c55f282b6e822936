"""The names of a DeepSpeed config, which a case gives in `args` or through accelerate's."""

from dataclasses import replace
from typing import Any, cast

from acceptance.contracts.config import Training
from acceptance.contracts.expected import UNSTATED, Expected
from acceptance.errors import UsageError
from acceptance.recipes._recipe import Arguments

FILE_KEY = "deepspeed_config_file"
_AS_ARGUMENTS = {
    "train_micro_batch_size_per_gpu": "per_device_train_batch_size",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "gradient_clipping": "max_grad_norm",
    "bf16.enabled": "bf16",
    "fp16.enabled": "fp16",
    "optimizer.params.lr": "learning_rate",
    "optimizer.params.eps": "adam_epsilon",
    "optimizer.params.weight_decay": "weight_decay",
    "scheduler.params.warmup_max_lr": "learning_rate",
    "scheduler.params.warmup_num_steps": "warmup_steps",
}


def _at(config: Any, path: str) -> Any:
    for key in path.split("."):
        config = config.get(key) if isinstance(config, dict) else None
    return config


def config_of(case: Training) -> Arguments | None:
    """None without DeepSpeed. Planning has put each file's content in the place of its name."""
    if isinstance(given := case.args.get("deepspeed"), dict):
        return given
    if _at(case.accelerate, "distributed_type") != "DEEPSPEED":
        return None
    own = dict(_at(case.accelerate, "deepspeed_config") or {})
    places = {
        f"offload_{what}": {"device": own.get(f"offload_{what}_device")} for what in ("optimizer", "param")
    }
    zero = {"zero_optimization": {"stage": own.get("zero_stage", 2)} | places}
    return own.get(FILE_KEY) or {"gradient_clipping": "auto"} | own | zero


def as_arguments(case: Training) -> Arguments:
    """What the config fixes. A Trainer refuses to start if its arguments say otherwise."""
    config = config_of(case)
    fixed = {name: _at(config, path) for path, name in _AS_ARGUMENTS.items()}
    if isinstance(betas := _at(config, "optimizer.params.betas"), list):
        fixed |= dict(zip(("adam_beta1", "adam_beta2"), betas, strict=False))
    return {name: value for name, value in fixed.items() if isinstance(value, int | float)}


def leaves_threshold_open(case: Training) -> bool:
    """Whether it asks for ZeRO-3, and gives no size below which tensors stay whole."""
    config = config_of(case)
    threshold = _at(config, "zero_optimization.stage3_param_persistence_threshold")
    return _at(config, "zero_optimization.stage") == 3 and not isinstance(threshold, int | float)


def validate(place: str, case: Training) -> None:
    if (config := config_of(case)) is None:
        return
    if _at(config, "zero_optimization.stage") not in (1, 2, 3):
        raise UsageError(
            f"{place}: the probe observes DeepSpeed only with ZeRO.",
            "Set zero_optimization.stage to 1, 2 or 3.",
        )
    if "nvme" in (_at(config, f"zero_optimization.offload_{what}.device") for what in ("optimizer", "param")):
        raise UsageError(f"{place}: the probe cannot read tensors that are on NVMe.", "Offload to the cpu.")
    for name, value in as_arguments(case).items():
        if case.args.get(name, value) != value:
            problem = f"{place}: args.{name} is {case.args[name]}, and the DeepSpeed config has {value}."
            raise UsageError(problem, 'Write "auto" in that config, or remove the argument.')


def under_deepspeed(case: Training, known: Expected) -> Expected:
    """It clips only if its config says so. An optimizer or a schedule named there replaces the Trainer's."""
    if (config := config_of(case)) is None:
        return known
    own = "optimizer" in config
    optimizer = (
        replace(known.optimizer, name=None, formula=None, usual_groups=False) if own else known.optimizer
    )
    if own and "adam" not in str(_at(config, "optimizer.type")).lower():
        optimizer = replace(optimizer, betas=(None, None), epsilon=None)
    if own and _at(config, "optimizer.params.weight_decay") is None:
        optimizer = replace(optimizer, weight_decay=None)
    return replace(
        known,
        sharding=cast(Any, f"zero{_at(config, 'zero_optimization.stage')}"),
        clip=known.clip if "gradient_clipping" in config else UNSTATED,
        optimizer=replace(optimizer, schedule=None) if "scheduler" in config else optimizer,
        warms_up=UNSTATED if "scheduler" in config else known.warms_up,
        adam=known.adam and (not own or str(_at(config, "optimizer.type")).lower() == "adamw"),
    )
