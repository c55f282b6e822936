"""Loads acceptance.yml."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from acceptance.contracts.config import Case, Config, Environment, Holdout, Overfit, unknown_name
from acceptance.errors import UsageError
from acceptance.planning.yaml_file import read_yaml


@dataclass(frozen=True)
class ConfigFile:
    path: Path
    config: Config

    def locate(self, name: str) -> Path:
        """Paths in a config are relative to the config."""
        return self.path.absolute().parent / os.path.expanduser(name)  # noqa: PTH111 - leaves an unknown ~name as it is

    def select(self, names: tuple[str, ...] = ()) -> dict[str, Case]:
        for name in names:
            if name not in self.config.cases:
                raise UsageError(f"--case: {unknown_name('case', name, self.config.cases)}")
        return {name: case for name, case in self.config.cases.items() if not names or name in names}


def describe_invalid(error: ValidationError) -> str:
    first = error.errors()[0]
    place = ".".join(str(part) for part in first["loc"] if "[" not in str(part))
    if first["type"] == "value_error":
        problem = str(first["ctx"]["error"])
    elif first["type"] == "missing":
        problem = "this key is required. Add it."
    elif first["type"] in ("model_type", "dict_type"):
        problem = "a mapping of keys to values is expected here."
    else:
        shown = "" if isinstance(first["input"], dict | list) else f", not {first['input']!r}"
        problem = f"{first['msg']}{shown}."
    return f"{place}: {problem}" if place else problem


def _completed(case: Case, shared: Environment) -> Case:
    """The case with the shared environment under its own, and required opt-in checks switched on."""
    own = {key: getattr(case.environment, key) for key in case.environment.model_fields_set}
    if "env.as-user" in case.require:
        own["as_user"] = True
    update: dict[str, Any] = {"environment": shared.model_copy(update=own)}
    if "loss.overfit" in case.require:
        update["overfit"] = case.overfit or Overfit.model_validate({})
    if "loss.holdout" in case.require:
        update["holdout"] = case.holdout or Holdout.model_validate({})
    return case.model_copy(update=update)


def load_config(path: Path) -> ConfigFile:
    try:
        config = Config.model_validate(read_yaml(path, "config"))
    except ValidationError as error:
        raise UsageError(f"{path}: {describe_invalid(error)}") from None
    config.cases = {name: _completed(case, config.environment) for name, case in config.cases.items()}
    return ConfigFile(path, config)
