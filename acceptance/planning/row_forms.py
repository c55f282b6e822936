"""Turns a row, in any of the forms that trainers take, into chat messages or plain text."""

import ast
import json
import re
from typing import Any

from acceptance.probe.marks import IMAGE

Row = dict[str, Any]

_ROLES = {"system": "system", "user": "user", "human": "user", "assistant": "assistant", "gpt": "assistant"}
_ROLES |= {"function_call": "assistant", "tool": "tool", "observation": "tool"}
_IMAGES = ("images", "image")
_MEDIA = ("video", "videos", "audio", "audios")
_TOKENS = ("input_ids", "labels", "completion_mask", "assistant_masks", "loss_mask")
_WEIGHTS = ("weight", "loss", "loss_scale", "loss_weight", "train", "training", "mask", "masked")
REFUSED = {
    **dict.fromkeys(_MEDIA, "audio and video are not supported"),
    **dict.fromkeys(_IMAGES, "images go only with a dialogue, under SFT or a preference loss"),
    "kto_tag": "set 'objective: kto'",
    **dict.fromkeys(_TOKENS, "the trainer makes tokens and labels itself"),
    **dict.fromkeys(_WEIGHTS, "only 'weight' on an answer, 0 or 1, says what is learnt"),
    **dict.fromkeys(
        ("reasoning_content", "reasoning", "thinking"), "put the reasoning into the answer's text"
    ),
    "system_prompt": "name it 'system'",
    "context": "put it into the prompt",
    **dict.fromkeys(("chat_template_kwargs", "documents"), "a row cannot set the template's options"),
}
_BESIDE_TEXT = ("system", "tools", "history", "instruction", "input", "output", "prompt", "completion")
_FORMS = (("messages",), ("conversations",), ("instruction", "output"), ("prompt", "completion"), ("text",))


def _stated(value: Row) -> Row:
    """A table has every key in every row, so a null stands for an absent one."""
    return {key: item for key, item in value.items() if item is not None}


def _refuse(value: Row, *allowed: str) -> None:
    for key in (key for key in value if key in REFUSED and key not in allowed):
        if value[key] not in ("", [], {}):
            raise ValueError(f"{key!r} bears on training, and cannot be used: {REFUSED[key]}")


def refuse_media(value: Row) -> None:
    _refuse({key: value[key] for key in (*_IMAGES, *_MEDIA) if value.get(key)})


def _text(value: Row, key: str) -> str:
    text = value.get(key, "")
    if not isinstance(text, str):
        raise ValueError(f"{key!r} must be text, in double quotes")
    text.encode()  # Refuses half of a surrogate pair.
    return text


def parsed(value: Any, key: str) -> Any:
    """ShareGPT and CSV keep lists and objects in a string: as JSON, or from pandas as Python prints them."""
    if isinstance(value, str) and re.match(r"[\s\[{]*[\[{]\s*'", value):
        try:
            return ast.literal_eval(value.strip())
        except (ValueError, SyntaxError, MemoryError):
            raise ValueError(f"{key!r} is a printed array, and neither JSON nor a Python list") from None
    try:
        return json.loads(value) if isinstance(value, str) and value.strip() else value
    except json.JSONDecodeError as error:
        raise ValueError(f"{key!r} is not JSON ({error.msg})") from None


def _functions(value: Any, key: str) -> list[Row]:
    """Tools, or calls of them, in the form that chat templates take."""
    value = parsed(value, key) or []
    found = []
    for one in value if isinstance(value, list) else [value]:
        function = one.get("function") or one if isinstance(one, dict) else None
        if not isinstance(function, dict) or not _text(function, "name"):
            raise ValueError(f"each of {key!r} must be an object with a 'name'")
        if "arguments" in (function := _stated(function)):
            function["arguments"] = parsed(function["arguments"], "arguments") or {}
        known = {"id": one["id"]} if one.get("id") else {}
        found.append({"type": "function", "function": function} | known)
    return found


def _from_parts(parts: list[Any]) -> Row:
    """Returns `content`, with a mark for each image, and any `images` that the parts themselves name."""
    texts, images = [], []
    for part in parts:
        part = _stated(part) if isinstance(part, dict) else {"text": part}
        kind = str(part.get("type", "text"))
        if kind in ("text", "input_text", "output_text"):
            texts.append(_text(part, "text") or _text(part, "value"))
        elif "image" in kind:
            texts.append(IMAGE)
            sources = (part[key] for key in ("image", "image_url", "url", "path") if key in part)
            images += [one.get("url", one) if isinstance(one, dict) else one for one in sources][:1]
        else:
            raise ValueError(
                f"a part of the kind {kind!r} cannot be used: only text and images are supported"
            )
    return {"content": "".join(texts)} | ({"images": images} if images else {})


def _content(value: Row) -> Row:
    given = value.get("content") or value.get("value")
    if isinstance(given, list):
        return _from_parts(given)
    return {"content": _text(value, "content") or _text(value, "value")}


def _message(value: Any) -> Row:
    if not isinstance(value, dict):
        raise ValueError("'messages' must be a list of objects with 'role' and 'content'")
    value = {str(key).lower(): item for key, item in _stated(value).items()}
    named = (_text(value, "role") or _text(value, "from")).lower()
    if named not in _ROLES:
        raise ValueError(f"the role {named!r} is not system, user, assistant or tool")
    message: Row = {"role": _ROLES[named]} | _content(value)
    if named == "function_call":
        value["tool_calls"], message["content"] = message["content"], ""
    if calls := _functions(value.get("tool_calls") or value.get("function_call"), "tool_calls"):
        message["tool_calls"] = calls
    _refuse(value, "weight")
    answer, weight = message["role"] == "assistant", value.get("weight")
    if weight not in ((None, 0, 1) if answer else (None, 0)):
        raise ValueError(f"'weight' is {weight!r} in a turn of the {named}: {REFUSED['weight']}")
    named_tool = {key: value[key] for key in ("name", "tool_call_id") if value.get(key) and named == "tool"}
    return message | named_tool | ({"weight": 0} if answer and weight == 0 else {})


def messages_in(value: Any, key: str) -> list[Row]:
    if not isinstance(value := parsed(value, key), list):
        raise ValueError(f"{key!r} must be a list of objects with 'role' and 'content'")
    return [_message(one) for one in value]


def _exchange(prompt: str, answer: str) -> list[Row]:
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]


def _history(value: Row) -> list[Row]:
    history = parsed(value.get("history"), "history") or []
    if not isinstance(history, list) or not all(
        isinstance(pair, list) and [type(text) for text in pair] == [str, str] for pair in history
    ):
        raise ValueError("'history' must be a list of [prompt, answer] pairs")
    return [message for pair in history for message in _exchange(*pair)]


def is_chat(value: Any) -> bool:
    """In a table's cell, messages are a string."""
    opening = r"""(?i)\s*\[\s*\{\s*["'](role|content|from|value)["']"""
    return isinstance(value, list) or bool(re.match(opening, str(value)))


def _turns(value: Row, key: str, role: str) -> list[Row]:
    return (
        messages_in(value[key], key)
        if is_chat(value[key])
        else [{"role": role, "content": _text(value, key)}]
    )


def _dialogue(value: Row, first: str) -> list[Row]:
    if first in ("messages", "conversations"):
        return messages_in(value[first], first)
    if first == "instruction":
        prompt = "\n".join(filter(None, (_text(value, "instruction"), _text(value, "input"))))
        return _exchange(prompt, _text(value, "output"))
    if _text(value, "input"):
        raise ValueError("'input' bears on training, and cannot be used beside 'prompt'")
    given = _turns(value, "prompt", "user")
    unlearnt = [one | {"weight": 0} if one["role"] == "assistant" else one for one in given]
    return [*unlearnt, *_turns(value, "completion", "assistant")]


def _validate(dialogue: list[Row]) -> None:
    roles = "".join(message["role"][0] for message in dialogue)
    if roles[:1] + roles[-1:] != "ua" or any(pair in roles for pair in ("s", "uu", "aa", "ut", "tu")):
        raise ValueError("turns must alternate between user and assistant, and end with the assistant")
    for message in dialogue:
        if not (message["content"].strip() or "tool_calls" in message or message["role"] == "tool"):
            raise ValueError("the prompt is empty" if message["role"] == "user" else "the answer is empty")
    if all("weight" in message for message in dialogue if message["role"] == "assistant"):
        raise ValueError("every answer has 'weight' 0, so there is nothing to learn")


def _named_images(value: Row) -> list[Any]:
    given: Any = next((value[key] for key in _IMAGES if value.get(key)), [])
    given = parsed(given, "images") if isinstance(given, str) and given.lstrip().startswith("[") else given
    return given if isinstance(given, list) else [given]


def _take_images(value: Row, dialogue: list[Row]) -> list[Any]:
    """Returns the row's images in their order. Where no turn marks their places, they open the first."""
    images = [image for turn in dialogue for image in turn.pop("images", ())] or _named_images(value)
    marks = sum(turn["content"].count(IMAGE) for turn in dialogue)
    if not images:
        return []  # Then the mark is text like any other.
    if not marks:
        dialogue[0]["content"] = IMAGE * len(images) + dialogue[0]["content"]
    elif marks != len(images):
        raise ValueError(f"the turns have {marks} {IMAGE} mark(s), and the row has {len(images)} image(s)")
    if any(IMAGE in turn["content"] for turn in dialogue if turn["role"] != "user"):
        raise ValueError("an image can stand only in a turn of the user")
    return images


def as_row(value: Any) -> Row:
    """Raises ValueError. Keys that are not known are left out."""
    if not isinstance(value, dict):
        raise ValueError("a row must be a JSON object")
    _refuse(value := _stated(value), *_IMAGES)
    if str(value.get("label")).lower() in ("true", "false", "0", "1"):
        raise ValueError(
            "'label' bears on training, and cannot be used unless 'head' names a classifier, or the "
            "objective is kto"
        )
    first = next((keys[0] for keys in _FORMS if value.keys() >= set(keys)), None)
    if first is None:
        forms = ", ".join(" and ".join(map(repr, keys)) for keys in _FORMS)
        raise ValueError(
            f"a row needs one of: {forms}. This one has {', '.join(map(repr, value)) or 'no key'}"
        )
    if first == "text":
        refuse_media(value)
        if unused := [key for key in _BESIDE_TEXT if value.get(key)]:
            raise ValueError(f"{unused[0]!r} bears on training, and cannot be used beside 'text'")
        if not _text(value, "text").strip():
            raise ValueError("the text is empty")
        return {"text": value["text"]}
    dialogue, system = _dialogue(value, first), _text(value, "system")
    if dialogue and dialogue[0]["role"] == "system":
        if system.strip() and system != dialogue[0]["content"]:
            raise ValueError("'system' differs from the system turn, and only one can be used")
        system = dialogue.pop(0)["content"]
    dialogue = [*_history(value), *dialogue]
    images = _take_images(value, dialogue) if dialogue else []
    _validate(dialogue)
    opening = [{"role": "system", "content": system}] if system.strip() else []
    tools = _functions(value.get("tools") or value.get("functions"), "tools")
    beside = {"tools": tools, "images": images}
    return {"messages": [*opening, *dialogue]} | {key: items for key, items in beside.items() if items}


def texts_of(row: Row) -> list[str]:
    turns = [*row["prompt"], *row["rejected"], *row["chosen"]] if "chosen" in row else row.get("messages")
    return [message["content"] for message in turns] if turns else [row["text"]]
