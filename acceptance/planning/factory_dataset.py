"""Reads a dataset that LLaMA-Factory finds through its own dataset_info.json."""

from itertools import islice
from pathlib import Path
from typing import Any

from acceptance.errors import UsageError
from acceptance.planning.data_file import DataFiles, Form, data_from
from acceptance.planning.row_forms import Row
from acceptance.planning.yaml_file import read_json
from acceptance.recipes._methods import names_in, objective_of
from acceptance.recipes._recipe import Arguments

INDEX = "dataset_info.json"
_ALPACA = {"prompt": "instruction", "query": "input", "response": "output"}
_OURS = _ALPACA | {"messages": "messages"}
_ROLES = {
    "user_tag": "human",
    "assistant_tag": "gpt",
    "observation_tag": "observation",
    "function_tag": "function_call",
    "system_tag": "system",
}
_OTHER_ROWS = ("streaming", "tokenized_path", "interleave_probs")
_FROM_ELSEWHERE = ("hf_hub_url", "ms_hub_url", "om_hub_url", "script_url", "cloud_file_name")


def _turn(turn: Any, tags: dict[str, str] | None) -> Any:
    """Once an entry has tags, those that it leaves out are not used."""
    if not (tags and isinstance(turn, dict)):
        return turn
    roles = {tags[key]: role for key, role in _ROLES.items() if key in tags}
    role = turn.get(tags.get("role_tag"))
    if role not in roles:
        raise ValueError(f"the role {role!r} is not among its tags in {INDEX}")
    return {"role": roles[role], "content": turn.get(tags.get("content_tag"))}


def _in_our_names(value: Any, entry: dict[str, Any], stage: str) -> Any:
    """Only the columns that the entry names reach training."""
    if not isinstance(value, dict):
        return value
    is_dialogue = entry.get("formatting", "alpaca") != "alpaca"
    columns = entry.get("columns") or ({"messages": "conversations"} if is_dialogue else _ALPACA)
    row: Row = {_OURS.get(key, key): value.get(column) for key, column in columns.items()}
    if stage == "pt" and not is_dialogue:
        return {"text": "\n".join(filter(None, (row.get("instruction"), row.get("input"))))}
    if isinstance(row.get("messages"), list):
        row["messages"] = [_turn(turn, entry.get("tags")) for turn in row["messages"]]
    sides = ("chosen", "rejected")
    return row | {side: _turn(row[side], entry.get("tags")) for side in sides if side in row}


def entries_of(names: Any, folder: Path) -> list[dict[str, Any]]:
    """Raises UsageError unless each is a file in the folder."""
    index = read_json(folder / INDEX, "list of datasets")
    entries = []
    for name in names_in(names) or ():
        entry = index.get(name)
        if not isinstance(entry, dict):
            raise UsageError(f"{folder / INDEX} does not list the dataset {name!r}.")
        if entry.keys() & set(_FROM_ELSEWHERE):
            raise UsageError(f"The dataset {name!r} is not a file, and jobs have no network.")
        if not (folder / str(entry.get("file_name"))).exists():
            raise UsageError(f"The dataset {name!r} has no file in {folder}.")
        entries.append(entry)
    return entries


def read_datasets(args: Arguments, folder: Path, media: Path, files: DataFiles) -> list[list[Row]]:
    """Returns the rows that it takes from each. Raises UsageError if those cannot be told."""
    for name in (name for name in _OTHER_ROWS if args.get(name)):
        raise UsageError(f"With {name!r}, other rows than the files' are trained on.")
    if args.get("mix_strategy", "concat") != "concat":
        raise UsageError("With 'mix_strategy', other rows than the files' are trained on.")
    datasets = []
    limit = args.get("max_samples")
    for entry in entries_of(args["dataset"], folder):
        path = folder / entry["file_name"]
        if entry.get("num_samples") or entry.get("formatting") == "openai":
            raise UsageError(f"{path} is sampled at random, or is in OpenAI's format.")
        values = islice(files.values(path), limit if isinstance(limit, int) else None)
        try:
            ours = [(place, _in_our_names(value, entry, str(args.get("stage")))) for place, value in values]
        except (ValueError, TypeError, AttributeError) as error:
            raise UsageError(f"{path}: {error}.") from None
        datasets.append(data_from(path, ours, Form(objective=objective_of(args)), media).rows)
    return datasets
