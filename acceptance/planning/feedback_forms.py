"""Rows for KTO: an answer that is desirable or not, as TRL, LLaMA-Factory or ms-swift keep it."""

from typing import Any

from acceptance.planning.pair_forms import as_pair, is_pair
from acceptance.planning.row_forms import Row, as_row, refuse_media

_LABELS = ("label", "kto_tag")
_WORDS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


def _label(value: Row) -> bool:
    given = [value[key] for key in _LABELS if value.get(key) not in (None, "")]
    if not given:
        raise ValueError("a row for KTO needs 'label' or 'kto_tag', or else 'chosen' and 'rejected'")
    labels = {_WORDS.get(str(one).strip().lower()) for one in given}
    if None in labels:
        raise ValueError(f"the label {given[0]!r} is not true or false")
    if len(labels) > 1:
        raise ValueError("'label' and 'kto_tag' disagree")
    return labels == {True}


def as_feedback(value: Any) -> list[Row]:
    """A pair gives two rows. Raises ValueError."""
    if not isinstance(value, dict):
        raise ValueError("a row must be a JSON object")
    refuse_media(value)
    if is_pair(value):
        pair = as_pair(value)
        tools = {"tools": pair["tools"]} if "tools" in pair else {}
        sides = (("chosen", True), ("rejected", False))
        return [{"messages": pair["prompt"] + pair[side], "kto_tag": tag} | tools for side, tag in sides]
    label = _label(value)
    row = as_row({key: item for key, item in value.items() if key not in _LABELS})
    if "messages" not in row:
        raise ValueError("a row for KTO needs a prompt and an answer, and this one has 'text'")
    if "weight" in row["messages"][-1]:
        raise ValueError("the answer that is labelled cannot have 'weight' 0")
    refuse_media(row)
    messages = [{key: item for key, item in turn.items() if key != "weight"} for turn in row["messages"]]
    return [row | {"messages": messages, "kto_tag": label}]


def with_trls_keys(row: Row) -> Row:
    return row | {"prompt": row["messages"][:-1], "completion": row["messages"][-1:], "label": row["kto_tag"]}
