"""The files of settings and the scripts that a case names."""

import os
import re
import symtable
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from acceptance.contracts.config import Case
from acceptance.errors import UsageError
from acceptance.planning.config_file import ConfigFile
from acceptance.planning.yaml_file import MAX_BYTES, read_json, read_text, read_yaml
from acceptance.recipes import recipe_named
from acceptance.recipes._deepspeed import FILE_KEY
from acceptance.recipes._hugging_face import with_full_state

_OBSERVED = (None, "NO", "MULTI_CPU", "MULTI_GPU", "FSDP", "DEEPSPEED")
_OF_SETTINGS = (".py", ".sh", ".yml", ".yaml", ".json", ".toml", ".jinja")
_IMPORT = re.compile(r"(?m)^\s*(?:from\s+(\w+)\s+import|import\s+([\w, ]+))")


def _json(place: str, given: Any, config: ConfigFile) -> dict[str, Any]:
    if isinstance(given, str):
        return read_json(config.locate(given), "JSON file")
    if not isinstance(given, dict):
        raise UsageError(f"{place} holds no keys.", "Give a mapping, or the name of a JSON file with one.")
    return given


def _accelerate(place: str, case: Case, config: ConfigFile) -> dict[str, Any] | None:
    given = case.accelerate
    settings: Any = read_yaml(config.locate(given), "accelerate config") if isinstance(given, str) else given
    if settings is None:
        return None
    if (kind := settings.get("distributed_type")) not in _OBSERVED:
        raise UsageError(f"{place}: the probe cannot observe {kind}.", "Use MULTI_GPU, FSDP or DEEPSPEED.")
    if kind == "FSDP":
        return {**settings, "fsdp_config": with_full_state(place, case, settings.get("fsdp_config"))}
    if kind == "DEEPSPEED":
        own = _json(f"{place}.deepspeed_config", settings.get("deepspeed_config", {}), config)
        named = {FILE_KEY: _json(f"{place}.{FILE_KEY}", own[FILE_KEY], config)} if own.get(FILE_KEY) else {}
        return {**settings, "deepspeed_config": own | named}
    return dict(settings)


def with_files_read(name: str, case: Case, config: ConfigFile) -> Case:
    """Each file's content stands in the place of its name, so that the gate sees a change to it."""
    named = (key for key in recipe_named(case.recipe).files if case.args.get(key))
    args = case.args | {key: _json(f"cases.{name}.args.{key}", case.args[key], config) for key in named}
    return case.model_copy(
        update={"args": args, "accelerate": _accelerate(f"cases.{name}.accelerate", case, config)}
    )


def command_of(words: list[str], config: ConfigFile) -> tuple[list[str], dict[str, Path]]:
    """With full paths, and the files by their keys in the settings. A file's arguments stay as they are."""
    if not words:
        return [], {}
    first = config.locate(words[0])
    if "/" in words[0] or words[0].endswith(".py") or os.path.isfile(first):  # noqa: PTH113
        return [str(first), *words[1:]], {"script": first}
    if words == ["-m"]:
        raise UsageError("'script' has no module after -m.", "Name one, like -m trl.scripts.sft.")
    command, files = words[:1], {}
    for word in words[1:]:
        option, sign, value = word.rpartition("=")
        if value.endswith(_OF_SETTINGS) and os.path.isfile(path := config.locate(value)):  # noqa: PTH113
            files[f"script:{value}"], value = path, str(path)
        command.append(option + sign + value)
    return command, files


def _names_in(path: Path) -> set[str]:
    try:
        source = read_text(path, "Python file", MAX_BYTES)
        table = symtable.symtable(source, str(path), "exec")
    except (SyntaxError, ValueError):
        return set()  # The job's Python may be a newer one, and says what is wrong.
    return set() if "import *" in source else {"__name__", *table.get_identifiers()}


def functions_of(name: str, case: Case, config: ConfigFile) -> dict[str, Path]:
    """Returns the file of each FILE:NAME that the case has."""
    files = {}
    for key, entries in (("reward", case.reward), ("reference-loss", filter(None, [case.reference_loss]))):
        for entry in entries:
            file, _, function = entry.rpartition(":")
            files[entry] = config.locate(file)
            defined = _names_in(files[entry])
            if defined and function not in defined:
                raise UsageError(
                    f"cases.{name}.{key}: {file} has no {function!r}.",
                    "Define the function at the top level of that file, or correct its name.",
                )
    return files


def texts_in(value: Any) -> Iterator[str]:
    """Each text in a JSON value, and what follows the sign in `name=value`."""
    if isinstance(value, str):
        yield value
        yield value.rpartition("=")[2]
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from texts_in(item)


def texts_with_modules(paths: Iterable[Path]) -> list[str]:
    """The files' texts, and those of the single-file modules beside them that they import, however deep."""
    pending, texts = list(paths), {}
    while pending:
        path = pending.pop()
        if path in texts or not path.is_file():
            continue
        texts[path] = path.read_text(encoding="utf-8", errors="replace")
        for source, listed in _IMPORT.findall(texts[path]):
            pending += [path.with_name(f"{name}.py") for name in re.findall(r"\w+", source or listed)]
    return list(texts.values())
