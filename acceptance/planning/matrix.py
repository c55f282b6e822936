"""Expands a case's `matrix` into a case for each combination."""

import itertools
import json
import math
import re
from collections.abc import Iterator
from typing import Any

from acceptance.contracts.fields import unknown_name

_MOST = 256  # As many jobs as a workflow's matrix may have.
Choice = tuple[str, Any, dict[str, Any]]
"""A part of the name, the value by which `exclude` knows it, and its keys."""


def _merged(under: Any, over: Any) -> Any:
    if not (isinstance(under, dict) and isinstance(over, dict)):
        return over
    return under | {key: _merged(under.get(key), value) for key, value in over.items()}


def _listed(path: str, value: Any) -> Choice:
    if isinstance(value, dict | list):
        raise ValueError(f"{path}: only single values can be listed. Give each choice a name instead.")
    keys = value
    for key in reversed(path.split(".")):
        keys = {key: keys}
    label = (
        value.removeprefix("tiny:")
        if isinstance(value, str)
        else f"{path.rpartition('.')[2]}-{json.dumps(value)}"
    )
    return "-".join(re.findall(r"[A-Za-z0-9][A-Za-z0-9._]*", label)), value, keys


def _choices(axis: str, given: Any) -> list[Choice]:
    if isinstance(given, list) and given:
        return [_listed(axis, value) for value in given]
    if isinstance(given, dict) and given and all(isinstance(keys or {}, dict) for keys in given.values()):
        return [(label, label, keys or {}) for label, keys in given.items()]
    raise ValueError(f"{axis}: write a list of this key's values, or names that each stand for some keys.")


def _exclusions(given: Any, axes: dict[str, list[Choice]]) -> list[dict[str, str]]:
    if not isinstance(given, list) or not all(isinstance(entry, dict) and entry for entry in given):
        raise ValueError("exclude: write a list of combinations, like [{model: tiny:gpt2, ranks: 2}].")
    for axis, value in (item for entry in given for item in entry.items()):
        if axis not in axes:
            raise ValueError(f"exclude: {unknown_name('axis', axis, axes)}")
        if str(value) not in (known := [str(choice[1]) for choice in axes[axis]]):
            raise ValueError(f"exclude: {unknown_name(axis, str(value), known)}")
    return [{axis: str(value) for axis, value in entry.items()} for entry in given]


def _settings(keys: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if not isinstance(keys, dict):
        yield path, keys
    for key, value in keys.items() if isinstance(keys, dict) else ():
        yield from _settings(value, f"{path}{key}.")


def _ensure_apart(choices: dict[str, Choice]) -> None:
    """The case would have the name of a choice that it does not follow."""
    stated = [(axis, *setting) for axis, choice in choices.items() for setting in _settings(choice[2])]
    for (axis, path, value), (other, its_path, its_value) in itertools.combinations(stated, 2):
        overlaps = path.startswith(its_path) or its_path.startswith(path)
        if axis != other and overlaps and (path, value) != (its_path, its_value):
            raise ValueError(
                f"{axis} {str(choices[axis][1])!r} and {other} {str(choices[other][1])!r} both set "
                f"{min(path, its_path).rstrip('.')}. Set it on one axis, or exclude that combination."
            )


def _combinations(name: str, case: dict[str, Any]) -> list[tuple[str, Any]]:
    matrix, shared = case["matrix"], {key: value for key, value in case.items() if key != "matrix"}
    if not isinstance(matrix, dict) or not matrix.keys() - {"exclude"}:
        raise ValueError("write at least one axis, like 'ranks: [1, 2]'.")
    axes = {axis: _choices(axis, given) for axis, given in matrix.items() if axis != "exclude"}
    if (count := math.prod(map(len, axes.values()))) > _MOST:
        raise ValueError(f"it has {count} combinations. Split it, or keep to {_MOST}.")
    excluded, cases = _exclusions(matrix.get("exclude", []), axes), []
    for choices in itertools.product(*axes.values()):
        values = {axis: str(choice[1]) for axis, choice in zip(axes, choices, strict=True)}
        if not any(entry.items() <= values.items() for entry in excluded):
            _ensure_apart(dict(zip(axes, choices, strict=True)))
            keys = shared
            for choice in choices:
                keys = _merged(keys, choice[2])
            cases.append(("-".join([name, *(choice[0] for choice in choices)]), keys))
    if not cases:
        raise ValueError("'exclude' leaves no combination. Remove an entry from it.")
    return cases


def expanded(name: str, case: Any) -> list[tuple[str, Any]]:
    """Raises ValueError. A name follows from the case's own choices, so adding a choice renames nothing."""
    if not (isinstance(case, dict) and "matrix" in case):
        return [(name, case)]
    try:
        return _combinations(name, case)
    except ValueError as error:
        raise ValueError(f"cases.{name}.matrix: {error}") from None
