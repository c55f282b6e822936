"""What the config files of TRL's and ms-swift's commands share."""

from pathlib import Path
from typing import Any

from acceptance.errors import UsageError
from acceptance.planning.args_from import cutting
from acceptance.planning.args_from.draft import Draft

OFFERS = ["model", "data", "peft", "shuffle", "resume", "chat"]
_OF_THE_HOST = ("CUDA_VISIBLE_DEVICES", "NPROC_PER_NODE", "NNODES", "NODE_RANK", "MASTER_ADDR", "MASTER_PORT")


def as_script(draft: Draft, command: str, words: str, offers: list[str]) -> None:
    """A command of the case's that is told where the model is stays as it is. Any other is completed."""
    if not any("{model}" in word for word in draft.command):
        own = [word for word in draft.command[2:] if word != "{args}"]
        usual = f"{command} {words} --logging_steps 1 --report_to none".split()
        draft.case["script"] = [*usual, *own, "{args}"]
        draft.remark(f"It runs {command}.")
    if "--config" in draft.command:
        raise UsageError("The gate hands over the file's keys itself.", "Remove --config from 'script'.")
    starts_ranks = any("{ranks}" in word for word in draft.command)
    draft.case["recipe"] = "script"
    draft.case.setdefault("offers", [*offers, *["ranks"] * starts_ranks])


def take_variables(draft: Draft, key: str) -> None:
    variables = draft.args.pop(key, None)
    if isinstance(variables, dict):
        kept = {name: str(value) for name, value in variables.items() if name not in _OF_THE_HOST}
        draft.add_to_environment("env", kept)


def state_adapter(draft: Draft, names: dict[str, str]) -> None:
    """`names` has peft's for the trainer's. What the case states under `lora` is checked."""
    stated: dict[str, Any] = {names[key]: value for key, value in draft.args.items() if key in names}
    if stated.get("target_modules") == ["all-linear"]:
        stated["target_modules"] = "all-linear"
    elif stated.get("target_modules", "all-linear") != "all-linear" and isinstance(
        stated["target_modules"], str
    ):
        del stated["target_modules"]  # A name to one trainer is a regular expression to another.
    if stated:
        draft.case["lora"] = stated | draft.case.get("lora", {})


def put_on_cpu(draft: Draft) -> None:
    if draft.is_on_cpu and not draft.args.get("deepspeed"):
        draft.put("use_cpu", True)


def put_in_rows(draft: Draft, path: Path | None, named: str, packed_length: int | None) -> None:
    why = f"Its dataset {named} is not one file here, and jobs have no network." if named else ""
    if path and "data" not in draft.case:
        try:
            cutting.use_file(draft, path, packed_length)
            return
        except UsageError as error:
            why = error.problem
    cutting.use_builtin_rows(draft, "" if "data" in draft.case else why, packed_length)
