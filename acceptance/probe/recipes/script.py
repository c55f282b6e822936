"""The user's own script, module or command, unchanged."""

import json
import os
import re
import runpy
import shutil
import socket
import sys
from pathlib import Path
from typing import Any

from ..following import follow, start_again_as_launcher
from ..job import Job, read_rows
from .sharegpt import write_dataset

_TURNS = ("messages", "prompt", "chosen", "rejected")


def _as_options(args: dict[str, Any]) -> list[str]:
    def words(value: Any) -> list[str]:
        values = value if isinstance(value, list) else [value]
        return [item if isinstance(item, str) else json.dumps(item) for item in values]

    return [word for key, value in args.items() if value is not None for word in (f"--{key}", *words(value))]


def _free_port() -> str:
    with socket.socket() as trial:
        trial.bind(("127.0.0.1", 0))
        return str(trial.getsockname()[1])


def _write_for_load_dataset(job: Job, path: Path) -> None:
    """With images, each turn's content is in parts, as TRL takes it."""
    if not job.has_images:
        shutil.copy(job.data, path)
        return
    from ..subject.images import as_parts

    with path.open("w", encoding="utf-8") as file:
        for row in read_rows(job.data):
            turns = {key: list(map(as_parts, row[key])) for key in _TURNS if key in row}
            file.write(json.dumps(turns | {"images": row.get("images", [])}) + "\n")


def _tell(job: Job) -> list[str]:
    """Sets the variables, and returns the command with its placeholders filled in."""
    places = {"model": job.model, "data": job.data, "output": job.output, "nodes": str(job.nodes)}
    places["ranks"] = str(job.ranks_per_node)
    variables = places | {"args": json.dumps(job.args), "device": job.device}
    variables |= {"lora": json.dumps(job.lora), "holdout": job.holdout}
    if job.save_step:
        variables["save_step"] = str(job.save_step)
    if job.length:
        variables["length"] = str(job.length)
    if job.resume_from:
        variables["resume"] = job.resume_from
    os.environ.update({f"TRAIN_ACCEPTANCE_{name.upper()}": value for name, value in variables.items()})
    if (
        job.starts_ranks and job.nodes == 1
    ):  # Otherwise two runs on one host would both take torchrun's usual port.
        os.environ.update(dict.fromkeys(("MASTER_PORT", "PET_MASTER_PORT"), _free_port()))
    if any("{dataset_dir}" in word for word in job.script):
        places["dataset_dir"] = write_dataset(job)
    if any("{data_folder}" in word for word in job.script):
        folder = job.rank_file("rows")
        folder.mkdir()
        _write_for_load_dataset(job, folder / "train.jsonl")
        places["data_folder"] = str(folder)
    filled = (re.sub(r"\{(\w+)\}", lambda found: places.get(found[1], found[0]), word) for word in job.script)
    command = []
    for word in filled:
        command += _as_options(job.args) if word == "{args}" else [word]
    return command


def launch(job: Job) -> None:
    """In the place of this process."""
    words = _tell(job)
    follow(job)
    words = [sys.executable, *words] if words[0] == "-m" or words[0] == job.script_file else words
    if not shutil.which(words[0]):
        raise FileNotFoundError(
            f"{words[0]} is neither a file beside the config, nor a command of the environment"
        )
    os.execvp(words[0], words)


def train(job: Job) -> None:
    if job.is_a_command:
        launch(job)
    first, *words = job.followed or _tell(job)
    follow(job)
    sys.path.append(str(Path(__file__).parents[1] / "for_scripts"))
    if first == "-m":
        if words[0] == "deepspeed.launcher.launch":
            start_again_as_launcher(job)
        sys.argv = words
        runpy.run_module(words[0], run_name="__main__", alter_sys=True)
        return
    sys.argv = [first, *words]
    folder = str(Path(first).absolute().parent)
    # Last, not first as Python would have it: a checkout beside the script must not shadow the wheel.
    sys.path.append(folder)
    runpy.run_path(first, run_name="__main__")
