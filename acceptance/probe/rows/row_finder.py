"""Finds the data's rows in decoded training sequences, whatever template the trainer wrapped them in.

A row's turns stand in order, with gaps between them. The gaps that most sequences share are the template,
and the right reading of a sequence is the one that leaves nothing else unexplained.
"""

import bisect
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

from .text_index import TextIndex, shared_start

USER, ANSWER, SYSTEM, TOOL = range(4)
_START, _END = -1, -2
_SHORTEST_PREFIX, _TELLING = 4, 8
_UNEXPLAINED = 16
"""What a gap that is not the template's costs, beyond its length."""
_TIE = 1e-6
_NEAREST, _LESSONS, _LONG, _LONGEST_GAP, _MOST_CANDIDATES = 12, 300, 32, 2000, 32
_OVERRUN = 2
"""The start of a turn may go on to match the template by chance."""

Turns = tuple[tuple[int, str], ...]
"""Each turn of a row: its role, and its squashed text."""
Span = tuple[int, int, int]
"""A turn's role, start and end."""
Gap = tuple[int, int, str]
"""The roles on either side, and the text."""


def squash(text: str) -> str:
    """Templates and tokenizers add and drop white space freely, so it is left out."""
    return "".join(unicodedata.normalize("NFKC", text).split())


@dataclass(frozen=True)
class Match:
    row: int
    spans: list[Span]
    """Of each turn that was found."""
    complete: bool
    alike: int
    """How many rows of the data the sequence could be. `row` is the first of them."""
    turns: tuple[int, ...] = ()
    """Which of the row's turns those are."""
    known: bool = True
    """False if those rows differ from each other."""

    @property
    def length(self) -> int:
        return sum(end - start for _, start, end in self.spans)


class _Reading(NamedTuple):
    cost: float
    rows: tuple[tuple[Turns, tuple[Span, ...]], ...]

    @property
    def ends(self) -> tuple[int, int]:
        return self.rows[0][1][0][1], self.rows[-1][1][-1][2]

    def gaps(self, text: str) -> Iterator[Gap]:
        yield _START, self.rows[0][0][0][0], text[: self.ends[0]]
        yield self.rows[-1][0][-1][0], _END, text[self.ends[1] :]
        for _, spans in self.rows:
            yield from ((one[0], other[0], text[one[2] : other[1]]) for one, other in pairwise(spans))


def _commonest(sequences: Iterable[Iterable[Gap]]) -> set[Gap]:
    """For each pair of roles, the gaps that the most sequences have."""
    votes = Counter(gap for gaps in sequences for gap in set(gaps))
    most: Counter[tuple[int, int]] = Counter()
    for gap, count in votes.items():
        most[gap[:2]] = max(most[gap[:2]], count)
    return {gap for gap, count in votes.items() if count == most[gap[:2]] > 1}


def _cost(reading: _Reading) -> float:
    return reading.cost


class RowFinder:
    def __init__(self, rows: list[Turns]) -> None:
        self._copies = Counter(rows)
        self._rows = {turns: index for index, turns in reversed(list(enumerate(rows))) if turns}
        self._holders: dict[str, list[Turns]] = defaultdict(list)
        for turns in sorted(self._rows, key=self._rows.__getitem__):
            for part in {part for _, part in turns}:
                self._holders[part].append(turns)
        self._by_rarest: dict[str, list[Turns]] = defaultdict(list)
        for turns in self._rows:
            rarest = min((part for _, part in turns), key=lambda part: (len(self._holders[part]), -len(part)))
            self._by_rarest[rarest].append(turns)
        self._index = TextIndex(self._holders)
        self._template: set[Gap] = set()
        self._kinds: set[tuple[int, int]] = set()
        self._joins: set[str] = set()
        self._sample: list[str] = []
        self._packs = False
        """Whether some sequence has held several rows."""

    def _candidates(self, text: str, *, quickly: bool) -> Iterator[tuple[Turns, list[list[int]]]]:
        """The rows whose turns all stand in the text, and where."""
        places = self._index.places(text, skipping=_LONG if quickly else None)
        for turns in (turns for part in places for turns in self._by_rarest.get(part, ())):
            if all(part in places for _, part in turns):
                yield turns, [places[part] for _, part in turns]

    @staticmethod
    def _following(places: list[int], end: int) -> list[int]:
        first = bisect.bisect_left(places, end)
        return places[first : first + _NEAREST]

    def _gaps(self, text: str) -> Iterator[Gap]:
        for turns, places in self._candidates(text, quickly=False):
            yield from ((_START, turns[0][0], text[:at]) for at in places[0] if at < _LONGEST_GAP)
            for (role, part), (later, _), own, others in zip(
                turns, turns[1:], places, places[1:], strict=False
            ):
                for end in (at + len(part) for at in own):
                    yield from ((role, later, text[end:at]) for at in self._following(others, end))
            ends = (at + len(turns[-1][1]) for at in places[-1])
            yield from ((turns[-1][0], _END, text[end:]) for end in ends if len(text) - end < _LONGEST_GAP)

    def _adopt(self, template: set[Gap], sample: list[str]) -> int:
        """Returns how many of the sample it explains."""
        self._template, self._kinds, self._packs = template, {gap[:2] for gap in template}, False
        leads, tails = (
            sorted({gap[2] for gap in template if edge in gap[:2]}, key=len)[:_NEAREST]
            for edge in (_START, _END)
        )
        self._joins = {tail + lead for tail in tails for lead in leads}
        return sum(self._whole_rows(text, "")[1] for text in sample)

    def learn(self, texts: Iterable[str], examples: Iterable[tuple[Turns, str]] = ()) -> None:
        """The template: that of the rendered `examples` if it fits, or else the gaps that texts share."""
        distinct = sorted(set(texts), key=lambda text: (len(text), text))
        self._sample = sample = distinct[:: -(-len(distinct) // _LESSONS) or 1]
        shown = {gap for turns, text in examples for gap in RowFinder([turns])._gaps(text)}
        if shown and 2 * self._adopt(shown, sample) > len(sample):
            return
        shared = _commonest(map(self._gaps, sample))
        if self._adopt(shared, sample) < len(sample):
            # Short rows also stand inside the template's words. The best readings know better.
            best = (
                (text, readings[0])
                for text in sample
                if (readings := self._readings(text, "", quickly=len(text) > _LONGEST_GAP // 4))
            )
            self._adopt(shared | _commonest(reading.gaps(text) for text, reading in best), sample)

    def _price(self, before: int, after: int, text: str, start: int, end: int) -> float:
        known = end - start < _LONGEST_GAP and (before, after, text[start:end]) in self._template
        return (
            (end - start) * _TIE if known else end - start + _UNEXPLAINED * ((before, after) in self._kinds)
        )

    def _placements(self, turns: Turns, places: list[list[int]], text: str, marks: str) -> Iterator[_Reading]:
        """For each place of its first turn and of its last, the best way between."""

        def span(number: int, at: int) -> tuple[float, Span]:
            role, part = turns[number]
            mislabelled = ("0" if role == ANSWER else "1") in marks[at : at + len(part)]
            return mislabelled * _TIE / 8, (role, at, at + len(part))

        for cost, first in (span(0, at) for at in places[0]):
            ways: dict[int, tuple[float, tuple[Span, ...]]] = {first[1]: (cost, (first,))}
            for number in range(1, len(turns)):
                earlier, ways = sorted(ways.values())[:_NEAREST], {}
                for cost, spans in earlier:
                    role, _, end = spans[-1]
                    for at in self._following(places[number], end):
                        extra, own = span(number, at)
                        way = cost + extra + self._price(role, own[0], text, end, at), (*spans, own)
                        ways[at] = min(ways.get(at, way), way)
            yield from (_Reading(cost, ((turns, spans),)) for cost, spans in ways.values())

    def _readings(self, text: str, marks: str, *, quickly: bool) -> list[_Reading]:
        """Of the whole text, as one row or as several packed ones. The best comes first."""
        candidates = self._candidates(text, quickly=quickly)
        placed = [one for turns, places in candidates for one in self._placements(turns, places, text, marks)]
        by_end: dict[int, list[_Reading]] = defaultdict(list)
        passed, cheapest = 0, None
        ends = sorted({one.ends[1] for one in placed})
        for one in sorted(placed, key=lambda one: one.ends):
            role, (start, end) = one.rows[0][0][0][0], one.ends
            while passed < len(ends) and ends[passed] <= start:
                best = min(by_end[ends[passed]], key=_cost)
                best = best._replace(cost=best.cost - ends[passed])
                passed, cheapest = passed + 1, min(filter(None, (cheapest, best)), key=_cost)
            before = [_Reading(self._price(_START, role, text, 0, start), ())]
            before += (
                [cheapest._replace(cost=cheapest.cost + start + _UNEXPLAINED * bool(self._joins))]
                if cheapest
                else []
            )
            for join in (join for join in self._joins if text.endswith(join, 0, start)):
                extra = (len(join) + 1) * _TIE
                before += [r._replace(cost=r.cost + extra) for r in by_end.get(start - len(join), ())]
            by_end[end] += [_Reading(r.cost + one.cost, r.rows + one.rows) for r in before]
            by_end[end] = sorted(by_end[end], key=_cost)[:3]
        return sorted(
            (
                one._replace(cost=one.cost + self._price(one.rows[-1][0][-1][0], _END, text, end, len(text)))
                for end, readings in by_end.items()
                for one in readings
            ),
            key=_cost,
        )

    def _is_plain(self, reading: _Reading) -> bool:
        """Whether the template explains all of it, and no turn could be taken apart into others."""
        parts = [part for turns, _ in reading.rows for _, part in turns]
        inner = (words for before, after, words in self._template if before >= 0 <= after)
        return reading.cost < 1 and not any(
            words in part for words in (*inner, *self._joins) for part in parts
        )

    def _rivals(self, readings: list[_Reading]) -> list[_Reading]:
        """Those that are as good as the first."""
        best = readings[0]
        if best.cost < 1:  # Rows that are rendered alike.
            equals = [other for other in readings if other.cost < 1]
            self._packs |= min(len(other.rows) for other in equals) > 1
            same = (other for other in equals if other.ends == best.ends)
            return [other for other in same if self._packs or len(other.rows) == len(best.rows)]
        # The template is not known, and what stands in every sequence may be its words.
        parts = (part for turns, _ in best.rows for _, part in turns if len(part) < _LONG)
        doubtful = self._sample[1:] and any(all(part in text for text in self._sample) for part in parts)
        return readings if doubtful and len(best.rows) == 1 else []

    def _whole_rows(self, text: str, marks: str) -> tuple[list[Match], bool]:
        """With whether the template explains the rest."""
        readings = self._readings(text, marks, quickly=True)
        if not (readings and self._is_plain(readings[0])):
            readings = self._readings(text, marks, quickly=False)
        if not readings:
            return [], False
        rivals, rows, explained = self._rivals(readings), readings[0].rows, readings[0].cost < 1
        matches = []
        for turns, spans in rows:
            known = all(any(turns == own for own, _ in other.rows) for other in rivals)
            matches.append(
                Match(
                    self._rows[turns], list(spans), True, self._copies[turns], tuple(range(len(turns))), known
                )
            )
        if not explained:  # Beside another, so short a row is likelier to be a part of the template.
            matches = [match for match in matches if match.length >= _TELLING] or matches[-1:]
        return matches, explained

    def _cut(self, turns: Turns, text: str) -> Match:
        """What is left of each turn's start. The longest are placed first, and the others around them."""

        def longest(part: str, start: int, stop: int) -> int:
            size = shared_start(len(part), lambda size: text.find(part[:size], start, stop) >= 0)
            return size if size >= min(_SHORTEST_PREFIX, len(part)) else 0

        spans: dict[int, Span] = {}
        for number in sorted(range(len(turns)), key=lambda at: -longest(turns[at][1], 0, len(text))):
            start = max((span[2] for at, span in spans.items() if at < number), default=0)
            stop = min((span[1] for at, span in spans.items() if at > number), default=len(text))
            role, part = turns[number]
            if size := longest(part, start, stop):
                at = text.find(part[:size], start, stop)
                spans[number] = (role, at, at + size)
        found = tuple(sorted(spans))
        return Match(self._rows[turns], [spans[at] for at in found], False, self._copies[turns], found)

    def _cut_row(self, text: str) -> Match | None:
        tried: dict[Turns, Match] = {}
        for count, parts in self._index.longest_starts(text, _SHORTEST_PREFIX, _MOST_CANDIDATES):
            holders = [turns for part in parts for turns in self._holders[part][: _MOST_CANDIDATES + 1]]
            if max(count, len(holders)) > _MOST_CANDIDATES:  # Two stand for all that share only this.
                holders = holders[:2]
            tried |= {turns: self._cut(turns, text) for turns in holders if turns not in tried}
        if not tried:
            return None
        best = max(tried.values(), key=lambda match: match.length)
        alike = [match for match in tried.values() if match.length >= best.length - _OVERRUN]
        first = min(alike, key=lambda match: match.row)
        return replace(first, alike=sum(match.alike for match in alike), known=len(alike) == 1)

    def find(self, text: str, marks: str) -> list[Match]:
        """`marks` has a 1 for each supervised character of `text`, and a 0 for each other."""
        whole, explained = self._whole_rows(text, marks)
        cut = None if explained else self._cut_row(text)
        gain = cut.length - sum(match.length for match in whole) if cut else 0
        if not cut or gain <= _OVERRUN * bool(whole):
            return whole
        return [replace(cut, known=False) if whole and gain < _LONG else cut]
