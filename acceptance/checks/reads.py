"""Whether a rank file states the facts that a check reads. A default in their place would pass for one."""

from collections.abc import Collection
from typing import Any, NamedTuple

from acceptance.contracts.base import Record
from acceptance.contracts.plan import TRAIN

ONLY_REPORTED = {"layer_norms", "streamed", "adrift", "initial_rate", "all_disturbed", "external"}
"""They are not in every file, and their defaults excuse nothing."""


class Read(NamedTuple):
    path: str
    """Dotted, through lists too. It takes in all below it, but for what may be null."""
    phase: str = TRAIN
    """Or the start of several launches' names."""
    when: str = ""
    """A field of Expected, without which it is not read."""
    nullable: bool = False


def _lacks_below(value: Any, optional: set[str]) -> str | None:
    if isinstance(value, dict):
        return _lacks_below(list(value.values()), optional)
    if isinstance(value, list):
        return next(
            filter(None, (_lacks_below(item, optional) for item in value if isinstance(item, Record))), None
        )
    if isinstance(value, Record) and getattr(value, "skipped_at_scale", None) is None:
        for name, own in vars(value).items():
            if own is not None and name not in value.model_fields_set and name not in optional:
                return f".{name}"
            if (
                isinstance(own, Record | list | dict)
                and name not in optional
                and (lacking := _lacks_below(own, optional))
            ):
                return f".{name}{lacking}"
    return None


def lacks(facts: Any, read: Read, optional: Collection[str]) -> str | None:
    """The path of the first fact that is not stated. A step that an fp16 scaler skipped has few."""
    owners = [] if read.path in optional else [facts]
    for name in read.path.split("."):
        owners = [one for one in owners if getattr(one, "skipped_at_scale", None) is None]
        values = [getattr(owner, name) for owner in owners]
        if any(name not in owner.model_fields_set for owner in owners) or (
            not read.nullable and None in values
        ):
            return read.path
        owners = [
            one
            for value in values
            if value is not None
            for one in (value if isinstance(value, list) else [value])
        ]
    lacking = _lacks_below(owners, {*ONLY_REPORTED, *optional})
    return lacking and read.path + lacking
