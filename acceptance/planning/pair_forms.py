"""Turns a preference pair, as TRL, LLaMA-Factory or ms-swift keep it, into a prompt and two answers."""

import os
import re
from typing import Any

from acceptance.planning.row_forms import Row, as_row, is_chat, messages_in, parsed

SIDES = ("chosen", "rejected")
_OF_PAIRS = (*SIDES, "rejected_response")
_PROMPTS = ("prompt", "conversations", "instruction", "messages")


def is_pair(value: Any) -> bool:
    return isinstance(value, dict) and any(value.get(key) not in (None, "", []) for key in _OF_PAIRS)


def _turns(value: Any, key: str) -> list[Row]:
    if isinstance(value, str) and re.match(r"""\s*\{\s*["'](role|content|from|value)["']""", value):
        value = parsed(value, key)
    if isinstance(value, dict) or is_chat(value):
        return messages_in([value] if isinstance(value, dict) else value, key)
    if not isinstance(value, str):
        raise ValueError(f"a pair needs {key!r}, as text or as messages")
    return [{"role": "assistant", "content": value}]


def _prompt(value: Row) -> list[Row]:
    key = next((key for key in _PROMPTS if value.get(key)), None)
    if key is None:
        return []
    if key in ("conversations", "messages") or is_chat(value[key]):
        return messages_in(value[key], key)
    parts = [value[key], *([value["input"]] if value.get("input") else [])]
    if not all(isinstance(part, str) for part in parts):
        raise ValueError(f"{key!r} must be text or messages")
    return [{"role": "user", "content": "\n".join(parts)}]


def _ensure_no_other_prompt(value: Row) -> None:
    for key, item in value.items():
        if key not in (*SIDES, "system") and isinstance(item, str) and len(item.split()) > 2:
            raise ValueError(
                f"the pair has no prompt, and {key!r} may be one. Name it 'prompt', or remove it"
            )


def _dialogues(value: Row) -> list[list[Row]]:
    prompt = _prompt(value)
    if value.get("rejected_response"):
        return [prompt, [*prompt[:-1], *_turns(value["rejected_response"], "rejected_response")]]
    sides = [_turns(value.get(side), side) for side in SIDES]
    if all(len(turns) > 1 and turns[0]["role"] != "assistant" for turns in sides):
        return sides  # Each repeats the prompt.
    if not prompt:  # It is what the two texts begin with.
        _ensure_no_other_prompt(value)
        texts = [turns[-1]["content"] if turns else "" for turns in sides]
        shared = re.sub(r"\s*\S*\Z", "", os.path.commonprefix(texts))  # noqa: RUF071
        prompt = [{"role": "user", "content": shared}]
        sides = [[{"role": "assistant", "content": text[len(shared) :]}] for text in texts]
    return [[*prompt, *turns] for turns in sides]


def as_pair(value: Row) -> Row:
    """Raises ValueError."""
    if value.get("margin"):
        raise ValueError("'margin' bears on training, and cannot be used")
    rest = {key: item for key, item in value.items() if key not in (*_OF_PAIRS, *_PROMPTS, "input")}
    dialogues = _dialogues(value)
    if images := [image for turn in dialogues[0] for image in turn.get("images", ())]:
        rest["images"] = images
    bare = [
        [{key: item for key, item in turn.items() if key != "images"} for turn in one] for one in dialogues
    ]
    chosen, rejected = (as_row(rest | {"messages": turns}) for turns in bare)
    *prompt, answer = chosen["messages"]
    if prompt != rejected["messages"][:-1]:
        raise ValueError("'chosen' and 'rejected' may differ only in their last answer")
    if answer == rejected["messages"][-1]:
        raise ValueError("'chosen' and 'rejected' are the same, so there is nothing to learn")
    if any("weight" in one["messages"][-1] for one in (chosen, rejected)):
        raise ValueError("an answer of a pair cannot have 'weight' 0")
    prompt = [{key: item for key, item in turn.items() if key != "weight"} for turn in prompt]
    pair = {"prompt": prompt, "chosen": [answer], "rejected": rejected["messages"][-1:]}
    return pair | {key: chosen[key] for key in ("tools", "images") if key in chosen}
