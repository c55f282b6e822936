"""Turns a case of the config into its plan. Nothing here needs a model, the network or torch."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from acceptance.contracts.base import digest_of
from acceptance.contracts.config import Case, Overfit, Policy, Training
from acceptance.contracts.fields import unknown_name
from acceptance.contracts.plan import CasePlan, DataFacts, Settings
from acceptance.errors import UsageError
from acceptance.planning import builtin_data
from acceptance.planning.arguments import lora_arguments, trainer_arguments
from acceptance.planning.config_file import ConfigFile
from acceptance.planning.data_file import MAX_BYTES, Data, Form, as_json_lines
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
from acceptance.planning.twins import builtin_row_count, ensure_equivalent
from acceptance.planning.yaml_file import read_text
from acceptance.recipes import expect, recipe_named
from acceptance.recipes._mentions import mentions_in
from acceptance.recipes._objectives import set_by_the_script
from acceptance.recipes._recipe import Vocabulary
from acceptance.redaction import for_the_record, without_credentials

_BUILTIN = ("builtin", "builtin:unmasked")
# A tiny model has a token for each byte, and 2,048 positions. The rest is for the template.
_TINY_ROW_BYTES = 1800
_MOST_ROWS_IN_A_STEP = 10_000


def recorded(settings: Settings) -> Settings:
    """As today's evidence holds them. That of earlier releases had more values in the clear."""
    return Settings.model_validate(for_the_record(settings.model_dump(mode="json")))


def in_form_of(case: Case, rows: list[Row]) -> list[Row]:
    """Returns rows of the gate's own with what KTO or a trainer on rollouts reads."""
    if case.trains_on_rollouts:
        return builtin_data.as_prompts(rows)
    return builtin_data.as_feedback(rows) if recipe_named(case.recipe).objective(case) == "kto" else rows


def _builtin_holdout(case: Case, training: list[Row]) -> list[Row]:
    rows = builtin_data.holdout_rows()
    if classifier := recipe_named(case.recipe).takes_classes(case):
        return builtin_data.with_classes(len(rows), classifier, held_out=True)
    return builtin_data.as_pairs(rows) if training and is_pair(training[0]) else in_form_of(case, rows)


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

    def as_json_lines(self, rows: list[Row]) -> str:
        """A user's prompts keep their own columns, which are the reward's."""
        are_the_users = rows is self.rows and self.case.data not in _BUILTIN
        return as_json_lines(rows, as_they_are=self.case.trains_on_rollouts and are_the_users)

    @property
    def optional_modules(self) -> list[str]:
        return recipe_named(self.case.recipe).optional_modules(self.case)

    @property
    def vocabularies(self) -> list[Vocabulary]:
        return recipe_named(self.case.recipe).vocabularies(self.case)

    @property
    def has_pairs(self) -> bool:
        return bool(self.rows) and is_pair(self.rows[0])

    @property
    def evaluation_rows(self) -> list[Row]:
        return self.holdout or _builtin_holdout(self.case, self.rows)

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
            sha256=hashlib.sha256(self.as_json_lines(self.rows).encode()).hexdigest(),
            rows=len(self.rows),
            copies={index: count for index, count in copies.items() if count > 1},
            holdout_rows=len(self.holdout),
            text=bool(forms) and all("text" in row for row in forms),
            labelled=any(map(is_labelled, forms)),
        )


def _own_data(case: Case, name: str, config: ConfigFile) -> Data:
    recipe = recipe_named(case.recipe)
    limited = case.model.startswith("tiny:") and not recipe.cuts_rows(case)
    form = Form(_TINY_ROW_BYTES if limited else None, recipe.takes_classes(case), recipe.objective(case))
    return config.read_data(name, form)


def _unused_columns(case: Case, config: ConfigFile) -> list[str]:
    files = [None if case.data in _BUILTIN else case.data, case.holdout and case.holdout.data]
    return [
        f"{file}: training never sees the column(s) {', '.join(map(repr, columns))}."
        for file in files
        if file and (columns := _own_data(case, file, config).left_out)
    ]


def _own_rows(case: Case, name: str, config: ConfigFile) -> list[Row]:
    recipe, path = recipe_named(case.recipe), config.locate(name)
    rows = _own_data(case, name, config).rows
    if case.trains_on_rollouts:
        return rows
    if recipe.takes_pairs(case) is False and is_pair(rows[0]):
        problem = (
            f"{path} holds pairs of 'chosen' and 'rejected', and the case does not train on preferences."
        )
        raise UsageError(problem, "Set 'objective' to dpo, orpo, simpo or reward.")
    if recipe.takes_pairs(case) and not is_pair(rows[0]):
        raise UsageError(
            f"{path} holds no pairs, and the case trains on preferences.",
            "Give each row 'chosen' and 'rejected'.",
        )
    for number, row in enumerate(rows, 1):
        if refusal := recipe.refuses(case, row):
            raise UsageError(f"{path}, row {number}: {refusal[0]}", refusal[1])
    return rows


def _training_rows(name: str, case: Case, config: ConfigFile, args: dict[str, Any]) -> list[Row]:
    if case.serve:
        return []
    size, accumulation = recipe_named(case.recipe).batch(args)
    batch = size * (case.ranks // case.sequence_parallel)
    if batch * accumulation > _MOST_ROWS_IN_A_STEP:
        raise UsageError(
            f"cases.{name}.args: one step would take more than {_MOST_ROWS_IN_A_STEP:,} rows.",
            "Lower per_device_train_batch_size or gradient_accumulation_steps.",
        )
    if case.data in _BUILTIN:
        unmasked, chat = case.data == "builtin:unmasked", recipe_named(case.recipe).takes_chats(case)
        rows = builtin_data.training_rows(builtin_row_count(name, config), unmasked=unmasked, chat=chat)
        if classifier := recipe_named(case.recipe).takes_classes(case):
            return builtin_data.with_classes(len(rows), classifier)
        return (
            builtin_data.as_pairs(rows)
            if recipe_named(case.recipe).takes_pairs(case)
            else in_form_of(case, rows)
        )
    if case.data.startswith("builtin:"):
        raise UsageError(f"cases.{name}.data: {unknown_name('data', case.data, _BUILTIN)}")
    return _own_rows(case, case.data, config)


def _digest(planned: PlannedCase) -> str:
    return digest_of(planned.settings.model_dump(mode="json", exclude_defaults=True))


def _planned(name: str, case: Case, config: ConfigFile) -> PlannedCase:
    case = with_files_read(name, case, config)
    args, accelerate = (
        trainer_arguments(name, case),
        case.accelerate if isinstance(case.accelerate, dict) else None,
    )
    rows = _training_rows(name, case, config, args)
    files = {} if case.data in _BUILTIN else {"data": digest_of(rows)}
    holdout: list[Row] = []
    if case.holdout and case.holdout.data:
        holdout = _own_rows(case, case.holdout.data, config)
        files["holdout"] = digest_of(holdout)
    elif case.holdout:
        if case.data not in _BUILTIN:
            raise UsageError(
                f"cases.{name}.holdout: own data needs its own held-out rows.", "Set 'data' there."
            )
        holdout = _builtin_holdout(case, rows)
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
    settings = Settings.model_validate(without_credentials(stated) | {"files": files})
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
        _unused_columns(case, config),
    )


def plan_case(name: str, case: Case, config: ConfigFile) -> PlannedCase:
    planned = _planned(name, case, config)
    return replace(planned, settings=recorded(planned.settings))


def notes_of(cases: Iterable[PlannedCase]) -> list[str]:
    return list(dict.fromkeys(note for planned in cases for note in planned.notes))
