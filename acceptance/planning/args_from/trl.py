"""The config files of TRL's commands."""

import re
from pathlib import Path

from acceptance.errors import UsageError
from acceptance.planning.args_from import commands
from acceptance.planning.args_from.draft import Draft, Trainer
from acceptance.probe.objectives import ON_ROLLOUTS
from acceptance.recipes._recipe import Arguments

_COMMANDS = ("sft", "dpo", "kto", "grpo", "rloo", "reward")
_REFUSED = {
    r"accelerate_config|config_file": "accelerate's config decides the layout, and is not read",
    r"load_in_[48]bit": "it quantises the model by names that are not read",
    r"chat_template_path|eos_token": "it changes the tokenizer, by which rows are read",
}
_OF_THE_LAUNCHER = (
    r"num_(processes|machines)|nproc_per_node|nnodes|(node|machine)_rank|(main_process|master|rdzv)_\w+"
)
_OF_DATASETS = (
    r"datasets|dataset_(name|config|(train|test)_split|streaming|text_field)|streaming|test_split_size"
)
_OF_ADAPTER = {
    "lora_r": "r",
    "lora_alpha": "lora_alpha",
    "lora_dropout": "lora_dropout",
    "lora_target_modules": "target_modules",
    "use_rslora": "use_rslora",
    "use_dora": "use_dora",
}
_WORDS = (
    "--nproc_per_node {ranks} --model_name_or_path {model} --output_dir {output} --dataset_name {data_folder}"
)
_MAX_LENGTH = 1024


def _command(draft: Draft) -> str:
    """A file does not say which command it is for. Its name mostly does."""
    if len(draft.command) > 1:
        if draft.command[1] not in _COMMANDS:
            raise UsageError(f"'trl {draft.command[1]}' is not one of: {', '.join(_COMMANDS)}.")
        return draft.command[1]
    words = [
        str(draft.case.get("objective")),
        *reversed(re.findall(r"[a-z]+", draft.relative(draft.path).lower())),
    ]
    return next((word for word in words if word in _COMMANDS), "sft")


def _training_file(draft: Draft) -> Path | None:
    folder = draft.find(str(draft.args["dataset_name"])) if draft.args.get("dataset_name") else None
    if folder is None or not folder.is_dir():
        return None
    files = sorted(
        path for path in folder.rglob("*") if {".json", ".jsonl", ".csv", ".parquet"} & set(path.suffixes)
    )
    split = str(draft.args.get("dataset_train_split", "train"))
    return next((path for path in files if split in str(path.relative_to(folder)) or len(files) == 1), None)


class Trl(Trainer):
    def is_named_by(self, draft: Draft) -> bool:
        return draft.command[:1] == ["trl"]

    def wrote(self, args: Arguments) -> bool:
        return "model_name_or_path" in args and bool(args.keys() & {"dataset_name", "datasets"})

    def ensure_supported(self, draft: Draft) -> None:
        if not (self.wrote(draft.args) or draft.args.keys() & {"learning_rate", "use_peft", "dataset_name"}):
            raise UsageError("It has none of a training config's keys.")
        draft.refuse(_REFUSED)

    def set_up(self, draft: Draft) -> None:
        command = _command(draft)
        offers = [*commands.OFFERS, "template"]
        commands.as_script(draft, f"trl {command}", _WORDS, offers)
        commands.take_variables(draft, "env")
        draft.set_aside(_OF_THE_LAUNCHER)
        if command == "sft":
            draft.case.setdefault("supervise", "answers" if draft.args.get("assistant_only_loss") else "all")
            draft.set_aside(r"completion_only_loss")
            draft.args.setdefault("max_length", _MAX_LENGTH)
        else:
            draft.case.setdefault("objective", command)
        if command in ON_ROLLOUTS and "reward" not in draft.case:
            draft.set_aside(r"reward_(model_name_or_path|weights)")
            draft.put("reward_funcs", ["train_acceptance.reward"])
        draft.set_aside(r"max_completion_length")
        if draft.args.get("use_peft"):
            commands.state_adapter(draft, _OF_ADAPTER)
        else:
            draft.case.setdefault("trains", "all")

    def put_in_data(self, draft: Draft) -> None:
        commands.put_on_cpu(draft)
        path, named = _training_file(draft), str(draft.args.get("dataset_name", ""))
        draft.set_aside(_OF_DATASETS)
        draft.set_aside(r"eval_(strategy|steps|on_start)|do_eval")  # Its folder of rows has no test split.
        packed_length = draft.count("max_length", _MAX_LENGTH) if draft.args.get("packing") else None
        commands.put_in_rows(draft, path, named, packed_length)


TRAINER = Trl()
