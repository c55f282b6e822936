"""Searches for the ways to read a text as one row, or as several packed ones, and ranks them.

A row's turns stand in order, with gaps between them. A gap that is the template's costs next to nothing,
and any other costs its length. So a reading with a cost below 1 leaves nothing unexplained.
"""

import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

from .turns import ANSWER, Span, Turns

START = -1
END = -2
"""These two take the place of a role at the ends of a text."""
LONGEST_GAP = 2000
_NEAREST = 12
_KEPT_FOR_EACH_END = 3
_UNEXPLAINED = 16
"""What a gap that is not the template's costs, beyond its length."""
_TIE = 1e-6


class Gap(NamedTuple):
    role_before: int
    role_after: int
    text: str

    @property
    def roles(self) -> tuple[int, int]:
        return self.role_before, self.role_after


class Candidate(NamedTuple):
    """A row whose turns all stand in a text."""

    turns: Turns
    places: list[list[int]]
    """For each turn, every offset at which it stands."""


class PlacedRow(NamedTuple):
    turns: Turns
    spans: tuple[Span, ...]


class Reading(NamedTuple):
    cost: float
    rows: tuple[PlacedRow, ...]

    @property
    def first(self) -> Span:
        return self.rows[0].spans[0]

    @property
    def last(self) -> Span:
        return self.rows[-1].spans[-1]

    @property
    def extent(self) -> tuple[int, int]:
        return self.first.start, self.last.end

    @property
    def is_explained(self) -> bool:
        return self.cost < 1

    @property
    def turn_texts(self) -> list[str]:
        return [text for row in self.rows for _, text in row.turns]

    def plus(self, cost: float) -> "Reading":
        return Reading(self.cost + cost, self.rows)

    def gaps(self, text: str) -> Iterator[Gap]:
        yield Gap(START, self.first.role, text[: self.first.start])
        yield Gap(self.last.role, END, text[self.last.end :])
        for row in self.rows:
            for earlier, later in pairwise(row.spans):
                yield Gap(earlier.role, later.role, text[earlier.end : later.start])


def _cost(reading: Reading) -> float:
    return reading.cost


def nearest_after(places: list[int], offset: int) -> list[int]:
    first = bisect.bisect_left(places, offset)
    return places[first : first + _NEAREST]


def _span_at(turn: tuple[int, str], start: int, marks: str) -> tuple[float, Span]:
    """Between places that are otherwise equal, the labels break the tie."""
    role, text = turn
    end = start + len(text)
    wrong_mark = "0" if role == ANSWER else "1"
    cost = _TIE / 8 if wrong_mark in marks[start:end] else 0.0
    return cost, Span(role, start, end)


class TemplateGaps:
    """The text that a template puts around and between turns."""

    def __init__(self, gaps: set[Gap]) -> None:
        self._gaps = gaps
        self._role_pairs = {gap.roles for gap in gaps}
        self._joins = {tail + lead for tail in self._shortest_at(END) for lead in self._shortest_at(START)}
        """What stands between two packed rows."""

    def _shortest_at(self, edge: int) -> list[str]:
        texts = {gap.text for gap in self._gaps if edge in gap.roles}
        return sorted(texts, key=len)[:_NEAREST]

    def could_split(self, turn: str) -> bool:
        """Tells whether a turn holds text that the template puts between turns or rows."""
        inner = [gap.text for gap in self._gaps if START not in gap.roles and END not in gap.roles]
        return any(text in turn for text in (*inner, *self._joins))

    def _gap_cost(self, roles: tuple[int, int], text: str, start: int, end: int) -> float:
        size = end - start
        if size < LONGEST_GAP and Gap(*roles, text[start:end]) in self._gaps:
            return size * _TIE
        return size + _UNEXPLAINED if roles in self._role_pairs else size

    def _placements(self, candidate: Candidate, text: str, marks: str) -> Iterator[Reading]:
        """Yields the best way between each place of a row's first turn and each place of its last."""
        for first_place in candidate.places[0]:
            cost, first = _span_at(candidate.turns[0], first_place, marks)
            ways: dict[int, tuple[float, tuple[Span, ...]]] = {first_place: (cost, (first,))}
            for turn, places in zip(candidate.turns[1:], candidate.places[1:], strict=True):
                best_so_far = sorted(ways.values())[:_NEAREST]
                ways = {}
                for cost, spans in best_so_far:
                    previous = spans[-1]
                    for place in nearest_after(places, previous.end):
                        label_cost, span = _span_at(turn, place, marks)
                        gap_cost = self._gap_cost((previous.role, span.role), text, previous.end, place)
                        way = (cost + label_cost + gap_cost, (*spans, span))
                        ways[place] = min(ways.get(place, way), way)
            for cost, spans in ways.values():
                yield Reading(cost, (PlacedRow(candidate.turns, spans),))

    def _leading_to(
        self, first: Span, text: str, by_end: dict[int, list[Reading]], cheapest: Reading | None
    ) -> Iterator[Reading]:
        """Yields readings of the text before a row: as no row, or as rows with or without a known join."""
        yield Reading(self._gap_cost((START, first.role), text, 0, first.start), ())
        if cheapest is not None:
            yield cheapest.plus(first.start).plus(_UNEXPLAINED if self._joins else 0)
        for join in self._joins:
            if text.endswith(join, 0, first.start):
                for earlier in by_end.get(first.start - len(join), ()):
                    yield earlier.plus((len(join) + 1) * _TIE)

    def readings(self, candidates: Iterable[Candidate], text: str, marks: str) -> list[Reading]:
        """Returns the readings of the whole text, the best first, by dynamic programming from the left."""
        placed = [row for candidate in candidates for row in self._placements(candidate, text, marks)]
        ends = sorted({row.last.end for row in placed}, reverse=True)
        by_end: dict[int, list[Reading]] = defaultdict(list)
        # Its cost is less its end, so adding a later start charges for each character in between.
        cheapest: Reading | None = None
        for row in sorted(placed, key=lambda row: row.extent):
            while ends and ends[-1] <= row.first.start:
                end = ends.pop()
                best = min(by_end[end], key=_cost).plus(-end)
                if cheapest is None or best.cost < cheapest.cost:
                    cheapest = best
            longer = [
                Reading(earlier.cost + row.cost, earlier.rows + row.rows)
                for earlier in self._leading_to(row.first, text, by_end, cheapest)
            ]
            by_end[row.last.end] = sorted(by_end[row.last.end] + longer, key=_cost)[:_KEPT_FOR_EACH_END]
        whole = [
            reading.plus(self._gap_cost((reading.last.role, END), text, end, len(text)))
            for end, readings in by_end.items()
            for reading in readings
        ]
        return sorted(whole, key=_cost)
