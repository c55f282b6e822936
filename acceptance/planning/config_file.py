"""Loads acceptance.yml."""

import difflib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from acceptance.checks.catalog import DECLARED
from acceptance.contracts.config import Case, Config, Environment, Holdout, Overfit
from acceptance.contracts.fields import unknown_name
from acceptance.contracts.performance import Baseline, Budgets, Perf
from acceptance.errors import UsageError, all_of
from acceptance.planning.args_from import Importer
from acceptance.planning.data_file import DataFiles
from acceptance.planning.matrix import expanded
from acceptance.planning.validation import describe_all, environment_problems, problems
from acceptance.planning.yaml_file import read_yaml

DEFAULT_PATH = Path("acceptance.yml")
MOST_CASES = 1000
_OPT_INS: dict[str, Any] = {"overfit": Overfit, "holdout": Holdout, "baseline": Baseline, "perf": Perf}


@dataclass(frozen=True)
class ConfigFile:
    path: Path
    config: Config
    quick_start: tuple[str, ...] = ()
    """The options that stand in for a file."""
    added_case: str | None = None
    """The case that was made for a model which the file does not list."""
    files: DataFiles = field(default_factory=DataFiles, compare=False)
    changes: dict[str, list[str]] = field(default_factory=dict)
    """For each case that has `args-from`: how it differs from its file."""
    refusals: list[str] = field(default_factory=list)
    """For each file that a glob finds and that gets no case: why."""

    def locate(self, name: str) -> Path:
        """Paths in a config are relative to the config."""
        return self.path.absolute().parent / os.path.expanduser(name)  # noqa: PTH111 - leaves an unknown ~name as it is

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


class ConfigError(UsageError):
    """All that is wrong with a config. `rest` has the cases that are not concerned, if those can be told."""

    def __init__(self, errors: list[UsageError], rest: ConfigFile | None) -> None:
        super().__init__(str(all_of(errors)))
        self.parts = tuple(errors)
        self.rest = rest


class _TooLargeError(UsageError):
    pass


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


def _written_out(data: Any, importer: Importer, errors: list[str]) -> dict[str, Any]:
    """Returns the cases, with one for each combination of a matrix, and for each file of a glob."""
    cases: dict[str, Any] = {}
    for name, case in data["cases"].items():
        try:
            for full_name, keys in (one for pair in expanded(name, case) for one in importer.cases(*pair)):
                if full_name in cases:
                    raise ValueError(f"cases.{name}: two cases are named {full_name}. Rename or remove one.")
                if len(cases) == MOST_CASES:
                    raise _TooLargeError(f"The config has more than {MOST_CASES:,} cases.", "Split it.")
                cases[full_name] = keys
        except _TooLargeError:
            raise
        except (ValueError, UsageError) as error:
            errors.append(str(error))
    return cases


def _case_errors(config: Config) -> Iterator[tuple[str, str]]:
    for name, case in config.cases.items():
        environment = _completed(case, config.environment).environment
        for problem in (*problems(case), *environment_problems(environment)):
            yield name, f"cases.{name}: {problem}"


def _sound_part(data: Any, errors: list[str]) -> Config | None:
    """Returns the config without the cases that have errors, which are added to `errors`."""
    try:
        config = Config.model_validate(data)
    except ValidationError as error:
        errors += describe_all(error)
        places = [one["loc"] for one in error.errors()]
        if not all(len(place) > 1 and place[0] == "cases" for place in places):
            return None
        unsound = {place[1] for place in places}
        rest = {name: case for name, case in data["cases"].items() if name not in unsound}
        # What is wrong only since a case is gone would mislead.
        names_none = all("same-as" not in case and "serve" not in case for case in rest.values())
        return _sound_part(data | {"cases": rest}, errors) if rest and names_none else None
    found = list(_case_errors(config))
    errors += [problem for _, problem in found]
    if found and any(case.twins or case.serve for case in config.cases.values()):
        return None
    sound = (item for item in config.cases.items() if item[0] not in dict(found))
    config.cases = {name: _completed(case, config.environment) for name, case in sound}
    return config


def _validated(data: Any, path: Path, source: object) -> ConfigFile:
    errors: list[str] = []
    importer = Importer(path.absolute().parent, data.get("environment"))
    if isinstance(data.get("cases"), dict):
        data = data | {"cases": _written_out(data, importer, errors)}
    config = _sound_part(data, errors) if data.get("cases") or not errors else None
    imported = (importer.files, importer.changes, importer.refusals)
    file = ConfigFile(path, config, (), None, *imported) if config else None
    if errors or file is None:
        raise ConfigError([UsageError(f"{source}: {error}") for error in errors], file)
    return file


def load_config(path: Path) -> ConfigFile:
    return _validated(read_yaml(path, "config"), path, path)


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
    return replace(_validated({"cases": {name: case}}, DEFAULT_PATH, "the quick start"), quick_start=words)
