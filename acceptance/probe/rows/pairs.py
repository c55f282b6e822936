"""Finds the data's pairs among a batch's sequences."""

from collections import Counter
from typing import Any

from .corpus import Corpus
from .row_finder import Match


def sides_of(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Each pair as two rows: the chosen one, then the rejected one."""
    return [
        {"messages": row["prompt"] + row[side]} | ({"tools": row["tools"]} if "tools" in row else {})
        for row in rows
        for side in ("chosen", "rejected")
    ]


class PairFinder:
    def __init__(self, corpus: Corpus) -> None:
        firsts = [min(variants) for variants in corpus.variants]
        keys = list(zip(firsts[::2], firsts[1::2], strict=True))
        self._pairs = {key: at for at, key in reversed(list(enumerate(keys)))}
        self.copies = {self._pairs[key]: count for key, count in Counter(keys).items() if count > 1}

    def _arranged(
        self, rows: list[int | None], places: list[tuple[int, int]]
    ) -> list[tuple[int, int, int]] | None:
        found = []
        for one, other in places:
            if rows[one] is None or rows[other] is None:
                found.append((one, other, -1))
            elif ways := [way for way in ((one, other), (other, one)) if self._key(rows, way) in self._pairs]:
                found.append((*ways[0], self._pairs[self._key(rows, ways[0])]))
            else:
                return None
        return found

    @staticmethod
    def _key(rows: list[int | None], way: tuple[int, int]) -> Any:
        return rows[way[0]], rows[way[1]]

    def find(self, matches: list[list[Match]]) -> list[tuple[int, int, int]] | None:
        """Each pair's chosen sequence, rejected one, and row or -1. None if they are no pairs."""
        rows = [own[0].row if len(own) == 1 and own[0].known else None for own in matches]
        half, odd = divmod(len(rows), 2)
        halves, neighbours = (
            [(at, half + at) for at in range(half)],
            [(2 * at, 2 * at + 1) for at in range(half)],
        )
        return None if odd else self._arranged(rows, halves) or self._arranged(rows, neighbours)
