"""Turns a row into a causal model's tokens and labels, by a template that works for any model."""

import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

IGNORED = -100
_SPEAKERS = {"system": "System", "user": "Human", "tool": "Tool"}


class Encoded(NamedTuple):
    ids: list[int]
    labels: list[int]


class Turn(NamedTuple):
    text: str
    is_answer: bool
    """The end token follows an answer."""
    supervised: bool


def turns_of(row: dict[str, Any], supervise: str) -> Iterator[Turn]:
    messages = row.get("messages") or [{"role": "assistant", "content": row["text"]}]
    learns_prompts = supervise == "all" or bool(row.get("train_on_prompt"))
    if tools := row.get("tools"):
        yield Turn(f"Tools: {json.dumps(tools, ensure_ascii=False)}\n", False, learns_prompts)
    for message, following in zip(messages, [*messages[1:], None], strict=True):
        if message["role"] == "assistant":
            functions = [call["function"] for call in message.get("tool_calls", ())]
            calls = "".join(json.dumps(function, ensure_ascii=False) for function in functions)
            is_learnt = "weight" not in message and (supervise != "last-answer" or not following)
            yield Turn(message["content"] + calls, True, is_learnt)
        else:
            cue = "Assistant:" if following and following["role"] == "assistant" else ""
            yield Turn(f"{_SPEAKERS[message['role']]}: {message['content']}\n{cue}", False, learns_prompts)


def encode(
    row: dict[str, Any],
    tokens_of: Callable[[str], list[int]],
    end: Any,
    limit: int | None,
    supervise: str = "answers",
) -> Encoded:
    """`end` is the id of the token that ends an answer."""
    ids: list[int] = []
    labels: list[int] = []
    for turn in turns_of(row, supervise):
        tokens = [*tokens_of(turn.text), end] if turn.is_answer else tokens_of(turn.text)
        ids += tokens
        labels += tokens if turn.supervised else [IGNORED] * len(tokens)
    return Encoded(ids[:limit], labels[:limit])
