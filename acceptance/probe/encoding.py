"""Turns a row into tokens, with the answers alone supervised."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

IGNORED = -100
_SPEAKERS = {"system": "System", "user": "Human"}


def load_tokenizer(folder: str, args: dict[str, Any]) -> "PreTrainedTokenizerBase":
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=bool(args.get("trust_remote_code")))
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def encode(
    tokenizer: "PreTrainedTokenizerBase", row: dict[str, Any], length: int | None = None
) -> dict[str, list[int]]:
    """A plain template, which works for models that have none of their own."""
    ids: list[int] = []
    labels: list[int] = []
    for message in row["messages"]:
        answer = message["role"] == "assistant"
        text = message["content"] if answer else f"{_SPEAKERS[message['role']]}: {message['content']}\n"
        text += "Assistant:" if message["role"] == "user" else ""
        tokens = tokenizer(text, add_special_tokens=False)["input_ids"]
        tokens += [tokenizer.eos_token_id] if answer else []
        ids += tokens
        labels += tokens if answer or row.get("train_on_prompt") else [IGNORED] * len(tokens)
    limit = length or tokenizer.model_max_length
    ids, labels = ids[:limit], labels[:limit]
    return {"input_ids": ids, "attention_mask": [1] * len(ids), "labels": labels}
