"""Reads a case's own data, and writes rows in the one form that jobs read."""

import csv
import gzip
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from acceptance.errors import UsageError
from acceptance.planning.feedback_forms import as_feedback, with_trls_keys
from acceptance.planning.labelled_forms import as_labelled
from acceptance.planning.pair_forms import as_pair, is_pair
from acceptance.planning.prompt_forms import as_prompt, prompt_texts
from acceptance.planning.row_forms import Row, as_row, texts_of
from acceptance.planning.yaml_file import read_text
from acceptance.probe.objectives import ON_ROLLOUTS

MAX_BYTES = 32 * 2**20
MAX_ROWS = 10_000

Placed = Iterator[tuple[str, Any]]
"""Each row, with where it stands."""
_FIX = "Correct or remove that row."


def _decoded(path: Path, text: str, first_line: int) -> Any:
    try:
        return json.loads(text)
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


def _table(path: Path, text: str, dialect: str) -> Placed:
    csv.field_size_limit(MAX_BYTES)
    reader = csv.DictReader(io.StringIO(text, newline=None), dialect=dialect, strict=True)
    try:
        for cells in reader:
            if None in cells:
                raise csv.Error(f"it has more cells than the header, which names {reader.fieldnames}")
            if any(cell and cell.strip() for cell in cells.values()):
                yield f"line {reader.line_num}", {key.strip(): cell for key, cell in cells.items() if cell}
    except csv.Error as error:
        raise UsageError(
            f"{path}, line {reader.reader.line_num}: {error}.", "Save it as CSV with commas, or as TSV."
        ) from None


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object the keys of all the others in its column."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _parquet(path: Path) -> Placed:
    import pyarrow.parquet

    number = size = 0
    try:
        for batch in pyarrow.parquet.ParquetFile(path).iter_batches(256):
            if (size := size + batch.nbytes) > MAX_BYTES:
                raise UsageError(f"{path} holds more than {MAX_BYTES >> 20} MiB.", "Use a sample of it.")
            for value in batch.to_pylist():
                number += 1
                yield f"row {number}", _without_nulls(value)
    except (OSError, pyarrow.ArrowException) as error:
        raise UsageError(f"Cannot read {path} as Parquet: {error}", "Check the path and the file.") from None


def _placed(path: Path) -> Placed:
    name = path.name.lower()
    if name.endswith(".parquet"):
        return _parquet(path)
    text = read_text(path, "data file", MAX_BYTES, gzip.open if name.endswith(".gz") else open)
    dialect = {".csv": "excel", ".tsv": "excel-tab"}.get(Path(name.removesuffix(".gz")).suffix)
    if dialect:
        return _table(path, text, dialect)
    return _json_array(path, text) if text.lstrip().startswith("[") else _json_lines(path, text)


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


def read_rows(
    path: Path, row_bytes: int | None = None, classifier: str | None = None, objective: str | None = None
) -> list[Row]:
    """`classifier` is the head, if the rows are to have classes."""
    rows: list[Row] = []
    by_text: dict[str, Row] = {}
    texts = prompt_texts if objective in ON_ROLLOUTS else texts_of
    for place, value in _placed(path):
        try:
            for row in _rows_in(value, classifier, objective):
                rows.append(row)
                if is_pair(row) != is_pair(rows[0]):
                    raise ValueError("pairs and rows with one answer cannot stand in the same file")
                json.dumps(row)  # Parquet has kinds of values that a job could not be handed.
                _ensure_unambiguous(row, by_text, objective)
                if row_bytes and sum(len(text.encode()) for text in texts(row)) > row_bytes:
                    raise ValueError(f"the row is too long for a tiny model, which takes {row_bytes:,} bytes")
        except (ValueError, TypeError, RecursionError) as error:
            raise UsageError(f"{path}, {place}: {error}.", _FIX) from None
        if len(rows) > MAX_ROWS:
            raise UsageError(f"{path} has more than {MAX_ROWS:,} rows.", "Use a sample of it.")
    if not rows:
        raise UsageError(f"The data file {path} has no rows.", "Add some, or use the built-in data.")
    return rows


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
