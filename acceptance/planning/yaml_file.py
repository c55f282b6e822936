"""Reads YAML the way its author meant it."""

import codecs
import copy
import json
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from acceptance.errors import UsageError

MAX_BYTES = 2**20
MAX_VALUES = 100_000
_MAX_EXPANDED_CHARACTERS = 4 * MAX_BYTES
_MAX_DIGITS = 2000

_TAG = "tag:yaml.org,2002:"
# Keys whose values are text even where they look like a number or a boolean: 3.10, no.
_TEXT_KEY = re.compile(
    r"python|model|image|command|expect|question|adapter|settle|script|env|timeout|stall|.*_strategy|mixed_precision|distributed_type|dynamo_backend|downcast_bf16"
)
_NUMBER_WITH_EXPONENT = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)[eE][-+]?\d+")
_DECIMAL_TAG = "!decimal"
_DECIMAL_INTEGER = re.compile(r"[-+]?[0-9]+(_[0-9]+)*")


class _Loader(yaml.SafeLoader):
    """Reads numbers as Python does. YAML 1.1 takes 010 for octal, 1:30 for base 60, and 1e-4 for text."""

    def resolve(self, kind: type[yaml.Node], value: str, implicit: tuple[bool, bool]) -> str:
        if kind is yaml.ScalarNode and implicit[0]:
            if _DECIMAL_INTEGER.fullmatch(value):
                return _DECIMAL_TAG
            if _NUMBER_WITH_EXPONENT.fullmatch(value):
                return _TAG + "float"
            if ":" in value:
                return _TAG + "str"
        return str(super().resolve(kind, value, implicit))  # type: ignore[no-untyped-call]


_Loader.add_constructor(_DECIMAL_TAG, lambda loader, node: int(node.value))


def read_text(path: Path, what: str, limit: int, opener: Callable[..., Any] = open) -> str:
    """A text file as editors save it: UTF-8 or UTF-16, with or without a BOM."""
    try:
        with opener(path, "rb") as file:
            raw: bytes = file.read(limit + 1)
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None)
        fix = "Check the path." if cause else "Check that it is whole, and what its name says it is."
        raise UsageError(f"Cannot read the {what} {path}: {cause or error}.", fix) from None
    if len(raw) > limit:
        raise UsageError(f"The {what} {path} is above the limit of {limit >> 20} MiB.", "Use a smaller file.")
    try:
        return raw.decode("utf-16" if raw[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, line {line}: this is not UTF-8.", "Save the file as UTF-8.") from None


def _keep_as_text(node: yaml.Node) -> None:
    if isinstance(node, yaml.ScalarNode):
        if node.tag in (_DECIMAL_TAG, _TAG + "bool", _TAG + "int", _TAG + "float", _TAG + "timestamp"):
            node.tag = _TAG + "str"
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            if isinstance(item, yaml.ScalarNode):
                _keep_as_text(item)


def _ensure_small(root: yaml.Node, path: Path) -> None:
    """Counts each alias as the copy that it becomes."""
    pending = [root]
    values = characters = 0
    while pending:
        node = pending.pop()
        if isinstance(node, yaml.MappingNode):
            pending += [part for pair in node.value for part in pair]
            values += len(node.value)
        elif isinstance(node, yaml.SequenceNode):
            pending += node.value
            values += len(node.value)
        else:
            characters += len(node.value)
            if any(len(digits) > _MAX_DIGITS for digits in re.findall(r"\d[\da-fA-F_:]*", node.value)):
                raise UsageError(
                    f"{path}, line {node.start_mark.line + 1}: a number has over {_MAX_DIGITS:,} digits.",
                    "Write a smaller one.",
                )
        if values >= MAX_VALUES:
            raise UsageError(f"{path} expands to more than {MAX_VALUES:,} values.", "Use fewer aliases.")
        if characters > _MAX_EXPANDED_CHARACTERS:
            raise UsageError(
                f"{path} expands to more than {_MAX_EXPANDED_CHARACTERS >> 20} MiB.", "Use fewer aliases."
            )


def _refuse_duplicate_keys(mapping: yaml.MappingNode, path: Path) -> None:
    lines: dict[str, int] = {}
    for key, _ in mapping.value:
        _keep_as_text(key)
        text = str(key.value)
        line = key.start_mark.line + 1
        if text in lines:
            raise UsageError(
                f"{path}, line {line}: duplicate key {text!r}, first given on line {lines[text]}.",
                "Remove one of the two.",
            )
        lines[text] = line


def _copy_children(node: yaml.Node) -> None:
    """An alias is the very node of its anchor. Each place gets its own, to read in its own way."""
    if isinstance(node, yaml.SequenceNode):
        node.value = [copy.copy(item) for item in node.value]
    elif isinstance(node, yaml.MappingNode):
        node.value = [(copy.copy(key), copy.copy(value)) for key, value in node.value]


def _ruling_key(parent: str, key: str) -> str:
    """Returns the key whose rules hold for a value. An axis of a matrix is the path to one."""
    if parent in ("matrix", "exclude"):
        *above, last = key.split(".")
        return "env" if above[-1:] == ["env"] else last
    return "" if parent == "cases" else key


def _retag(root: yaml.Node, path: Path) -> None:
    """Corrects YAML 1.1's guesses, and refuses duplicate keys."""
    pending: list[tuple[yaml.Node, str]] = [(root, "")]
    while pending:
        node, name = pending.pop()
        _copy_children(node)
        if isinstance(node, yaml.SequenceNode) and any(isinstance(i, yaml.MappingNode) for i in node.value):
            pending += [(item, name if isinstance(item, yaml.MappingNode) else "") for item in node.value]
        elif _TEXT_KEY.fullmatch(name) or node.tag == _TAG + "timestamp":
            _keep_as_text(node)
        elif isinstance(node, yaml.ScalarNode) and not node.style:
            if re.fullmatch(r"[-+]?\.(inf|nan)", node.value, re.IGNORECASE):
                raise UsageError(
                    f"{path}, line {node.start_mark.line + 1}: {node.value} is not finite.", "Write a number."
                )
        elif isinstance(node, yaml.SequenceNode):
            pending += [(item, "") for item in node.value]
        if isinstance(node, yaml.MappingNode):
            _refuse_duplicate_keys(node, path)
            for key, value in node.value:
                inherits = name == "env" or key.tag == _TAG + "merge"
                pending.append((value, name if inherits else _ruling_key(name, str(key.value))))


def read_yaml(path: Path, what: str) -> dict[str, Any]:
    text = read_text(path, what, MAX_BYTES)
    try:
        loader = _Loader(text)
        root = loader.get_single_node()
        if root is not None:
            _ensure_small(root, path)
            _retag(root, path)
        data = None if root is None else loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UsageError(f"{path}, line {line}: {error.problem}.", "Correct the YAML there.") from None
    except (yaml.YAMLError, RecursionError, ValueError, LookupError, OverflowError, TypeError) as error:
        raise UsageError(f"{path} is not valid YAML: {str(error).splitlines()[0]}.") from None
    if not isinstance(data, dict):
        raise UsageError(f"The {what} {path} holds no keys.", "It must be a YAML mapping.")
    return data


def read_json(path: Path, what: str) -> dict[str, Any]:
    try:
        data = json.loads(read_text(path, what, MAX_BYTES))
    except json.JSONDecodeError as error:
        raise UsageError(f"{path}, line {error.lineno}: {error.msg}.", "Correct the JSON there.") from None
    if not isinstance(data, dict):
        raise UsageError(f"{path} holds no keys.", "It must be a JSON object.")
    return data
