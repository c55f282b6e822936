"""Finds the data's rows in decoded training sequences, whatever template the trainer wrapped them in.

The gaps between turns that most sequences share are the template, and the right reading of a sequence is
the one that leaves nothing else unexplained.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from .readings import END, LONGEST_GAP, START, Candidate, Gap, Reading, TemplateGaps, nearest_after
from .text_index import TextIndex, shared_start
from .turns import TELLING, Match, Span, Turns

_SHORTEST_PREFIX = 4
_SAMPLED_TEXTS = 300
_LONG_TURN = 32
_MOST_CANDIDATES = 32
_OVERRUN = 2
"""The start of a turn may go on to match the template by chance."""


def _commonest(gaps_of_each_text: Iterable[Iterable[Gap]]) -> set[Gap]:
    """Returns, for each pair of roles, the gaps that the most texts have."""
    votes = Counter(gap for gaps in gaps_of_each_text for gap in set(gaps))
    most: Counter[tuple[int, int]] = Counter()
    for gap, count in votes.items():
        most[gap.roles] = max(most[gap.roles], count)
    return {gap for gap, count in votes.items() if count > 1 and count == most[gap.roles]}


def _possible_gaps(candidate: Candidate, text: str) -> Iterator[Gap]:
    turns, places = candidate
    first_role, _ = turns[0]
    for place in places[0]:
        if place < LONGEST_GAP:
            yield Gap(START, first_role, text[:place])
    for number, (role, turn) in enumerate(turns):
        for place in places[number]:
            end = place + len(turn)
            if number + 1 < len(turns):
                next_role, _ = turns[number + 1]
                for next_place in nearest_after(places[number + 1], end):
                    yield Gap(role, next_role, text[end:next_place])
            elif len(text) - end < LONGEST_GAP:
                yield Gap(role, END, text[end:])


def _longest_prefix(turn: str, text: str, start: int, stop: int) -> int:
    """Returns how much of a turn's start stands in text[start:stop], or 0 if that is too little to tell."""
    size = shared_start(len(turn), lambda size: text.find(turn[:size], start, stop) >= 0)
    return size if size >= min(_SHORTEST_PREFIX, len(turn)) else 0


class RowFinder:
    def __init__(self, rows: list[Turns]) -> None:
        self._copies = Counter(rows)
        self._numbers = {turns: number for number, turns in reversed(list(enumerate(rows))) if turns}
        """Of rows that are alike, the first."""
        self._rows_with: dict[str, list[Turns]] = defaultdict(list)
        for turns in sorted(self._numbers, key=self._numbers.__getitem__):
            for turn in {turn for _, turn in turns}:
                self._rows_with[turn].append(turns)
        self._by_rarest_turn: dict[str, list[Turns]] = defaultdict(list)
        for turns in self._numbers:
            rarest = min((turn for _, turn in turns), key=self._rarity)
            self._by_rarest_turn[rarest].append(turns)
        self._index = TextIndex(self._rows_with)
        self._template = TemplateGaps(set())
        self._sample: list[str] = []
        self._packs = False
        """Whether some sequence has held several rows."""

    def _rarity(self, turn: str) -> tuple[int, int]:
        return len(self._rows_with[turn]), -len(turn)

    def _candidates(self, text: str, *, quickly: bool) -> Iterator[Candidate]:
        """A quick search looks for no turn inside a long one."""
        places = self._index.places(text, skipping=_LONG_TURN if quickly else None)
        for found in places:
            for turns in self._by_rarest_turn.get(found, ()):
                if all(turn in places for _, turn in turns):
                    yield Candidate(turns, [places[turn] for _, turn in turns])

    def _gaps(self, text: str) -> Iterator[Gap]:
        for candidate in self._candidates(text, quickly=False):
            yield from _possible_gaps(candidate, text)

    def _readings(self, text: str, marks: str, *, quickly: bool) -> list[Reading]:
        return self._template.readings(self._candidates(text, quickly=quickly), text, marks)

    def _adopt(self, gaps: set[Gap]) -> int:
        """Takes the gaps for the template's, and returns how many texts of the sample they explain."""
        self._template = TemplateGaps(gaps)
        self._packs = False
        return sum(self._whole_rows(text, "")[1] for text in self._sample)

    def learn(self, texts: Iterable[str], examples: Iterable[tuple[Turns, str]] = ()) -> None:
        """Takes the template from the rendered `examples` if that fits, or else from what texts share."""
        distinct = sorted(set(texts), key=lambda text: (len(text), text))
        stride = max(math.ceil(len(distinct) / _SAMPLED_TEXTS), 1)
        self._sample = distinct[::stride]
        rendered = {gap for turns, text in examples for gap in RowFinder([turns])._gaps(text)}
        if rendered and self._adopt(rendered) > len(self._sample) / 2:
            return
        shared = _commonest(map(self._gaps, self._sample))
        if self._adopt(shared) == len(self._sample):
            return
        # Short rows also stand inside the template's text. The best readings know better.
        of_best_readings = []
        for text in self._sample:
            readings = self._readings(text, "", quickly=len(text) > LONGEST_GAP // 4)
            if readings:
                of_best_readings.append(readings[0].gaps(text))
        self._adopt(shared | _commonest(of_best_readings))

    def _is_unambiguous(self, reading: Reading) -> bool:
        return reading.is_explained and not any(map(self._template.could_split, reading.turn_texts))

    def _may_be_template(self, turn: str) -> bool:
        """What is short, and stands in every sequence, may be the text of a template that is not known."""
        return len(self._sample) > 1 and len(turn) < _LONG_TURN and all(turn in text for text in self._sample)

    def _rivals(self, readings: list[Reading]) -> list[Reading]:
        """Returns the readings that are as good as the first."""
        best = readings[0]
        if not best.is_explained:
            is_doubtful = len(best.rows) == 1 and any(map(self._may_be_template, best.turn_texts))
            return readings if is_doubtful else []
        explained = [reading for reading in readings if reading.is_explained]
        if all(len(reading.rows) > 1 for reading in explained):
            self._packs = True
        return [
            reading
            for reading in explained
            if reading.extent == best.extent and (self._packs or len(reading.rows) == len(best.rows))
        ]

    def _whole_rows(self, text: str, marks: str) -> tuple[list[Match], bool]:
        """Returns the rows that stand whole in the text, and whether the template explains the rest."""
        readings = self._readings(text, marks, quickly=True)
        if not (readings and self._is_unambiguous(readings[0])):
            readings = self._readings(text, marks, quickly=False)
        if not readings:
            return [], False
        best = readings[0]
        rivals = self._rivals(readings)
        matches = [
            Match(
                row=self._numbers[turns],
                spans=list(spans),
                complete=True,
                alike=self._copies[turns],
                turns=tuple(range(len(turns))),
                known=all(any(row.turns == turns for row in rival.rows) for rival in rivals),
            )
            for turns, spans in best.rows
        ]
        if not best.is_explained:  # Beside another, so short a row is likelier to be a part of the template.
            matches = [match for match in matches if match.length >= TELLING] or matches[-1:]
        return matches, best.is_explained

    def _as_cut(self, turns: Turns, text: str) -> Match:
        """Finds what is left of each turn's start. The longest are placed first, and the rest around them."""
        sizes = [_longest_prefix(turn, text, 0, len(text)) for _, turn in turns]
        spans: dict[int, Span] = {}
        for number in sorted(range(len(turns)), key=lambda number: -sizes[number]):
            start = max((span.end for other, span in spans.items() if other < number), default=0)
            stop = min((span.start for other, span in spans.items() if other > number), default=len(text))
            role, turn = turns[number]
            size = _longest_prefix(turn, text, start, stop)
            if size:
                place = text.find(turn[:size], start, stop)
                spans[number] = Span(role, place, place + size)
        found = tuple(sorted(spans))
        return Match(
            row=self._numbers[turns],
            spans=[spans[number] for number in found],
            complete=False,
            alike=self._copies[turns],
            turns=found,
        )

    def _cut_row(self, text: str) -> Match | None:
        tried: dict[Turns, Match] = {}
        for count, started in self._index.longest_starts(text, _SHORTEST_PREFIX, _MOST_CANDIDATES):
            rows = [turns for turn in started for turns in self._rows_with[turn][: _MOST_CANDIDATES + 1]]
            if max(count, len(rows)) > _MOST_CANDIDATES:  # Two stand for all that share only this.
                rows = rows[:2]
            tried |= {turns: self._as_cut(turns, text) for turns in rows if turns not in tried}
        if not tried:
            return None
        longest = max(match.length for match in tried.values())
        alike = [match for match in tried.values() if match.length >= longest - _OVERRUN]
        first = min(alike, key=lambda match: match.row)
        return replace(first, alike=sum(match.alike for match in alike), known=len(alike) == 1)

    def find(self, text: str, marks: str) -> list[Match]:
        """`marks` has a 1 for each supervised character of `text`, and a 0 for each other."""
        whole, is_explained = self._whole_rows(text, marks)
        cut = None if is_explained else self._cut_row(text)
        if cut is None:
            return whole
        if not whole:
            return [cut] if cut.length else []
        gain = cut.length - sum(match.length for match in whole)
        if gain <= _OVERRUN:
            return whole
        return [cut if gain >= _LONG_TURN else replace(cut, known=False)]
