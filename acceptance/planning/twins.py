"""Cases that are to train alike: the rows that they share, and why two of them cannot."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from acceptance.contracts.config import Case, Training
from acceptance.contracts.expected import Expected
from acceptance.contracts.plan import Settings
from acceptance.errors import UsageError
from acceptance.planning.arguments import trainer_arguments
from acceptance.planning.builtin_data import row_count
from acceptance.planning.config_file import ConfigFile
from acceptance.planning.named_files import with_files_read
from acceptance.recipes import expect, recipe_named


@dataclass(frozen=True)
class Split:
    """How a case deals out the rows of a step."""

    size: int
    ranks: int
    accumulation: int

    @property
    def at_once(self) -> int:
        return self.size * self.ranks

    @property
    def rows(self) -> int:
        return self.at_once * self.accumulation

    def __str__(self) -> str:
        return (
            f"{self.rows} ({self.size} a micro-batch, {self.accumulation} of those, on {self.ranks} rank(s))"
        )


@dataclass(frozen=True)
class _Side:
    case: Case
    split: Split
    expected: Expected


def _side(name: str, config: ConfigFile) -> _Side:
    case = with_files_read(name, config.config.cases[name], config)
    size, accumulation = recipe_named(case.recipe).batch(trainer_arguments(name, case))
    settings = Settings.model_validate(case.model_dump(mode="json", include=set(Training.model_fields)))
    return _Side(case, Split(size, settings.data_parallel, accumulation), expect(settings))


def _linked(name: str, config: ConfigFile) -> list[_Side]:
    """All that `same-as` joins to the case, in either direction, and the case itself."""
    cases = config.config.cases
    group: set[str] = set()
    found = {name}
    while found:
        group |= found
        named = {twin for member in group for twin in cases[member].twins}
        naming = {other for other, case in cases.items() if group.intersection(case.twins)}
        found = (named | naming) - group
    return [_side(member, config) for member in cases if member in group]


def _bears_a_short_batch(sides: list[_Side]) -> bool:
    """Several ranks fill one up with repeated rows, and a mean of means weighs its rows more."""
    if len({side.split for side in sides}) == 1:
        return True
    return all(
        side.split.ranks == 1 and side.expected.objective == "token-mean" and not side.expected.drops_last
        for side in sides
    )


def builtin_row_count(name: str, config: ConfigFile) -> int:
    """Cases that are compared share their rows, so each one's last step must suit the others too."""
    sides = _linked(name, config)
    unpacked = [side for side in sides if not side.expected.packs]
    if unpacked and len(unpacked) < len(sides):
        return unpacked[0].split.rows  # Packing joins any rows, so each step must have all of them.
    rows = max(side.split.rows for side in sides)
    last = math.lcm(*(side.split.at_once for side in sides))
    if _bears_a_short_batch(sides):
        return row_count(last, max(rows // last, 1))
    return 2 * rows + last


def _what_is_trained(side: _Side) -> dict[str, Any]:
    case, expected = side.case, side.expected
    supervision = expected.supervision
    return {
        "recipe": case.recipe,
        "model": case.model,
        "head": expected.head,
        "objective": (expected.objective or "custom", expected.preference, expected.loss_settings),
        "reward": case.reward,
        "terms of the loss": (expected.label_smoothing or 0, expected.auxiliary_loss_weight or 0),
        "supervised tokens": supervision and supervision.name,
        "template": supervision and supervision.template_name,
        "dataloader_drop_last": bool(expected.drops_last),
        "seed": expected.seeds,
        "order of the rows": expected.shuffles,
        "adapter": (case.lora, expected.adapter, expected.adapter_kind, expected.weights),
        "noise": expected.neftune_alpha or 0,
        "quantisation": expected.bits,
        "optimizer or schedule": expected.optimizer,
        "clipping": expected.clip,
        "number of steps, which 'depth' sets too": expected.steps or ("epochs", expected.epochs),
    }


def _split_problems(ours: _Side, theirs: _Side) -> Iterator[tuple[str, str]]:
    expected, split = ours.expected, ours.split
    if ours.expected.packs != theirs.expected.packs:
        packer = ours if ours.expected.packs else theirs
        supervision = packer.expected.supervision
        if supervision and not (supervision.isolates or packer.case.script):
            yield "packed rows see each other", "Use a packing that keeps them apart."
    elif split.rows != theirs.split.rows:
        problem = f"a step has {split} rows here, and {theirs.split} there"
        yield problem, "Set per_device_train_batch_size and gradient_accumulation_steps so that they agree."
    if split == theirs.split and ours.expected.packs == theirs.expected.packs:
        return
    if expected.neftune_alpha or (expected.adapter and expected.adapter.dropout):
        yield "dropout and noise fall differently in other micro-batches", "Set them to 0."
    if expected.auxiliary_loss_weight:
        yield "a router's loss depends on which rows share a micro-batch", "Set its weight to 0."
    is_by_row = split.size == theirs.split.size == 1 and not (expected.packs or theirs.expected.packs)
    is_by_batch = expected.objective == "batch-mean" and not is_by_row
    if is_by_batch or (expected.objective == "rank-mean" and split.ranks + theirs.split.ranks > 2):
        yield f"a {expected.objective} loss depends on how rows are split", "Split them alike."


def _problems(ours: _Side, theirs: _Side, rows: int) -> Iterator[tuple[str, str]]:
    trained, other = _what_is_trained(ours), _what_is_trained(theirs)
    for what in (what for what in trained if trained[what] != other[what]):
        yield f"they differ in their {what}", "Give both the same."
    yield from _split_problems(ours, theirs)
    sides = [ours, theirs]
    if ours.expected.packs != theirs.expected.packs:
        room = next(side.split.rows for side in sides if not side.expected.packs)
        if rows > room:
            yield f"packing joins any of the {rows} rows, and a step takes {room}", "Use one step's rows."
        return
    if ours.expected.limit != theirs.expected.limit:
        yield "they differ in their length limit", "Give both the same."
    multiple = math.lcm(ours.split.at_once, theirs.split.at_once)
    ends_an_epoch = not ours.expected.steps or ours.expected.steps * ours.split.rows > rows
    if rows % multiple and ends_an_epoch and not _bears_a_short_batch(sides):
        yield f"{rows} rows leave a short last batch", f"Use a multiple of {multiple}."


def ensure_equivalent(name: str, twin: str, config: ConfigFile, rows: list[Any], its_rows: list[Any]) -> None:
    problems = list(_problems(_side(name, config), _side(twin, config), len(rows)))
    if rows != its_rows:
        problems.append(("they train on different rows", "Give both the same 'data' and 'offers'."))
    for problem, fix in problems:
        raise UsageError(f"cases.{name}.same-as: it cannot train as case {twin} does: {problem}.", fix)
