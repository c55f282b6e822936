"""Reads a case's own data, and writes rows in the one form that jobs read."""

import csv
import gzip
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from acceptance.errors import UsageError
from acceptance.planning.pair_forms import as_pair, is_pair
from acceptance.planning.row_forms import Row, as_row, texts_of
from acceptance.planning.yaml_file import read_text

MAX_BYTES = 32 * 2**20
MAX_ROWS = 10_000

Placed = Iterator[tuple[str, Any]]
"""Each row, with where it stands."""
_SPACE = re.compile(r"\s*")
_FIX = "Correct or remove that row."


def _values(text: str) -> Iterator[tuple[int, Any]]:
    """Each row of a JSON array or of JSON Lines, with its offset."""
    decoder = json.JSONDecoder()

    def skip(at: int) -> int:
        match = _SPACE.match(text, at)
        return match.end() if match else at

    at = skip(0)
    if not text.startswith("[", at):
        while at < len(text):
            try:
                value, end = decoder.raw_decode(text, at)
            except json.JSONDecodeError as error:
                # A row that is cut short swallows the next line; the fault is where the row starts.
                raise json.JSONDecodeError(error.msg, text, at) from None
            yield at, value
            at = skip(end)
        return
    json.loads(text)
    at = skip(at + 1)
    while text[at] != "]":
        value, end = decoder.raw_decode(text, at)
        yield at, value
        at = skip(end)
        at = skip(at + 1) if text[at] == "," else at


def _json(path: Path, text: str) -> Placed:
    text, line, counted = text.replace("\r\n", "\n").replace("\r", "\n"), 1, 0
    try:
        for offset, value in _values(text):
            line, counted = line + text.count("\n", counted, offset), offset
            yield f"line {line}", value
    except json.JSONDecodeError as error:
        raise UsageError(f"{path}, line {error.lineno}: this is not JSON ({error.msg}).", _FIX) from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path}, from line {line} on: {error}.", _FIX) from None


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
    """The file's name says what it is."""
    name = path.name.lower()
    if name.endswith(".parquet"):
        return _parquet(path)
    text = read_text(path, "data file", MAX_BYTES, gzip.open if name.endswith(".gz") else open)
    dialect = {".csv": "excel", ".tsv": "excel-tab"}.get(Path(name.removesuffix(".gz")).suffix)
    return _table(path, text, dialect) if dialect else _json(path, text)


def read_rows(path: Path, row_bytes: int | None = None) -> list[Row]:
    rows: list[Row] = []
    for place, value in _placed(path):
        try:
            rows.append(as_pair(value) if is_pair(value) else as_row(value))
            if is_pair(rows[-1]) != is_pair(rows[0]):
                raise ValueError("pairs and rows with one answer cannot stand in the same file")
            json.dumps(rows[-1])  # Parquet has kinds of values that a job could not be handed.
            if row_bytes and sum(len(text.encode()) for text in texts_of(rows[-1])) > row_bytes:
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


def as_json_lines(rows: list[Row]) -> str:
    """With the alpaca keys beside the messages, when every row is a single exchange."""
    if all(beside := [_alpaca(row) or {} for row in rows]):
        rows = [row | keys for row, keys in zip(rows, beside, strict=True)]
    return "".join(json.dumps(row) + "\n" for row in rows)
