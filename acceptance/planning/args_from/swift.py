"""The config files of ms-swift's commands."""

from pathlib import Path

from acceptance.errors import UsageError
from acceptance.planning.args_from import commands
from acceptance.planning.args_from.draft import Draft, Trainer
from acceptance.recipes._images import tiny_family
from acceptance.recipes._recipe import Arguments

_REFUSED = {
    r"use_ray|device_groups": "Ray starts the ranks, which the probe cannot follow",
    r"\w+_parallel_size|micro_batch_size": "it splits the model or its rows, which is not observed",
    r"adapters|(ref|reward|teacher)_(model|adapters)": "it needs the files of another run",
    r"quant_bits|quant_method": "it quantises the model by names that are not read",
    r"infer_backend|sampler_\w+": "it is not for training",
    r"rlhf_type": "its loss has settings that are not read from a file. Write it as a script case",
}
_OF_DATASETS = (
    r"(val_|cached_)?dataset|columns|streaming|custom_dataset_info|model_(name|author)|interleave_prob"
    r"|stopping_strategy"
)
_OF_ADAPTER = {
    "lora_rank": "r",
    "lora_alpha": "lora_alpha",
    "lora_dropout": "lora_dropout",
    "target_modules": "target_modules",
    "use_rslora": "use_rslora",
    "use_dora": "use_dora",
}
_TINY = {
    "qwen2": ("qwen2", "qwen"),
    "qwen3": ("qwen3", "qwen"),
    "qwen3_moe": ("qwen3_moe", "qwen"),
    "llama": ("llama", "chatml"),
}
"""It knows a model by its name, so a tiny one needs a `model_type` and a `template`."""
_MAX_LENGTH = 2048


def _zero(preset: str) -> Arguments:
    """Its presets are files within its wheel."""
    stage, _, offload = preset.removeprefix("zero").partition("_")
    own: Arguments = {"stage": int(stage)} | ({"offload_optimizer": {"device": "cpu"}} if offload else {})
    own |= {"stage3_gather_16bit_weights_on_model_save": True} if stage == "3" else {}
    automatic = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    formats = {name: {"enabled": "auto"} for name in ("bf16", "fp16")}
    return dict.fromkeys(automatic, "auto") | formats | {"zero_optimization": own}


def _datasets(draft: Draft) -> list[str]:
    named = draft.args.get("dataset") or []
    return [str(name).partition("#")[0] for name in (named if isinstance(named, list) else [named])]


def _training_file(draft: Draft) -> Path | None:
    names = _datasets(draft)
    path = draft.find(names[0]) if len(names) == 1 and not draft.args.get("columns") else None
    return path if path and path.is_file() else None


class Swift(Trainer):
    def is_named_by(self, draft: Draft) -> bool:
        return draft.command[:1] == ["swift"]

    def wrote(self, args: Arguments) -> bool:
        return {"model", "dataset"} <= args.keys()

    def ensure_supported(self, draft: Draft) -> None:
        draft.refuse(_REFUSED)
        if draft.command[1:2] not in ([], ["sft"]):
            raise UsageError(f"Of ms-swift's commands, only sft is read from a file, not {draft.command[1]}.")
        if not _datasets(draft):
            raise UsageError("It has no 'dataset', so it trains nothing.")
        kind = draft.args.get("tuner_type", draft.args.get("train_type", "lora"))
        if kind not in ("lora", "full"):
            raise UsageError(f"Its tuner {kind} is not read from a file.", "Write it as a script case.")

    def put_in_model(self, draft: Draft) -> None:
        draft.put_in_model("model")
        family = tiny_family(draft.case["model"])
        if family is None or "model_type" in draft.own:
            return
        if family not in _TINY:
            raise UsageError(
                f"ms-swift does not know {draft.case['model']}.", "State args.model_type and template."
            )
        for key, value in zip(("model_type", "template"), _TINY[family], strict=True):
            draft.put(key, value)

    def set_up(self, draft: Draft) -> None:
        words = "--model {model} --dataset {data} --output_dir {output}"
        commands.as_script(draft, "swift sft", words, commands.OFFERS)
        commands.take_variables(draft, "ENV")
        preset = draft.args.get("deepspeed")
        if preset in ("zero1", "zero2", "zero3", "zero2_offload", "zero3_offload"):
            draft.args["deepspeed"] = _zero(preset)
            draft.remark(f"A plain ZeRO config stands for its preset {preset}.")
        if "full" in (draft.args.get("tuner_type"), draft.args.get("train_type")):
            draft.case.setdefault("trains", "all")
        else:
            commands.state_adapter(draft, _OF_ADAPTER)
        if draft.is_on_cpu and "torch_dtype" not in draft.args:
            for key, value in (("torch_dtype", "float32"), ("bf16", False), ("fp16", False)):
                draft.put(key, value)

    def put_in_data(self, draft: Draft) -> None:
        commands.put_on_cpu(draft)
        path, named = _training_file(draft), ", ".join(_datasets(draft))
        draft.set_aside(_OF_DATASETS)
        draft.args.setdefault("max_length", _MAX_LENGTH)
        packed_length = draft.count("max_length", _MAX_LENGTH) if draft.args.get("packing") else None
        commands.put_in_rows(draft, path, named, packed_length)


TRAINER = Swift()
