"""Reads a case's own data, and writes rows in the one form that jobs read."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from acceptance.errors import UsageError
from acceptance.planning.yaml_file import read_text

MAX_BYTES = 32 * 2**20
MAX_ROWS = 10_000

Row = dict[str, Any]
_ROLES = {"system": "system", "user": "user", "human": "user", "assistant": "assistant", "gpt": "assistant"}
_SPACE = re.compile(r"\s*")


def _values(text: str) -> Iterator[tuple[int, Any]]:
    """Each row of a JSON array or of JSON Lines, with its offset."""
    decoder = json.JSONDecoder()

    def skip(at: int) -> int:
        match = _SPACE.match(text, at)
        return match.end() if match else at

    at = skip(0)
    if not text.startswith("[", at):
        while at < len(text):
            try:
                value, end = decoder.raw_decode(text, at)
            except json.JSONDecodeError as error:
                # A row that is cut short swallows the next line; the fault is where the row starts.
                raise json.JSONDecodeError(error.msg, text, at) from None
            yield at, value
            at = skip(end)
        return
    json.loads(text)
    at = skip(at + 1)
    while text[at] != "]":
        value, end = decoder.raw_decode(text, at)
        yield at, value
        at = skip(end)
        at = skip(at + 1) if text[at] == "," else at


def _text(row: Row, key: str) -> str:
    value = row.get(key)
    if value is not None and not isinstance(value, str):
        raise ValueError(f"{key!r} must be text, in double quotes")
    (value or "").encode()  # Refuses half of a surrogate pair.
    return value or ""


def _alpaca_turns(row: Row) -> list[tuple[str, str]]:
    if "instruction" not in row or "output" not in row:
        raise ValueError("a row needs 'instruction' and 'output', or else 'messages'")
    turns = [("system", _text(row, "system"))] if _text(row, "system") else []
    history = row.get("history") or []
    if not isinstance(history, list) or not all(
        isinstance(pair, list) and [type(text) for text in pair] == [str, str] for pair in history
    ):
        raise ValueError("'history' must be a list of [prompt, answer] pairs")
    for prompt, answer in history:
        turns += [("user", prompt), ("assistant", answer)]
    prompt = "\n".join(part for part in (_text(row, "instruction"), _text(row, "input")) if part)
    return [*turns, ("user", prompt), ("assistant", _text(row, "output"))]


def _chat_turns(messages: Any) -> list[tuple[str, str]]:
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise ValueError("'messages' must be a list of objects with 'role' and 'content'")
    turns = []
    for message in messages:
        role = _text(message, "role") or _text(message, "from")
        if role.lower() not in _ROLES:
            raise ValueError(f"the role {role!r} is not system, user or assistant")
        turns.append((_ROLES[role.lower()], _text(message, "content") or _text(message, "value")))
    return turns


def _row(value: Any) -> Row:
    if not isinstance(value, dict):
        raise ValueError("a row must be a JSON object")
    messages = value.get("messages", value.get("conversations"))
    turns = _alpaca_turns(value) if messages is None else _chat_turns(messages)
    roles = [role for role, _ in turns]
    dialogue = roles[1:] if roles[:1] == ["system"] else roles
    if not dialogue or dialogue != ["user", "assistant"] * (len(dialogue) // 2):
        raise ValueError("turns must alternate between user and assistant, and end with the assistant")
    for role, content in turns:
        if role != "system" and not content.strip():
            raise ValueError("the prompt is empty" if role == "user" else "the answer is empty")
    return {"messages": [{"role": role, "content": content} for role, content in turns if content.strip()]}


def read_rows(path: Path, row_bytes: int | None = None) -> list[Row]:
    text = read_text(path, "data file", MAX_BYTES).replace("\r\n", "\n").replace("\r", "\n")
    rows: list[Row] = []
    offset = 0
    try:
        for offset, value in _values(text):  # noqa: B007
            rows.append(_row(value))
            if row_bytes and sum(len(turn["content"].encode()) for turn in rows[-1]["messages"]) > row_bytes:
                raise ValueError(f"the row is too long for a tiny model, which takes {row_bytes:,} bytes")
            if len(rows) > MAX_ROWS:
                raise UsageError(f"{path} has more than {MAX_ROWS:,} rows.", "Use a sample of it.")
    except json.JSONDecodeError as error:
        raise UsageError(
            f"{path}, line {error.lineno}: this is not JSON ({error.msg}).", "Correct or remove that row."
        ) from None
    except (ValueError, RecursionError) as error:
        line = text.count("\n", 0, offset) + 1
        raise UsageError(f"{path}, line {line}: {error}.", "Correct or remove that row.") from None
    if not rows:
        raise UsageError(f"The data file {path} has no rows.", "Add some, or use the built-in data.")
    return rows


def as_json_lines(rows: list[Row]) -> str:
    """Chat messages, with the alpaca keys beside them when every row is a single exchange."""
    if all(len(row["messages"]) == 2 for row in rows):
        rows = [
            row | {"instruction": prompt["content"], "input": "", "output": answer["content"]}
            for row in rows
            for prompt, answer in [row["messages"]]
        ]
    return "".join(json.dumps(row) + "\n" for row in rows)
