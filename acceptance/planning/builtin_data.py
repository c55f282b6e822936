"""The built-in rows. Their lengths are very uneven on purpose: tidy data hides a wrong average."""

from typing import Any

_THINGS = ("lanterns", "ferries", "orchards", "kettles", "glaciers", "violins", "beehives")
_WORDS = ("the", "count", "was", "checked", "twice", "and", "written", "in", "the", "blue", "book")
_ANSWER_WORDS = (0, 17, 1, 6, 0, 24, 3, 0, 11, 2, 20)
_HOLDOUT_ROWS = 7  # Divides evenly over no small number of ranks.
_HOLDOUT_START = 90_000


def _row(index: int) -> dict[str, Any]:
    thing = _THINGS[index % len(_THINGS)]
    words = [_WORDS[(index + at) % len(_WORDS)] for at in range(_ANSWER_WORDS[index % len(_ANSWER_WORDS)])]
    answer = " ".join([f"Just {index * 7 % 90 + 10}", *words]) + "."
    return {
        "messages": [
            {"role": "user", "content": f"Q{index}: how many {thing}?"},
            {"role": "assistant", "content": answer},
        ]
    }


def training_rows(global_batch: int, accumulation: int, *, unmasked: bool) -> list[dict[str, Any]]:
    """Three steps an epoch. The last has one micro-batch, which is a row short on large batches."""
    count = global_batch * (2 * accumulation + 1) - (global_batch > 2)
    rows = [_row(index) for index in range(count)]
    if unmasked:
        for index, row in enumerate(rows):
            row["train_on_prompt"] = index % 2 == 0
    return rows


def holdout_rows() -> list[dict[str, Any]]:
    return [_row(_HOLDOUT_START + index) for index in range(_HOLDOUT_ROWS)]
