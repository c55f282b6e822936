"""The built-in rows. Their lengths are very uneven on purpose: tidy data hides a wrong average."""

import itertools
from typing import Any

_THINGS = ("lanterns", "ferries", "orchards", "kettles", "glaciers", "violins", "beehives")
_WORDS = ("the", "count", "was", "checked", "twice", "and", "written", "in", "the", "blue", "book")
_ANSWER_WORDS = (0, 17, 1, 6, 0, 24, 3, 0, 11, 2, 20)
_SCRIPTS = ("Grüße, façade", "多少？", "Сколько 🙂", "كم ١٢ 👩‍🔬")  # noqa: RUF001
_VERDICTS = ("fine", "broken", "missing")
_CLASSES = (0, 1, 0, 0, 2, 0, 0)
_HOLDOUT_ROWS = 7  # Divides evenly over no small number of ranks.
_HOLDOUT_START = 90_000
_DOCUMENT_LENGTHS = (0.3, 0.02, 2.3, 0.11, 0.7, 0.05, 1.1)
"""In sequences."""
_UNSPLIT_LENGTH = 100
_CHARACTERS_PER_TOKEN = 5


def plain_row(index: int) -> dict[str, Any]:
    thing = _THINGS[index % len(_THINGS)]
    words = [_WORDS[(index + at) % len(_WORDS)] for at in range(_ANSWER_WORDS[index % len(_ANSWER_WORDS)])]
    answer = " ".join([f"Just {index * 7 % 90 + 10}", *words]) + "."
    return {
        "messages": [
            {"role": "user", "content": f"Q{index}: how many {thing}?"},
            {"role": "assistant", "content": answer},
        ]
    }


def _chat(index: int) -> dict[str, Any]:
    """Of any five in a row: one with a system prompt, one with two exchanges, and two that are not ASCII."""
    prompt, answer = messages = plain_row(index)["messages"]
    if index % 5 == 0:
        messages.insert(0, {"role": "system", "content": f"You are clerk {index}.\nBe brief."})
    elif index % 5 == 2:
        messages += [{"role": "user", "content": f"Is Q{index} sure?"}, answer | {"content": "Yes,  quite."}]
    elif index % 5 > 2:
        prompt["content"] += f" {_SCRIPTS[index % len(_SCRIPTS)]}"
        answer["content"] = f"{_SCRIPTS[(index + 1) % len(_SCRIPTS)]} {answer['content']}"
    return {"messages": messages}


def row_count(global_batch: int, accumulation: int) -> int:
    """Three steps an epoch. The last has one micro-batch, which is a row short on large batches."""
    return global_batch * (2 * accumulation + 1) - (global_batch > 2)


def training_rows(count: int, *, unmasked: bool = False, chat: bool = False) -> list[dict[str, Any]]:
    rows = [(_chat if chat else plain_row)(index) for index in range(count)]
    if unmasked:
        for index, row in enumerate(rows):
            row["train_on_prompt"] = index % 2 == 0
    return rows


def _document(index: int, characters: float) -> str:
    """Every line has the document's number and its own, so that any piece of it tells where it is from."""
    text = f"Log {index}."
    for line in itertools.count():
        if len(text) >= characters:
            break
        thing, verdict = _THINGS[(index + line) % len(_THINGS)], _VERDICTS[line * line % len(_VERDICTS)]
        aside = f", {_SCRIPTS[index % len(_SCRIPTS)]}" if (index + line) % 5 == 4 else ""
        text += f"{' ' if line % 3 else chr(10)}The {thing} {index}-{line} were {verdict}{aside}."
    return text


def is_bytewise(model: str) -> bool:
    """Tells whether the model's tokenizer has a token for each byte."""
    return model.startswith("tiny:") and "/" not in model


def characters_in(tokens: int, bytewise: bool) -> int:
    """Returns enough text for that many tokens of any usual tokenizer."""
    return tokens * (1 if bytewise else _CHARACTERS_PER_TOKEN)


def documents(count: int, length: int | None, bytewise: bool, start: int = 0) -> list[dict[str, Any]]:
    """Returns `count` rows of text, or with a packed sequence's `length`, enough for so many of those."""
    size = characters_in(length or _UNSPLIT_LENGTH, bytewise)
    texts: list[str] = []
    characters = 0
    while characters < size * count if length else len(texts) < count:
        share = _DOCUMENT_LENGTHS[len(texts) % len(_DOCUMENT_LENGTHS)]
        texts.append(_document(start + len(texts), share * size))
        characters += len(texts[-1])
    return [{"text": text} for text in texts]


def held_out_documents(length: int | None, bytewise: bool) -> list[dict[str, Any]]:
    return documents(_HOLDOUT_ROWS, length, bytewise, _HOLDOUT_START)


def holdout_rows() -> list[dict[str, Any]]:
    return [plain_row(_HOLDOUT_START + index) for index in range(_HOLDOUT_ROWS)]


def _labelled(index: int, head: str) -> dict[str, Any]:
    """Most rows are of one class, so that a few steps can learn something even with a random model."""
    label = _CLASSES[index % len(_CLASSES)]
    filler = [_WORDS[(index + at) % len(_WORDS)] for at in range(_ANSWER_WORDS[index % len(_ANSWER_WORDS)])]
    words = [f"Q{index}", _THINGS[index % len(_THINGS)], "were", _VERDICTS[label], *filler]
    if head == "sequence-classification":
        return {"text": " ".join(words), "label": label}
    return {"text": " ".join(words), "tokens": words, "labels": [1, 2, *[0] * (len(words) - 2)]}


def with_classes(count: int, head: str, *, held_out: bool = False) -> list[dict[str, Any]]:
    """Returns rows for a classifier: a text with its class, or words with a tag each."""
    start = _HOLDOUT_START if held_out else 0
    return [_labelled(start + index, head) for index in range(count)]


def as_pairs(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The rejected answer is at times the shorter one, and at times the longer."""
    return [
        {
            "prompt": row["messages"][:-1],
            "chosen": row["messages"][-1:],
            "rejected": [{"role": "assistant", "content": f"No idea{', sorry' * (at * 5 % 7)} ({at})."}],
            **({"images": row["images"]} if "images" in row else {}),
        }
        for at, row in enumerate(rows)
    ]


def as_feedback(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Three in five are desirable, so that a wrong weight shows."""
    return [row | {"kto_tag": at % 5 not in (1, 3)} for at, row in enumerate(rows)]


def as_prompts(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [row | {"prompt": row["messages"][:-1]} for row in rows]
