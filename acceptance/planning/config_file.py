"""Loads acceptance.yml."""

import difflib
import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from acceptance.checks.catalog import DECLARED
from acceptance.contracts.config import Case, Config, Environment, Holdout, Overfit
from acceptance.contracts.fields import unknown_name
from acceptance.contracts.performance import Baseline, Budgets, Perf
from acceptance.errors import UsageError
from acceptance.planning.data_file import Data, Form, read_data
from acceptance.planning.matrix import expanded
from acceptance.planning.validation import environment_problems, problems
from acceptance.planning.yaml_file import read_yaml

DEFAULT_PATH = Path("acceptance.yml")
_OPT_INS: dict[str, Any] = {"overfit": Overfit, "holdout": Holdout, "baseline": Baseline, "perf": Perf}


@dataclass(frozen=True)
class ConfigFile:
    path: Path
    config: Config
    quick_start: tuple[str, ...] = ()
    """The options that stand in for a file."""
    added_case: str | None = None
    """The case that was made for a model which the file does not list."""
    data_files: dict[tuple[Path, Form], Data] = field(default_factory=dict, compare=False)
    """Those that have been read, for all cases."""

    def locate(self, name: str) -> Path:
        """Paths in a config are relative to the config."""
        return self.path.absolute().parent / os.path.expanduser(name)  # noqa: PTH111 - leaves an unknown ~name as it is

    def read_data(self, name: str, form: Form) -> Data:
        path = self.locate(name)
        if (path, form) not in self.data_files:
            self.data_files[path, form] = read_data(path, form)
        return self.data_files[path, form]

    def select(self, names: tuple[str, ...] = ()) -> dict[str, Case]:
        for name in names:
            if name not in self.config.cases:
                raise UsageError(f"--case: {unknown_name('case', name, self.config.cases)}")
        return {name: case for name, case in self.config.cases.items() if not names or name in names}

    def with_needed(self, names: tuple[str, ...]) -> dict[str, Case]:
        """The chosen cases, with those that train an adapter for one, and those that one is compared with."""
        chosen = self.select(names)
        needed = {twin for case in chosen.values() for twin in case.twins}
        needed |= {case.serve.adapter for case in chosen.values() if case.serve and case.serve.adapter}
        return chosen if needed <= chosen.keys() else self.with_needed((*chosen, *needed))

    def narrow(self, names: tuple[str, ...], model: str | None) -> tuple[str, ...]:
        """The names of the chosen cases that train this model, or that are named after it."""
        if not model or self.quick_start:
            return names
        cases = self.select(names)
        if chosen := tuple(name for name, case in cases.items() if model in (name, case.model)):
            return chosen
        known = dict.fromkeys([*(case.model for case in cases.values()), *cases])
        raise UsageError(f"{self.path}: {unknown_name('model', model, known)}")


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
    wanted = {DECLARED[name].opt_in for name in case.require if name in DECLARED}
    wanted |= {"baseline"} if case.budgets.limit_drift or case.baseline else set()
    wanted |= {"perf"} if "baseline" in wanted or case.budgets != Budgets() else set()
    update |= {
        key: getattr(case, key) or kind.model_validate({}) for key, kind in _OPT_INS.items() if key in wanted
    }
    if (baseline := update.get("baseline")) and case.pins and not baseline.releases:
        update["baseline"] = Baseline(releases=case.pins)
    return case.model_copy(update=update)


def _validated(data: Any, source: object) -> Config:
    try:
        config = Config.model_validate(expanded(data))
    except ValidationError as error:
        raise UsageError(f"{source}: {describe_invalid(error)}") from None
    except ValueError as error:
        raise UsageError(f"{source}: {error}") from None
    for name, case in config.cases.items():
        for problem in problems(case):
            raise UsageError(f"{source}: cases.{name}: {problem}")
    config.cases = {name: _completed(case, config.environment) for name, case in config.cases.items()}
    for name, case in config.cases.items():
        for problem in environment_problems(case.environment):
            raise UsageError(f"{source}: cases.{name}: {problem}")
    return config


def load_config(path: Path) -> ConfigFile:
    return ConfigFile(path, _validated(read_yaml(path, "config"), path))


def _case_name(model: str) -> str:
    return "-".join(re.findall(r"[A-Za-z0-9][A-Za-z0-9._]*", model))[-100:].lstrip("._-") or "model"


def _with_model(file: ConfigFile, model: str) -> ConfigFile:
    """A model that the config does not list gets a case like the first one that trains."""
    cases = file.config.cases
    known = dict.fromkeys([*(case.model for case in cases.values()), *cases])
    if model in known:
        return file
    names_a_model = "/" in model or model.startswith("tiny:") or file.locate(model).is_dir()
    pattern = next((case for case in cases.values() if not case.serve), None)
    if pattern is None or (not names_a_model and difflib.get_close_matches(model, known)):
        raise UsageError(f"{file.path}: {unknown_name('model', model, known)}")
    name = _case_name(model)
    while name in cases:
        name = f"other-{name}"[:100]
    releases = [word for word in pattern.same_as or () if word not in pattern.twins]
    own = {
        "model": model,
        "same_as": releases or (None if pattern.twins else pattern.same_as),
        "require": [check for check in pattern.require if check != "same.case"],
    }
    config = file.config.model_copy(update={"cases": cases | {name: pattern.model_copy(update=own)}})
    return replace(file, config=config, added_case=name)


def choose_config(path: Path | None, model: str | None = None, **keys: str | int | None) -> ConfigFile:
    """The file, or one case that is made of `model` and `keys`."""
    given = {key: value for key, value in keys.items() if value is not None}
    if given and (path or not model):
        raise UsageError(
            f"'{next(iter(given))}' belongs to a quick start, which has a model and no config.",
            "Set it in the config's case instead.",
        )
    if not model:
        return load_config(path or DEFAULT_PATH)
    if path:
        return _with_model(load_config(path), model)
    name = _case_name(model)
    case = {"model": model} | given
    words = tuple(word for key, value in case.items() for word in (f"--{key}", str(value)))
    return ConfigFile(DEFAULT_PATH, _validated({"cases": {name: case}}, "the quick start"), words)
