"""The names that data files give their columns, and which of them training never sees."""

import re
from collections.abc import Iterator
from typing import Any

from acceptance.planning.row_forms import REFUSED, Row, is_chat, messages_in

_PROMPTS = ("question", "query", "problem")
_ANSWERS = ("response", "answer", "solution")
_OF_PROMPTS = ("prompt", "messages", "conversations", "instruction")
_OF_TEXT = (*_OF_PROMPTS, "input", "output", "completion", "text", "sentence", "system")
_STRUCTURED = (
    *(
        "tools",
        "functions",
        "history",
        "chosen",
        "rejected",
        "rejected_response",
        "margin",
        "image",
        "images",
    ),
    *("label", "labels", "kto_tag", "tokens", "ner_tags", "tags"),
)
_KNOWN = {*_PROMPTS, *_ANSWERS, *_OF_TEXT, *_STRUCTURED, *REFUSED}
_NUMBERING = re.compile(r"(?i)(.*[_ ])?(id|idx|index|uuid)|unnamed: 0|__index_level_\d+__")


def is_known(name: str) -> bool:
    return name.strip().casefold() in _KNOWN


def _is_empty(item: Any) -> bool:
    return item is None or item in ("", [], {})


def _in_lower_case(value: Row, names: set[str]) -> Row:
    row: Row = {}
    for key, item in value.items():
        name = key.strip().casefold() if key.strip().casefold() in names else key
        if not _is_empty(row.get(name)) and not _is_empty(item):
            raise ValueError(f"two keys are named {name!r}")
        if _is_empty(row.get(name)):
            row[name] = item
    return row


def _first_of(value: Row, names: tuple[str, ...]) -> str | None:
    return next((name for name in names if not _is_empty(value.get(name))), None)


def with_usual_names(value: Any, *, for_rewards: bool = False) -> Any:
    """A reward reads its columns by name, so `for_rewards` leaves all but the prompt's as they are."""
    if not isinstance(value, dict):
        return value
    row = _in_lower_case(value, {*_OF_PROMPTS, "input", "system", *REFUSED} if for_rewards else _KNOWN)
    answer = _first_of(row, ("completion", "output", *_ANSWERS))
    has_answer = answer or _first_of(row, ("chosen",))
    prompt = _first_of(row, (*_OF_PROMPTS, *_PROMPTS, "input"))
    if for_rewards:
        return row | {"prompt": row[prompt]} if prompt in _PROMPTS else row
    if not has_answer or prompt in (None, "messages", "conversations"):
        return row
    if prompt in _PROMPTS and row.get("text") and answer:
        return row
    usual = {prompt: "instruction", answer: "output"}
    if prompt == "prompt" or is_chat(row[prompt]):
        usual = {prompt: "prompt", answer: "completion"}
    kept = {key: item for key, item in row.items() if key in usual or key not in usual.values()}
    return {usual.get(key, key): item for key, item in kept.items()}


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


def _is_within(key: str, item: Any, text: str) -> bool:
    if key in _OF_TEXT and is_chat(item):
        try:
            return all(turn["content"] in text for turn in messages_in(item, key))
        except ValueError:
            return False
    return isinstance(item, str) and (key in _OF_TEXT or " " in item) and item.strip() in text


def left_out(value: Row, rows: list[Row]) -> list[str]:
    """Returns the columns of `value` that hold something which its `rows` do not."""
    text = "\n".join(_strings(rows))
    is_read = {"label": "kto_tag" in rows[0] or "label" in rows[0]}
    is_read |= dict.fromkeys(("tokens", "ner_tags", "tags"), "tokens" in rows[0])
    return [
        key
        for key, item in value.items()
        if not (_is_empty(item) or _NUMBERING.fullmatch(key) or is_read.get(key, key in _STRUCTURED))
        and not _is_within(key, item, text)
    ]
