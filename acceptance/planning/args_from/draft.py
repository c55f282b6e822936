"""A case in the making, with a record of how it differs from its file."""

import json
import os
import re
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from acceptance.errors import UsageError
from acceptance.planning.data_file import DataFiles
from acceptance.recipes._recipe import Arguments
from acceptance.redaction import for_the_record

_TINY = {
    r"qwen3.?vl.*a\d+b": "qwen3_vl_moe",
    r"qwen3.?vl": "qwen3_vl",
    r"qwen2.5.?vl": "qwen2_5_vl",
    r"qwen2.?vl": "qwen2_vl",
    r"llava.?(next|v1\.6)": "llava_next",
    r"llava": "llava",
    r"gemma.?3(?!n|.1b|.270m)": "gemma3",
    r"qwen3.*a\d+b": "qwen3-moe",
    r"qwen3": "qwen3",
    r"qwen": "qwen2",
}
"""For `tiny:auto`, by the name of the file's model. Any other gets a Llama."""


def _shown(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def _change(key: str, old: Any, new: Any) -> str:
    before, after = (_shown(for_the_record({key: value})[key]) for value in (old, new))
    return f"{key} {before} to {after}"


class Draft:
    SECTIONS = ("args", "lora", "environment")

    def __init__(
        self,
        folder: Path,
        path: Path,
        stated: Arguments,
        case: dict[str, Any],
        shared_environment: dict[str, Any],
        files: DataFiles,
    ) -> None:
        self.path = path
        self.files = files
        self.case = dict(case)
        self.own: Arguments = case.get("args", {})
        """The case's arguments, which go over the file's and are never changed."""
        self.args = {key: value for key, value in stated.items() if value is not None} | self.own
        self._folder = folder
        self._shared_environment = shared_environment
        self._set_aside: list[str] = []
        self._changes = [
            _change(key, stated[key], value)
            for key, value in self.own.items()
            if stated.get(key, value) != value
        ]
        self._remarks: list[str] = []

    @property
    def environment(self) -> dict[str, Any]:
        return self._shared_environment | dict(self.case.get("environment", {}))

    @property
    def command(self) -> list[str]:
        script = self.case.get("script") or []
        with suppress(ValueError, TypeError):  # Reading the config will say what is wrong with it.
            return shlex.split(script) if isinstance(script, str) else list(map(str, script))
        return []

    @property
    def is_on_cpu(self) -> bool:
        return self.case.get("device") == "cpu"

    def count(self, key: str, usual: int) -> int:
        value = self.args.get(key, self.case.get(key))
        return value if type(value) is int and value > 0 else usual

    def set_aside(self, pattern: str) -> None:
        for key in [key for key in self.args if re.fullmatch(pattern, key) and key not in self.own]:
            del self.args[key]
            self._set_aside.append(key)

    def put(self, key: str, value: Any) -> None:
        if key in self.own or self.args.get(key) == value:
            return
        self._changes.append(_change(key, self.args.get(key, "unset"), value))
        self.args[key] = value

    def remark(self, sentence: str) -> None:
        self._remarks.append(sentence)

    def refuse(self, reasons: dict[str, str]) -> None:
        """Raises UsageError if a key that matches one of the patterns is switched on."""
        for pattern, reason in reasons.items():
            for key in (key for key, value in self.args.items() if value and re.fullmatch(pattern, key)):
                raise UsageError(f"With {key!r}, {reason}.")

    def need(self, key: str, package: str) -> None:
        """A trainer allows only some versions of such a package, so the config has to choose one."""
        environment = self.environment
        lines = str([environment.get("requirements"), environment.get("install")])
        names = {str(canonicalize_name(name)) for name in re.findall(r"[A-Za-z][\w.-]*", lines)}
        if self.args.get(key) and package not in names and not environment.get("inherit"):
            raise UsageError(f"{key!r} needs {package}.", "Add it to environment.requirements.")

    def find(self, name: str) -> Path | None:
        """A trainer's paths are relative to where it starts: the config's folder, or one above the file."""
        return next(
            (root / name for root in (self._folder, *self.path.parents) if (root / name).exists()), None
        )

    def relative(self, path: Path) -> str:
        return os.path.relpath(path, self._folder)

    def add_to_environment(self, key: str, more: Any) -> None:
        present = self.environment.get(key) or type(more)()
        if isinstance(more, dict):
            joined = more | present if isinstance(present, dict) else present
        else:
            listed = present if isinstance(present, list) else [present]
            joined = [*listed, *(one for one in more if one not in listed)]
        self.case["environment"] = self.case.get("environment", {}) | {key: joined}

    def put_in_model(self, key: str) -> None:
        named = self.args.get(key)
        model = self.case.get("model", named)
        if not isinstance(model, str):
            raise UsageError(f"It has no {key!r}.", "Set 'model' in the case.")
        if model == "tiny:auto":
            families = (family for pattern, family in _TINY.items() if re.search(pattern, str(named).lower()))
            model = f"tiny:{next(families, 'llama')}"
        elif model == named and (folder := self.find(model)):
            model = self.relative(folder)
        self.case["model"] = model
        if key not in self.own:
            self.args.pop(key, None)
        if named not in (None, model):
            self._changes.append(_change(key, named, model))
            self.set_aside(r"model_revision")
        if model.startswith("tiny:") and "/" not in model:
            self.set_aside(r"trust_remote_code")

    def as_case(self) -> dict[str, Any]:
        return self.case | {"args": self.args}

    def summary(self) -> str:
        lists = {"Set aside": sorted(self._set_aside), "Changed": self._changes}
        parts = [f"{title}: {', '.join(items)}." for title, items in lists.items() if items]
        return " ".join([*parts, *self._remarks])


class Trainer:
    """One that takes the names of transformers' TrainingArguments, and of which no more is known."""

    def is_named_by(self, draft: Draft) -> bool:
        return False

    def wrote(self, args: Arguments) -> bool:
        """Tells whether a file has this trainer's keys."""
        return False

    def ensure_supported(self, draft: Draft) -> None:
        """Raises UsageError for what cannot be judged."""

    def put_in_model(self, draft: Draft) -> None:
        draft.put_in_model("model_name_or_path")

    def set_up(self, draft: Draft) -> None:
        """Gives the case the keys that follow from the file."""

    def put_in_data(self, draft: Draft) -> None:
        """The run has been cut by now."""
