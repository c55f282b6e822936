"""Reads CSV and TSV as spreadsheets and people write them."""

import csv
import io
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from acceptance.errors import UsageError
from acceptance.planning.columns import is_known

_SEPARATORS = ",;\t|"
_MOST_TITLE_ROWS = 20
_QUOTING = 'Put that cell between double quotes, and write each quote within it twice ("").'


class _Record(NamedTuple):
    line: int
    """The first that it stands on."""
    cells: list[str]


def _reader(text: str, separator: str, *, spaced: bool, strict: bool) -> Any:
    return csv.reader(
        io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=spaced, strict=strict
    )


def _separator_and_titles(text: str, usual: str) -> tuple[str, int]:
    """The header is the row that names the most columns which we know. Rows above it are titles."""
    best, most = (usual, 0), 0
    for separator in usual + _SEPARATORS:
        rows = islice(_reader(text, separator, spaced=True, strict=False), _MOST_TITLE_ROWS)
        for number, cells in enumerate(rows):
            known = sum(map(is_known, cells))
            if known > most:
                best, most = (separator, number), known
    return best


def _has_spaces_after_separators(text: str, separator: str, titles: int) -> bool:
    """Otherwise such a space belongs to the cell, as it may in a completion."""
    plain = list(_reader(text, separator, spaced=False, strict=False))[titles:]
    spaced = list(_reader(text, separator, spaced=True, strict=False))[titles:]
    if plain[:1] != spaced[:1]:
        return True
    trimmed = [[[cell.lstrip(" ") for cell in cells] for cells in rows] for rows in (plain, spaced)]
    return trimmed[0] != trimmed[1]


def _records(path: Path, text: str, separator: str, titles: int) -> Iterator[_Record]:
    spaced = _has_spaces_after_separators(text, separator, titles)
    reader = _reader(text, separator, spaced=spaced, strict=True)
    line = 1
    try:
        for number, cells in enumerate(reader):
            if number >= titles and any(cell.strip() for cell in cells):
                yield _Record(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise UsageError(f"{path}, line {line}: a quote is out of place ({error}).", _QUOTING) from None


def _names(path: Path, header: _Record) -> list[str]:
    names = [cell.strip() for cell in header.cells]
    folded = [name.casefold() for name in names if name]
    for name in (name for name in folded if folded.count(name) > 1):
        raise UsageError(
            f"{path}, line {header.line}: two columns are named {name!r}.", "Rename or remove one of them."
        )
    return [name or f"Unnamed: {number}" for number, name in enumerate(names)]


def _swallows_rows(record: _Record, width: int) -> bool:
    """Many programs write TSV with no quoting, so a text that opens a quote runs on through later rows."""
    later_lines = [line.split("\t") for line in "\t".join(record.cells).split("\n")[1:]]
    has_tabs = any("\t" in cell.partition("\n")[2] for cell in record.cells)
    return has_tabs and all(len(cells) == width and cells[0] for cells in later_lines)


def table_rows(path: Path, text: str, usual_separator: str) -> Iterator[tuple[str, dict[str, str]]]:
    """Yields each row with its place. An empty cell is an absent key."""
    # The limit is the whole process's, and wheels' RECORD files are read under it too.
    csv.field_size_limit(max(csv.field_size_limit(), len(text) + 1))
    separator, titles = _separator_and_titles(text, usual_separator)
    records = _records(path, text, separator, titles)
    header = next(records, None)
    names = _names(path, header) if header else []
    for record in records:
        place = f"line {record.line}"
        if any(cell.strip() for cell in record.cells[len(names) :]):
            raise UsageError(
                f"{path}, {place}: it has more cells than the header, which names {names}.", _QUOTING
            )
        if separator == "\t" and _swallows_rows(record, len(names)):
            raise UsageError(
                f"{path}, {place}: a quote opens here, and the next row would be a part of its cell.",
                f"{_QUOTING} If the cell does hold that text, save the file as JSON Lines.",
            )
        if header and record.cells != header.cells:  # Files that were joined repeat it.
            yield place, {name: cell for name, cell in zip(names, record.cells, strict=False) if cell}
