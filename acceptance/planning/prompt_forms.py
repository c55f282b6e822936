"""Rows for GRPO and RLOO: a prompt, and whatever columns a reward needs."""

from typing import Any

from acceptance.planning.row_forms import Row, as_row, is_chat, messages_in, refuse_media

_DIALOGUES = ("messages", "conversations")


def _prompt(value: Row) -> str | list[Row]:
    if "prompt" in value and not is_chat(value["prompt"]):
        if not isinstance(value["prompt"], str):
            raise ValueError("'prompt' must be text or messages")
        return value["prompt"]
    key = next((key for key in ("prompt", *_DIALOGUES) if key in value), None)
    if key is not None:
        messages = messages_in(value[key], key)
        return (
            messages[:-1]
            if messages and messages[-1]["role"] == "assistant" and key != "prompt"
            else messages
        )
    if "instruction" not in value:
        keys = ", ".join(map(repr, value)) or "no key"
        raise ValueError(f"a row needs 'prompt', 'messages' or 'instruction'. This one has {keys}")
    return list(as_row(value | {"output": "."})["messages"][:-1])


def as_prompt(value: Any) -> Row:
    """Every other column stays as it is. Raises ValueError."""
    if not isinstance(value, dict):
        raise ValueError("a row must be a JSON object")
    refuse_media(value)
    prompt = _prompt({key: item for key, item in value.items() if item is not None})
    for turn in prompt if isinstance(prompt, list) else ():
        refuse_media(turn)
    last = prompt if isinstance(prompt, str) else prompt[-1]["content"] if prompt else ""
    if not last.strip():
        raise ValueError("the prompt is empty")
    last.encode()  # Refuses half of a surrogate pair.
    return value | {"prompt": prompt}


def prompt_texts(row: Row) -> list[str]:
    prompt = row["prompt"]
    return [prompt] if isinstance(prompt, str) else [message["content"] for message in prompt]
