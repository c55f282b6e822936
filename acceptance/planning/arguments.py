"""The arguments that each recipe hands to its trainer."""

from typing import Any

from acceptance.contracts.config import Case
from acceptance.errors import UsageError

_OWNED = {
    "output_dir": "The run chooses it; --keep-checkpoints keeps what is written there.",
    "resume_from_checkpoint": "Depth 'full' tests resuming by itself.",
    "model_name_or_path": "Name the model under 'model'.",
}
_COUNTS = ("per_device_train_batch_size", "gradient_accumulation_steps", "lora_rank")
_FLAGS = (
    "bf16",
    "fp16",
    "pure_bf16",
    "use_kt",
    "gradient_checkpointing",
    "packing",
    "use_dora",
    "use_rslora",
)
_NUMBERS = ("learning_rate", "max_grad_norm", "num_train_epochs", "max_steps", "lora_alpha", "lora_dropout")


def _validate(name: str, case: Case) -> None:
    place = f"cases.{name}.args"
    for key, fix in _OWNED.items():
        if key in case.args:
            raise UsageError(f"{place}: {key!r} cannot be set.", fix)
    for where, values, counts in ((place, case.args, _COUNTS), (f"cases.{name}.lora", case.lora, ("r",))):
        for key, value in values.items():
            if key in counts and (type(value) is not int or value < 1):
                raise UsageError(f"{where}.{key}: {value!r} is not a count.", "Write a whole number above 0.")
            if key in _FLAGS and not isinstance(value, bool):
                raise UsageError(
                    f"{where}.{key}: {value!r} is not true or false.", "Write it without quotes."
                )
            if key in _NUMBERS and type(value) not in (int, float) and (key, value) != ("lora_alpha", None):
                raise UsageError(f"{where}.{key}: {value!r} is not a number.", "Write it without quotes.")
    if case.args.get("deepspeed"):
        raise UsageError(f"{place}: the probe cannot observe DeepSpeed.", "Use DDP or FSDP2.")
    if case.args.get("finetuning_type", "lora") != "lora":
        raise UsageError(f"{place}: the checks judge LoRA training.", "Remove 'finetuning_type'.")


def trainer_arguments(name: str, case: Case) -> dict[str, Any]:
    """No clipping, dropout or warm-up, since each can hide a wrong gradient."""
    if case.serve:
        return {}
    _validate(name, case)
    args: dict[str, Any] = {
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 2,
        "learning_rate": 1e-3,
        "max_grad_norm": 0.0,
        "seed": 42,
    }
    if case.depth == "smoke":
        args |= {"gradient_accumulation_steps": 1, "max_steps": 1}
    if case.recipe != "script":
        args |= {
            "lr_scheduler_type": "linear",
            "logging_steps": 1,
            "logging_nan_inf_filter": False,
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
            "use_cpu": case.device == "cpu",
        }
    if case.recipe == "llamafactory":
        args |= {
            "stage": "sft",
            "do_train": True,
            "finetuning_type": "lora",
            "lora_target": "all",
            "lora_rank": 8,
            "lora_alpha": 24,
            "lora_dropout": 0.0,
            "template": "default",
        }
        if case.model == "tiny:gpt2":
            args["lora_target"] = "c_attn,c_proj,c_fc"  # Its "all" does not find GPT-2's Conv1D layers.
        if case.data == "builtin:unmasked":
            args["train_on_prompt"] = True
    return args | case.args


def lora_arguments(case: Case) -> dict[str, Any]:
    if case.recipe != "trainer":
        return {}
    return {"r": 8, "lora_alpha": 24, "lora_dropout": 0.0, "target_modules": "all-linear"} | case.lora
