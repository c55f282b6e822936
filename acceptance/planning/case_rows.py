"""The rows that a case trains on: built-in ones, a file's, or those of its trainer's own dataset."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from acceptance.contracts.config import Case
from acceptance.contracts.fields import unknown_name
from acceptance.errors import UsageError
from acceptance.planning import builtin_data
from acceptance.planning.arguments import trainer_arguments
from acceptance.planning.builtin_images import with_images
from acceptance.planning.config_file import ConfigFile
from acceptance.planning.data_file import Form
from acceptance.planning.factory_dataset import read_datasets
from acceptance.planning.pair_forms import is_pair
from acceptance.planning.row_forms import Row
from acceptance.planning.tiny import FAMILIES
from acceptance.planning.twins import builtin_row_count
from acceptance.recipes import recipe_named
from acceptance.recipes._images import tiny_family

BUILTIN = ("builtin", "builtin:unmasked", "builtin:text", "builtin:images")
# A tiny model has a token for each byte, and 2,048 positions. The rest is for the template.
_TINY_ROW_BYTES = 1800
_MOST_ROWS_IN_A_STEP = 10_000
_MOST_DOCUMENT_TOKENS = 20_000_000


@dataclass(frozen=True)
class Rows:
    rows: list[Row]
    notes: list[str] = field(default_factory=list)
    is_trainers_own: bool = False
    """Whether the trainer reads them from its own dataset, and not from the file that a job is given."""


def in_form_of(case: Case, rows: list[Row]) -> list[Row]:
    """Returns rows of the gate's own with what KTO or a trainer on rollouts reads."""
    if case.trains_on_rollouts:
        return builtin_data.as_prompts(rows)
    return builtin_data.as_feedback(rows) if recipe_named(case.recipe).objective(case) == "kto" else rows


def builtin_holdout(case: Case, training: list[Row]) -> list[Row]:
    rows = builtin_data.holdout_rows()
    if classifier := recipe_named(case.recipe).takes_classes(case):
        return builtin_data.with_classes(len(rows), classifier, held_out=True)
    if case.data in BUILTIN and training and "text" in training[0]:
        return builtin_data.held_out_documents(
            recipe_named(case.recipe).split_length(case), builtin_data.is_bytewise(case.model)
        )
    return builtin_data.as_pairs(rows) if training and is_pair(training[0]) else in_form_of(case, rows)


def _ensure_takes_images(case: Case, place: str) -> None:
    if tiny_family(case.model) in [family.replace("-", "_") for family in FAMILIES]:
        raise UsageError(f"{place} has images, and {case.model} takes none.", "Use tiny:llava, say.")
    if refusal := recipe_named(case.recipe).refuses_images(case):
        raise UsageError(f"{place} has images, and {refusal[0]}", refusal[1])


def _ensure_usable(case: Case, path: Path, rows: list[Row]) -> None:
    recipe = recipe_named(case.recipe)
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
    if any("images" in row for row in rows):
        _ensure_takes_images(case, str(path))
    for number, row in enumerate(rows, 1):
        if refusal := recipe.refuses(case, row):
            raise UsageError(f"{path}, row {number}: {refusal[0]}", refusal[1])


def rows_of_file(case: Case, name: str, config: ConfigFile, first: int | None = None) -> Rows:
    recipe, path = recipe_named(case.recipe), config.locate(name)
    limited = case.model.startswith("tiny:") and not (recipe.cuts_rows(case) or recipe.split_length(case))
    limit = _TINY_ROW_BYTES if limited else None
    data = config.files.read(path, Form(limit, recipe.takes_classes(case), recipe.objective(case), first))
    if not case.trains_on_rollouts:
        _ensure_usable(case, path, data.rows)
    columns = ", ".join(map(repr, data.left_out))
    return Rows(data.rows, [f"{name}: training never sees the column(s) {columns}."] if columns else [])


def _mounted(case: Case, name: str, config: ConfigFile) -> Path:
    """Returns where a path is, which a job names from its working directory."""
    for mount in case.environment.mounts:
        source, _, target = mount.removesuffix(":ro").removesuffix(":rw").partition(":")
        if Path(name).is_relative_to(target or source):
            return config.locate(source) / Path(name).relative_to(target or source)
    if not Path(name).is_absolute():
        raise UsageError(f"{name} is not under 'mounts'.")
    return Path(name)


def _trainers_own(name: str, case: Case, config: ConfigFile, args: dict[str, Any]) -> Rows:
    folder = str(args.get("dataset_dir"))
    try:
        places = (_mounted(case, str(place), config) for place in (folder, args.get("media_dir") or folder))
        datasets = read_datasets(args, next(places), next(places), config.files)
    except UsageError as error:
        return Rows([], [f"cases.{name}: the rows of its dataset are not judged. {error.problem}"])
    rows = [row for dataset in datasets for row in dataset]
    if any("images" in row for row in rows):
        _ensure_takes_images(case, f"cases.{name}: its dataset")
    return Rows(rows, is_trainers_own=True)


def _has_builtin_images(name: str, case: Case) -> bool:
    recipe = recipe_named(case.recipe)
    if case.data == "builtin:images":
        _ensure_takes_images(case, f"cases.{name}.data")
        return True
    return case.data == "builtin" and recipe.takes_images(case) and not recipe.refuses_images(case)


def _documents(name: str, case: Case, count: int) -> list[Row]:
    length = recipe_named(case.recipe).split_length(case)
    if (length or 0) * count > _MOST_DOCUMENT_TOKENS:
        raise UsageError(
            f"cases.{name}.args: an epoch would need more than {_MOST_DOCUMENT_TOKENS:,} tokens.",
            "Lower the length limit, the batch size or the accumulation.",
        )
    return builtin_data.documents(count, length, builtin_data.is_bytewise(case.model))


def _builtin_count(name: str, case: Case, config: ConfigFile, args: dict[str, Any]) -> int:
    size, accumulation = recipe_named(case.recipe).batch(args)
    if size * (case.ranks // case.sequence_parallel) * accumulation > _MOST_ROWS_IN_A_STEP:
        raise UsageError(
            f"cases.{name}.args: one step would take more than {_MOST_ROWS_IN_A_STEP:,} rows.",
            "Lower per_device_train_batch_size or gradient_accumulation_steps.",
        )
    return case.rows or builtin_row_count(name, config)


def _builtin(name: str, case: Case, count: int) -> list[Row]:
    recipe = recipe_named(case.recipe)
    if case.data == "builtin:text" and (
        recipe.objective(case) in recipe.on_answers or recipe.takes_classes(case)
    ):
        raise UsageError(f"cases.{name}.data: plain text has no answers and no classes.", "Remove the key.")
    if case.data == "builtin:text" or recipe.takes_documents(case):
        rows = _documents(name, case, count)
        if refusal := recipe.refuses(case, rows[0]):
            raise UsageError(f"cases.{name}.data: {refusal[0]}", refusal[1])
        return rows
    has_images = _has_builtin_images(name, case)
    if classifier := recipe.takes_classes(case):
        return builtin_data.with_classes(count, classifier)
    rows = builtin_data.training_rows(
        count, unmasked=case.data == "builtin:unmasked", chat=recipe.takes_chats(case)
    )
    rows = with_images(rows) if has_images else rows
    return builtin_data.as_pairs(rows) if recipe.takes_pairs(case) else in_form_of(case, rows)


def training_rows(name: str, case: Case, config: ConfigFile, args: dict[str, Any]) -> Rows:
    if case.serve:
        return Rows([])
    count = _builtin_count(name, case, config, args)
    own = _trainers_own(name, case, config, args) if recipe_named(case.recipe).has_dataset(case) else Rows([])
    if own.is_trainers_own:
        return own
    if case.data in BUILTIN:
        return Rows(_builtin(name, case, count), own.notes)
    if case.data.startswith("builtin:"):
        raise UsageError(f"cases.{name}.data: {unknown_name('data', case.data, BUILTIN)}")
    return rows_of_file(case, case.data, config, case.rows)


def row_count(name: str, case: Case, config: ConfigFile) -> int:
    """Makes no rows, and reads a file only once."""
    if case.serve or case.data.startswith("builtin"):
        return 0 if case.serve else _builtin_count(name, case, config, trainer_arguments(name, case))
    return len(config.files.values(config.locate(case.data))[: case.rows])
