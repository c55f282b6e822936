"""Turns a row into tokens and labels."""

import json
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

IGNORED = -100
_SPEAKERS = {"system": "System", "user": "Human", "tool": "Tool"}


def load_tokenizer(folder: str, args: dict[str, Any]) -> "PreTrainedTokenizerBase":
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=bool(args.get("trust_remote_code")))
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def _turns(row: dict[str, Any], supervise: str) -> Iterator[tuple[str, bool, bool]]:
    """Each one's text, whether the end token follows it, and whether it is supervised."""
    messages = row.get("messages") or [{"role": "assistant", "content": row["text"]}]
    prompts = supervise == "all" or bool(row.get("train_on_prompt"))
    if tools := row.get("tools"):
        yield f"Tools: {json.dumps(tools, ensure_ascii=False)}\n", False, prompts
    for message, following in zip(messages, [*messages[1:], None], strict=True):
        if message["role"] == "assistant":
            calls = (
                json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ())
            )
            learnt = "weight" not in message and (supervise != "last-answer" or not following)
            yield message["content"] + "".join(calls), True, learnt
        else:
            cue = "Assistant:" if following and following["role"] == "assistant" else ""
            yield f"{_SPEAKERS[message['role']]}: {message['content']}\n{cue}", False, prompts


def encode(
    tokenizer: "PreTrainedTokenizerBase",
    row: dict[str, Any],
    length: int | None = None,
    supervise: str = "answers",
    tokens_of: Callable[[str], list[int]] | None = None,
) -> dict[str, list[int]]:
    """A plain template, which works for models that have none of their own."""
    ids: list[int] = []
    labels: list[int] = []
    for text, ends, supervised in _turns(row, supervise):
        own = tokens_of(text) if tokens_of else tokenizer(text, add_special_tokens=False)["input_ids"]
        tokens = own + [tokenizer.eos_token_id] * ends
        ids += tokens
        labels += tokens if supervised else [IGNORED] * len(tokens)
    limit = length or tokenizer.model_max_length
    ids, labels = ids[:limit], labels[:limit]
    return {"input_ids": ids, "attention_mask": [1] * len(ids), "labels": labels}
