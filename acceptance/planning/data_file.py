"""Reads a case's own data, and writes rows in the one form that jobs read."""

import gzip
import io
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from acceptance.errors import UsageError
from acceptance.planning.columns import left_out, with_usual_names
from acceptance.planning.feedback_forms import as_feedback, with_trls_keys
from acceptance.planning.labelled_forms import as_labelled
from acceptance.planning.pair_forms import as_pair, is_pair
from acceptance.planning.pictures import with_images_read
from acceptance.planning.prompt_forms import as_prompt, prompt_texts
from acceptance.planning.row_forms import Row, as_row, texts_of
from acceptance.planning.table_file import table_rows
from acceptance.planning.yaml_file import read_text
from acceptance.probe.objectives import ON_ROLLOUTS

MAX_BYTES = 32 * 2**20
MAX_ROWS = 10_000
MAX_IMAGE_BYTES = 64 * 2**20

Placed = Iterator[tuple[str, Any]]
"""Each row, with where it stands."""
_FIX = "Correct or remove that row."


@dataclass(frozen=True)
class Data:
    rows: list[Row]
    left_out: tuple[str, ...] = ()
    """The columns that training never sees."""


def _object(pairs: list[tuple[str, Any]]) -> Row:
    value = dict(pairs)
    if len(value) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"two keys are named {next(key for key in keys if keys.count(key) > 1)!r}")
    return value


def _decoded(path: Path, text: str, first_line: int) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_object)
    except json.JSONDecodeError as error:
        raise UsageError(
            f"{path}, line {first_line + error.lineno - 1}: this is not JSON ({error.msg}).",
            "Correct it there. A file holds one row on each line, or all its rows in one array.",
        ) from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path}, from line {first_line} on: {error}.", _FIX) from None


def _json_array(path: Path, text: str) -> Placed:
    for number, value in enumerate(_decoded(path, text, first_line=1), start=1):
        yield f"row {number}", value


def _json_lines(path: Path, text: str) -> Placed:
    for number, line in enumerate(io.StringIO(text, newline=None), start=1):
        if line.strip():
            yield f"line {number}", _decoded(path, line.strip(), first_line=number)


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object the keys of all the others in its column."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _cells(column: Any) -> list[Any]:
    """Python has no value for some of Arrow's, such as nanoseconds. Their type stands in, and is no text."""
    try:
        return list(column.to_pylist())
    except (ValueError, OverflowError):
        return [column.type] * len(column)


def _parquet(path: Path) -> Placed:
    import pyarrow.parquet

    number = size = 0
    try:
        for batch in pyarrow.parquet.ParquetFile(path).iter_batches(256):
            if (size := size + batch.nbytes) > MAX_BYTES:
                raise UsageError(f"{path} holds more than {MAX_BYTES >> 20} MiB.", "Use a sample of it.")
            for cells in zip(*map(_cells, batch.columns), strict=True):
                number += 1
                yield (
                    f"row {number}",
                    _without_nulls(_object(list(zip(batch.schema.names, cells, strict=True)))),
                )
    except (OSError, ValueError, pyarrow.ArrowException) as error:
        raise UsageError(f"Cannot read {path} as Parquet: {error}", "Check the path and the file.") from None


def _lines(text: str) -> Placed:
    for number, line in enumerate(io.StringIO(text, newline=None), start=1):
        yield f"line {number}", {"text": line.removesuffix("\n")}


def _values_in(path: Path) -> Placed:
    name = path.name.lower()
    if name.endswith(".parquet"):
        return _parquet(path)
    text = read_text(path, "data file", MAX_BYTES, gzip.open if name.endswith(".gz") else open)
    suffix = Path(name.removesuffix(".gz")).suffix
    if suffix in (".csv", ".tsv"):
        return table_rows(path, text, "," if suffix == ".csv" else "\t")
    if suffix == ".txt" and not text.lstrip().startswith(("[", "{")):
        return _lines(text)
    return _json_array(path, text) if text.lstrip().startswith("[") else _json_lines(path, text)


def _is_blank(value: Any) -> bool:
    return isinstance(value, dict) and all(item is None or not str(item).strip() for item in value.values())


def _rows_in(value: Any, classifier: str | None, objective: str | None) -> list[Row]:
    if objective in ON_ROLLOUTS:
        return [as_prompt(value)]
    if objective == "kto":
        return as_feedback(value)
    if classifier:
        return [as_labelled(value, classifier)]
    return [as_pair(value) if is_pair(value) else as_row(value)]


def _ensure_unambiguous(row: Row, earlier: dict[str, Row], objective: str | None) -> None:
    """The probe knows a row by the text that reaches the model."""
    if objective in ON_ROLLOUTS and earlier.setdefault(json.dumps(prompt_texts(row)), row) != row:
        raise ValueError(
            "an earlier row has the same prompt and other columns, so a reward could take either"
        )
    if objective == "kto" and earlier.setdefault(json.dumps(texts_of(row)), row)["kto_tag"] != row["kto_tag"]:
        raise ValueError("an earlier row has the same text and the other label")


@dataclass(frozen=True)
class Form:
    """What a case needs its rows to be."""

    row_bytes: int | None = None
    classifier: str | None = None
    """The head, if the rows are to have classes."""
    objective: str | None = None
    first: int | None = None
    """Set if only so many of the file's rows are taken."""


def _ensure_fit(row: Row, first: Row, form: Form) -> None:
    if is_pair(row) != is_pair(first):
        raise ValueError("pairs and rows with one answer cannot stand in the same file")
    json.dumps(row)  # Parquet has kinds of values that a job could not be handed.
    texts = prompt_texts(row) if form.objective in ON_ROLLOUTS else texts_of(row)
    if form.row_bytes and sum(len(text.encode()) for text in texts) > form.row_bytes:
        raise ValueError(f"the row is too long for a tiny model, which takes {form.row_bytes:,} bytes")


def data_from(path: Path, values: Iterable[tuple[str, Any]], form: Form, image_folder: Path) -> Data:
    rows: list[Row] = []
    by_text: dict[str, Row] = {}
    unused: dict[str, None] = {}
    image_bytes = 0
    for_rewards = form.objective in ON_ROLLOUTS
    for place, given in values:
        try:
            value = with_usual_names(given, for_rewards=for_rewards)
            found = _rows_in(value, form.classifier, form.objective)
            unused |= dict.fromkeys(() if for_rewards else left_out(value, found))
            for row in found:
                rows.append(with_images_read(row, image_folder))
                image_bytes += sum(map(len, rows[-1].get("images") or ()))
                _ensure_fit(rows[-1], rows[0], form)
                _ensure_unambiguous(row, by_text, form.objective)
        except (ValueError, TypeError, RecursionError) as error:
            raise UsageError(f"{path}, {place}: {error}.", _FIX) from None
        if len(rows) > MAX_ROWS:
            raise UsageError(f"{path} has more than {MAX_ROWS:,} rows.", "Use a sample of it.")
        if image_bytes > MAX_IMAGE_BYTES * 4 / 3:  # They are in base64.
            raise UsageError(
                f"{path} has more than {MAX_IMAGE_BYTES >> 20} MiB of images.", "Use a sample of it."
            )
    if not rows:
        raise UsageError(f"The data file {path} has no rows.", "Add some, or use the built-in data.")
    return Data(rows, tuple(unused))


class DataFiles:
    """Reads each file once, for all the cases of a config."""

    def __init__(self) -> None:
        self._values: dict[Path, list[tuple[str, Any]] | UsageError] = {}
        self._data: dict[tuple[Path, Form], Data] = {}

    def values(self, path: Path) -> list[tuple[str, Any]]:
        """Returns the rows as the file has them, each with its place, up to one more than the limit."""
        if path not in self._values:
            try:
                filled = (entry for entry in _values_in(path) if not _is_blank(entry[1]))
                self._values[path] = list(islice(filled, MAX_ROWS + 1))
            except UsageError as error:
                self._values[path] = error
        found = self._values[path]
        if isinstance(found, UsageError):
            raise found
        return found

    def read(self, path: Path, form: Form) -> Data:
        if (path, form) not in self._data:
            self._data[path, form] = data_from(path, self.values(path)[: form.first], form, path.parent)
        return self._data[path, form]


def _alpaca(row: Row) -> Row | None:
    messages = row.get("messages", [])
    if [message["role"] for message in messages] not in (
        ["user", "assistant"],
        ["system", "user", "assistant"],
    ):
        return None
    *system, prompt, answer = texts_of(row)
    return {"instruction": prompt, "input": "", "output": answer} | dict(
        zip(["system"], system, strict=False)
    )


def as_json_lines(rows: list[Row], *, as_they_are: bool = False) -> str:
    """With the alpaca keys beside the messages, when every row is a single exchange."""
    if not as_they_are:
        if all(beside := [_alpaca(row) or {} for row in rows]):
            rows = [row | keys for row, keys in zip(rows, beside, strict=True)]
        rows = [with_trls_keys(row) if "kto_tag" in row else row for row in rows]
    return "".join(json.dumps(row) + "\n" for row in rows)
