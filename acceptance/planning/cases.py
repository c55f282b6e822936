"""Turns a case of the config into its plan. Nothing here needs a model, the network or torch."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from acceptance.contracts.base import digest_of
from acceptance.contracts.config import Case, Overfit, Policy, Training
from acceptance.contracts.plan import CasePlan, DataFacts, Settings
from acceptance.errors import UsageError, all_of
from acceptance.planning.arguments import lora_arguments, trainer_arguments
from acceptance.planning.case_rows import (
    BUILTIN,
    Rows,
    builtin_holdout,
    row_count,
    rows_of_file,
    training_rows,
)
from acceptance.planning.config_file import ConfigFile
from acceptance.planning.data_file import MAX_BYTES, as_json_lines
from acceptance.planning.labelled_forms import is_labelled, numbered
from acceptance.planning.named_files import (
    command_of,
    functions_of,
    texts_in,
    texts_with_modules,
    with_files_read,
)
from acceptance.planning.pair_forms import is_pair
from acceptance.planning.row_forms import Row
from acceptance.planning.twins import ensure_equivalent
from acceptance.planning.yaml_file import read_text
from acceptance.recipes import expect, recipe_named
from acceptance.recipes._images import has_tiny_tower
from acceptance.recipes._mentions import mentions_in
from acceptance.recipes._objectives import set_by_the_script
from acceptance.recipes._recipe import Vocabulary
from acceptance.redaction import for_the_record, without_credentials

MOST_ROWS = 1_000_000
"""Of all the cases that are planned together."""


def recorded(settings: Settings) -> Settings:
    """As today's evidence holds them. That of earlier releases had more values in the clear."""
    return Settings.model_validate(for_the_record(settings.model_dump(mode="json")))


@dataclass(frozen=True)
class PlannedCase:
    """A case with its files read. `case`, `args` and `accelerate` may hold credentials; `settings` never."""

    name: str
    case: Case
    settings: Settings
    args: dict[str, Any]
    lora: dict[str, Any]
    accelerate: dict[str, Any] | None
    script: Path | None
    rows: list[Row]
    holdout: list[Row]
    command: list[str] = field(default_factory=list)
    """The case's `script`, with the full path of each file that it names."""
    named_files: list[Path] = field(default_factory=list)
    functions: dict[str, str] = field(default_factory=dict)
    """Each FILE:NAME of the case, with the file's full path."""
    notes: list[str] = field(default_factory=list)
    """What the user should know of how the case was read."""
    has_own_dataset: bool = False
    """Whether `rows` are those that the trainer reads from its own dataset."""

    def as_json_lines(self, rows: list[Row], *, is_training: bool) -> str:
        """A user's prompts keep their own columns, which are the reward's."""
        are_the_users = is_training and self.case.data not in BUILTIN
        return as_json_lines(rows, as_they_are=self.case.trains_on_rollouts and are_the_users)

    @property
    def optional_modules(self) -> list[str]:
        return recipe_named(self.case.recipe).optional_modules(self.case)

    @property
    def needs_pillow(self) -> bool:
        return self.settings.has_images or has_tiny_tower(self.case.model)

    @property
    def vocabularies(self) -> list[Vocabulary]:
        return recipe_named(self.case.recipe).vocabularies(self.case)

    @property
    def has_pairs(self) -> bool:
        return bool(self.rows) and is_pair(self.rows[0])

    @property
    def evaluation_rows(self) -> list[Row]:
        return self.holdout or builtin_holdout(self.case, self.rows)

    @property
    def policy(self) -> Policy:
        return Policy.model_construct(**{key: getattr(self.case, key) for key in Policy.model_fields})

    @property
    def words(self) -> list[str]:
        """Of the script's command or the server's, as the config has them."""
        return (self.case.serve.command if self.case.serve else self.case.script) or []

    @property
    def possible_paths(self) -> set[str]:
        """Each text by which the case may name a file."""
        return set(texts_in([self.words, self.case.args, self.case.environment.env]))

    @property
    def own_text(self) -> str:
        """The command, the arguments, the files that the command names, and the modules beside the script."""
        stated = [" ".join(self.case.script or ()), json.dumps(self.case.args), json.dumps(self.case.lora)]
        return "\n".join([*stated, *texts_with_modules(self.named_files)]) + "\n"

    @property
    def global_batch(self) -> int:
        return recipe_named(self.case.recipe).batch(self.args)[0] * self.settings.data_parallel

    def plan(self, environment: str, rerun: str) -> CasePlan:
        known: dict[str, Any] = {
            "args": for_the_record(self.args),
            "lora": self.lora,
            "data": self.data_facts(),
        }
        return CasePlan(
            name=self.name,
            settings=self.settings,
            policy=self.policy,
            environment=environment,
            rerun=rerun,
            mentions=mentions_in(self.own_text) if self.command else [],
            **known,
        )

    @property
    def for_the_probe(self) -> dict[str, Any]:
        script = {"script": self.command, "script_file": self.script and str(self.script)}
        recipe = recipe_named(self.case.recipe)
        rewards = [self.functions[entry] for entry in self.case.reward]
        own = {
            "stated_clip": recipe.stated_clip(self.case),
            "rewards": (rewards or ["built-in"]) if self.settings.trains_on_rollouts else [],
            "reference_loss": self.functions.get(self.case.reference_loss or ""),
            "partition_all": recipe.partitions_all(self.settings),
        }
        return {"recipe": self.case.recipe, "args": self.args, "lora": self.lora} | script | own

    def for_overfit(self, overfit: Overfit) -> dict[str, Any]:
        return recipe_named(self.case.recipe).for_overfit(self.args, overfit)

    def for_timing(self, steps: int) -> tuple[dict[str, Any], int]:
        """The arguments for that many steps, and the rows that they take."""
        recipe = recipe_named(self.case.recipe)
        return recipe.for_timing(self.args, steps), self.global_batch * recipe.batch(self.args)[1] * steps

    def data_facts(self) -> DataFacts:
        first: dict[str, int] = {}
        copies = Counter(first.setdefault(json.dumps(row), at) for at, row in enumerate(self.rows))
        forms = [] if self.settings.trains_on_rollouts else self.rows
        return DataFacts(
            sha256=hashlib.sha256(self.as_json_lines(self.rows, is_training=True).encode()).hexdigest(),
            rows=len(self.rows),
            copies={index: count for index, count in copies.items() if count > 1},
            holdout_rows=len(self.holdout),
            text=bool(forms) and all("text" in row for row in forms),
            labelled=any(map(is_labelled, forms)),
            own_dataset=self.has_own_dataset,
        )


def _digest(planned: PlannedCase) -> str:
    return digest_of(planned.settings.model_dump(mode="json", exclude_defaults=True))


def _holdout(name: str, case: Case, config: ConfigFile, rows: list[Row]) -> Rows:
    if case.holdout and case.holdout.data:
        own = rows_of_file(case, case.holdout.data, config)
        if any("images" in row for row in own.rows):
            raise UsageError(f"cases.{name}.holdout: held-out rows cannot have images.", "Use rows of text.")
        return own
    if case.holdout and case.data not in BUILTIN:
        raise UsageError(f"cases.{name}.holdout: own data needs its own held-out rows.", "Set 'data' there.")
    return Rows(builtin_holdout(case, rows) if case.holdout else [])


def _planned(name: str, case: Case, config: ConfigFile) -> PlannedCase:
    case = with_files_read(name, case, config)
    args, accelerate = (
        trainer_arguments(name, case),
        case.accelerate if isinstance(case.accelerate, dict) else None,
    )
    training = training_rows(name, case, config, args)
    held_out = _holdout(name, case, config, training.rows)
    rows, holdout = training.rows, held_out.rows
    files = {} if case.data in BUILTIN else {"data": digest_of(rows)}
    if case.holdout and case.holdout.data:
        files["holdout"] = digest_of(holdout)
    if not case.trains_on_rollouts:
        rows, holdout = numbered(rows, rows + holdout), numbered(holdout, rows + holdout)
    command, named = command_of(case.script or [], config)
    if case.trains_on_rollouts:
        own = set_by_the_script(case, "\n".join(texts_with_modules(named.values())))
        args = {key: value for key, value in args.items() if key not in own}
    functions = functions_of(name, case, config)
    named |= {f"function:{entry.rpartition(':')[0]}": path for entry, path in functions.items()}
    files |= {
        key: digest_of(read_text(path, "script", MAX_BYTES).splitlines()) for key, path in named.items()
    }
    if case.serve and (trainer := case.serve.adapter):
        files["adapter"] = _digest(_planned(trainer, config.config.cases[trainer], config))
    for twin in case.twins:
        other = _planned(twin, config.config.cases[twin], config)
        ensure_equivalent(name, twin, config, rows, other.rows)
        files[f"same-as {twin}"] = _digest(other)
    stated = case.model_dump(mode="json", include=set(Training.model_fields))
    derived = {"files": files, "has-images": any(row.get("images") for row in rows)}
    settings = Settings.model_validate(without_credentials(stated) | derived)
    trained = set(map(json.dumps, rows)) if holdout and expect(settings).evaluates_holdout else set()
    for number in (number for number, row in enumerate(holdout, 1) if json.dumps(row) in trained):
        raise UsageError(f"cases.{name}.holdout: row {number} is also a training row.", "Remove it from one.")
    return PlannedCase(
        name,
        case,
        settings,
        args,
        lora_arguments(case),
        accelerate,
        named.get("script"),
        rows,
        holdout,
        command,
        list(dict.fromkeys(named.values())),
        {entry: f"{path}:{entry.rpartition(':')[2]}" for entry, path in functions.items()},
        [*config.changes.get(name, ()), *training.notes, *held_out.notes],
        training.is_trainers_own,
    )


def plan_case(name: str, case: Case, config: ConfigFile) -> PlannedCase:
    planned = _planned(name, case, config)
    return replace(planned, settings=recorded(planned.settings))


def _ensure_few_rows(rows: int) -> None:
    if rows > MOST_ROWS:
        raise UsageError(
            f"The cases have more than {MOST_ROWS:,} rows together.",
            "Set 'rows' in them, or choose some with --case.",
        )


def plan_cases(cases: Mapping[str, Case], config: ConfigFile) -> dict[str, PlannedCase]:
    """Raises one UsageError for all that is wrong with them. Their rows are counted before any is made."""
    errors, counts = {}, {}
    for name, case in cases.items():
        try:
            counts[name] = row_count(name, with_files_read(name, case, config), config)
        except UsageError as error:
            errors[name] = error
        _ensure_few_rows(sum(counts.values()))
    planned = {}
    for name in counts:
        try:
            planned[name] = plan_case(name, cases[name], config)
        except UsageError as error:
            errors[name] = error
    if errors:
        raise all_of(errors[name] for name in cases if name in errors)
    return planned


def notes_of(cases: Iterable[PlannedCase], config: ConfigFile) -> list[str]:
    return list(dict.fromkeys([*config.refusals, *(note for planned in cases for note in planned.notes)]))
