"""Turns a case with `args-from` into ordinary cases, one for each of the trainer's own config files."""

import glob
import os
import re
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from acceptance.contracts.config import Case
from acceptance.errors import UsageError
from acceptance.planning.args_from import cutting, factory, swift, trl
from acceptance.planning.args_from.draft import Draft, Trainer
from acceptance.planning.data_file import DataFiles
from acceptance.planning.validation import describe_all
from acceptance.planning.yaml_file import read_json, read_yaml
from acceptance.recipes import recipe_named

_TRAINERS = (factory.TRAINER, trl.TRAINER, swift.TRAINER)
_NAME_LENGTH = 100


def _trainer_of(draft: Draft) -> Trainer:
    """The one that the case names, or else the one whose keys the file has."""
    for trainer in _TRAINERS:
        if trainer.is_named_by(draft):
            return trainer
    if draft.command or draft.case.get("recipe", "script") != "script":
        return Trainer()
    for trainer in (trainer for trainer in _TRAINERS if trainer.wrote(draft.args)):
        return trainer
    raise UsageError(
        "It is no training config of LLaMA-Factory, TRL or ms-swift.", "If it is, set 'recipe' or 'script'."
    )


def _ensure_judgeable(name: str, keys: dict[str, Any], draft: Draft) -> None:
    """The case's own keys are judged with the config. Only what the file brings can refuse it."""
    try:
        case = Case.model_validate(keys | {"environment": draft.environment})
    except ValidationError as error:
        if all(one["loc"][:1] in (("args",), ("lora",), ("model",), ("rows",)) for one in error.errors()):
            raise UsageError(describe_all(error)[0]) from None
        return
    try:
        recipe_named(case.recipe).validate(name, case)
    except UsageError as error:
        problem = re.sub(rf"^cases\.{re.escape(name)}[.:] ?", "", error.problem)
        raise UsageError(f"With its settings, {problem}", error.fix) from None


class Importer:
    def __init__(self, folder: Path, environment: Any) -> None:
        """`folder` is the config's, and `environment` the one that its cases share."""
        self.files = DataFiles()
        self.changes: dict[str, list[str]] = {}
        self.refusals: list[str] = []
        self._folder = folder
        self._environment = environment if isinstance(environment, dict) else {}

    def _draft(self, file: str, case: dict[str, Any]) -> Draft:
        path = self._folder / file
        read = read_json if path.suffix.lower() == ".json" else read_yaml
        return Draft(self._folder, path, read(path, "trainer's config"), case, self._environment, self.files)

    def _case(self, name: str, file: str, draft: Draft) -> dict[str, Any]:
        trainer = _trainer_of(draft)
        trainer.ensure_supported(draft)
        cutting.ensure_supported(draft)
        trainer.put_in_model(draft)
        trainer.set_up(draft)
        cutting.cut(draft)
        trainer.put_in_data(draft)
        keys = draft.as_case() | {"args-from": file}
        _ensure_judgeable(name, keys, draft)
        self.changes[name] = [f"cases.{name}: from {file}. {draft.summary()}"]
        return keys

    def _of_glob(self, name: str, pattern: str, case: dict[str, Any]) -> list[tuple[str, Any]]:
        """A file that cannot be parsed is an error, and one that cannot be judged is left out by name."""
        found = sorted(glob.glob(pattern, root_dir=self._folder, recursive=True))  # noqa: PTH207
        files = [file for file in found if (self._folder / file).is_file()]
        if not files:
            raise UsageError(f"{pattern} matches no file in {self._folder}.", "Correct the pattern.")
        fixed = re.split(r"[*?\[]", pattern)[0].rpartition("/")[0]
        cases, refusals = [], []
        for file in files:
            own = os.path.splitext(file.removeprefix(fixed))[0]  # noqa: PTH122
            full_name = "-".join([name, *re.findall(r"[A-Za-z0-9._]+", own)])[:_NAME_LENGTH]
            draft = self._draft(file, case)
            try:
                cases.append((full_name, self._case(full_name, file, draft)))
            except UsageError as error:
                refusals.append(f"cases.{name}: {file} is refused, and gets no case. {error}")
        if not cases:
            raise UsageError("\n  ".join(["each of its files is refused.", *refusals]))
        self.refusals += refusals
        return cases

    def cases(self, name: str, case: Any) -> list[tuple[str, Any]]:
        """Raises UsageError."""
        given = case.get("args-from") if isinstance(case, dict) else None
        if not (
            isinstance(given, str) and all(isinstance(case.get(key, {}), dict) for key in Draft.SECTIONS)
        ):
            return [(name, case)]
        file = os.path.expanduser(given)  # noqa: PTH111
        try:
            if re.search(r"[*?\[]", file) and not (self._folder / file).is_file():
                return self._of_glob(name, file, case)
            draft = self._draft(file, case)
        except UsageError as error:
            raise UsageError(f"cases.{name}.args-from: {error.problem}", error.fix) from None
        try:
            return [(name, self._case(name, file, draft))]
        except UsageError as error:
            raise UsageError(
                f"cases.{name}.args-from: {file} is refused. {error.problem}", error.fix
            ) from None
