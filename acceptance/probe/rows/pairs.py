"""Finds the data's pairs among a batch's sequences."""

from collections import Counter
from typing import Any, NamedTuple

from .corpus import Corpus
from .turns import Match


def sides_of(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Each pair as two rows: the chosen one, then the rejected one."""
    return [
        {"messages": row["prompt"] + row[side]} | {key: row[key] for key in ("tools", "images") if key in row}
        for row in rows
        for side in ("chosen", "rejected")
    ]


class FoundPair(NamedTuple):
    chosen: int
    rejected: int
    """Both are numbers of sequences in the batch."""
    row: int
    """It is -1 if a side is not known."""


class PairFinder:
    def __init__(self, corpus: Corpus) -> None:
        firsts = [min(variants) for variants in corpus.variants]
        sides = list(zip(firsts[::2], firsts[1::2], strict=True))
        self._rows: dict[tuple[int, int], int] = {}
        """By its chosen and its rejected side, the first row that has both."""
        for row, both in enumerate(sides):
            self._rows.setdefault(both, row)
        self.copies = {self._rows[both]: count for both, count in Counter(sides).items() if count > 1}

    def _arranged(self, sides: list[int | None], places: list[tuple[int, int]]) -> list[FoundPair] | None:
        found = []
        for first, second in places:
            first_side = sides[first]
            second_side = sides[second]
            if first_side is None or second_side is None:
                found.append(FoundPair(first, second, -1))
            elif (first_side, second_side) in self._rows:
                found.append(FoundPair(first, second, self._rows[first_side, second_side]))
            elif (second_side, first_side) in self._rows:
                found.append(FoundPair(second, first, self._rows[second_side, first_side]))
            else:
                return None
        return found

    def find(self, matches: list[list[Match]]) -> list[FoundPair] | None:
        """Takes the matches of each sequence of a batch. Returns None if they are no pairs."""
        sides = [found[0].row if len(found) == 1 and found[0].known else None for found in matches]
        if len(sides) % 2:
            return None
        count = len(sides) // 2
        in_halves = [(pair, count + pair) for pair in range(count)]
        as_neighbours = [(2 * pair, 2 * pair + 1) for pair in range(count)]
        return self._arranged(sides, in_halves) or self._arranged(sides, as_neighbours)
