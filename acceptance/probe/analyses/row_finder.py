"""Finds the data's rows in decoded training sequences, whatever template the trainer wrapped them in."""

import unicodedata
from collections import Counter
from dataclasses import dataclass, replace

_SHORTEST_PREFIX = 4

Turns = tuple[tuple[bool, str], ...]
"""Each turn of a row: whether it is an answer, and its squashed text."""


def squash(text: str) -> str:
    """Templates and tokenizers add and drop white space freely, so it is left out."""
    return "".join(unicodedata.normalize("NFKC", text).split())


@dataclass(frozen=True)
class Match:
    row: int
    spans: list[tuple[bool, int, int]]
    """For each turn that was found: whether it is an answer, its start and its end."""
    complete: bool
    alike: int
    """How many rows of the data the sequence could be. `row` is the first of them."""

    @property
    def length(self) -> int:
        return sum(end - start for _, start, end in self.spans)


def _place(text: str, marks: str, part: str, start: int, stop: int, supervised: bool) -> int:
    """The first place of `part`, unless a later one is labelled as it should be.

    A short answer such as "a" also stands in the template's own words.
    """
    first = at = text.find(part, start, stop)
    for _ in range(8):
        if at < 0:
            break
        if ("0" if supervised else "1") not in marks[at : at + len(part)]:
            return at
        at = text.find(part, at + 1, min(stop, first + len(part) + 64))
    return first


def _longest_prefix(text: str, part: str, start: int, stop: int) -> str:
    low, high = 0, len(part)
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if text.find(part[:middle], start, stop) >= 0 else (low, middle - 1)
    return part[:low] if low >= min(_SHORTEST_PREFIX, len(part)) else ""


class RowFinder:
    def __init__(self, rows: list[Turns]) -> None:
        self._rows: dict[Turns, int] = {}
        self._copies = Counter(rows)
        for index, turns in enumerate(rows):
            self._rows.setdefault(turns, index)

    def _match(self, turns: Turns, text: str, marks: str, start: int, stop: int, cut: bool) -> Match | None:
        spans: list[tuple[bool, int, int]] = []
        complete = True
        for answer, part in turns:
            wanted = _longest_prefix(text, part, start, stop) if cut else part
            at = _place(text, marks, wanted, start, stop, answer) if wanted or not part else -1
            complete = complete and wanted == part
            if at < 0:
                return Match(self._rows[turns], spans, False, self._copies[turns]) if cut and spans else None
            spans.append((answer, at, at + len(wanted)))
            start = at + len(wanted)
        # In a packed sequence, the first place of a prompt may belong to another row with that prompt.
        for index in reversed(range(len(spans) - 1)):
            answer, at, end = spans[index]
            later = text.rfind(text[at:end], at, spans[index + 1][1])
            if not answer and "1" in marks[end:later]:
                spans[index] = (answer, later, later + end - at)
        return Match(self._rows[turns], spans, complete, self._copies[turns])

    def _whole_rows(self, text: str, marks: str, start: int, stop: int, pool: list[Turns]) -> list[Match]:
        """The best row, then those packed on either side of it."""
        if "1" not in marks[start:stop] and stop - start < len(text):
            return []
        found = [match for turns in pool if (match := self._match(turns, text, marks, start, stop, False))]
        if not found:
            return []
        # Among rows that share a prompt, the one whose answer follows it most closely is the right one.
        best = max(found, key=lambda match: 2 * match.length - (match.spans[-1][2] - match.spans[0][1]) / 8)
        left = self._whole_rows(text, marks, start, best.spans[0][1], pool)
        return [*left, best, *self._whole_rows(text, marks, best.spans[-1][2], stop, pool)]

    def find(self, text: str, marks: str) -> list[Match]:
        """`marks` has a 1 for each supervised character of `text`, and a 0 for each other."""
        pool = [turns for turns in self._rows if turns[0][1] in text]
        whole = self._whole_rows(text, marks, 0, len(text), pool)
        covered = sum(match.length for match in whole)
        if 2 * covered >= len(text):
            return whole
        # Little is accounted for: the trainer may have cut a long row short.
        pool = [turns for turns in self._rows if turns[0][1][:_SHORTEST_PREFIX] in text]
        cut = [match for turns in pool if (match := self._match(turns, text, marks, 0, len(text), True))]
        best = max(cut, key=lambda match: match.length, default=None)
        if best is None or best.length <= covered:
            return whole
        return [replace(best, alike=sum(match.alike for match in cut if match.length == best.length))]
