"""Rows for a classifier: a text with its class, or words with a tag each."""

from typing import Any

from acceptance.planning.row_forms import Row, parsed, refuse_media

_TEXTS = ("text", "sentence")
_TAGS = ("labels", "ner_tags", "tags")
_MOST_CLASSES = 1000


def _class(value: Any) -> int | str:
    """A table has numbers as text."""
    if isinstance(value, str) and value.strip():
        return int(value) if value.strip().lstrip("-").isdecimal() else value.strip()
    if isinstance(value, int):
        return int(value)
    raise ValueError(f"{value!r} is not a class: write a whole number or a name")


def _with_class(value: Row) -> Row:
    text = next((value[key] for key in _TEXTS if value.get(key)), None)
    if not isinstance(text, str) or not text.strip() or value.get("label") is None:
        raise ValueError("a row for sequence classification needs 'text' and 'label'")
    return {"text": text, "label": _class(value["label"])}


def _with_tags(value: Row) -> Row:
    words = parsed(value.get("tokens"), "tokens")
    tags = parsed(next((value[key] for key in _TAGS if value.get(key)), None), "labels")
    if not (isinstance(words, list) and isinstance(tags, list) and words):
        raise ValueError("a row for token classification needs the lists 'tokens' and 'labels'")
    if len(words) != len(tags):
        raise ValueError(f"there are {len(words)} tokens and {len(tags)} labels")
    if not all(isinstance(word, str) and word.strip() for word in words):
        raise ValueError("each of 'tokens' must be a word")
    return {"text": " ".join(words), "tokens": words, "labels": list(map(_class, tags))}


def as_labelled(value: Any, head: str) -> Row:
    """Raises ValueError."""
    if not isinstance(value, dict):
        raise ValueError("a row must be a JSON object")
    refuse_media(value)
    row = _with_class(value) if head == "sequence-classification" else _with_tags(value)
    for one in classes_of(row):
        if isinstance(one, int) and not 0 <= one < _MOST_CLASSES:
            raise ValueError(f"the class {one} is not between 0 and {_MOST_CLASSES - 1}")
    return row


def is_labelled(row: Row) -> bool:
    return "label" in row or "labels" in row


def classes_of(row: Row) -> list[Any]:
    return [row["label"]] if "label" in row else list(row.get("labels", ()))


def numbered(rows: list[Row], among: list[Row]) -> list[Row]:
    """Returns the rows with each named class as its place among all names, in alphabetical order."""
    classes = {one for row in among for one in classes_of(row)}
    if all(isinstance(one, int) for one in classes):
        return rows
    number = {name: at for at, name in enumerate(sorted(classes, key=str))}
    return [
        row
        | (
            {"label": number[row["label"]]}
            if "label" in row
            else {"labels": [number[tag] for tag in row["labels"]]}
        )
        for row in rows
    ]
