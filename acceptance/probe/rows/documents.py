"""Accounts for each token of the data, where packing splits rows over sequences.

A sequence must be the end of one document, whole ones, and the start of another. Tokens are written as
characters here, so that Python's search of strings finds the pieces.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from .. import wire
from ..recorder import names

_BORDER = "\U0010ffff"


def as_text(tokens: Iterable[int]) -> str:
    return "".join(map(chr, tokens))


class Piece(NamedTuple):
    text: str
    opens: bool
    """Whether it must be a document's start."""
    closes: bool


class Fed(NamedTuple):
    """A sequence, or what stands between two restarts of its positions."""

    text: str
    place: str
    lacks_first: bool = False
    """Whether a start token has taken the place of the token before it."""


class Ledger:
    def __init__(self, documents: list[str]) -> None:
        self._documents = documents
        self._known = set(documents)
        self._lengths = sorted({len(document) for document in documents}, reverse=True)
        self._last_tokens = {document[-1] for document in documents}
        self._all = _BORDER + _BORDER.join(documents) + _BORDER
        self._starts = list(itertools.accumulate((len(one) + 1 for one in documents), initial=1))
        self._times = torch.zeros(len(self._all), dtype=torch.long)
        self._is_certain = torch.zeros(len(self._all), dtype=torch.bool)
        """Whether it was seen in a piece that could be from nowhere else."""
        self._is_in_doubt = torch.zeros_like(self._is_certain)
        """Whether it may have been seen in a piece that could also be from elsewhere."""
        self._doubtful = 0
        self._overwritten_ends: list[Piece] = []
        self._unexplained: list[str] = []
        self._unterminated: list[str] = []

    def _from_a_start(self, text: str, at: int) -> list[Piece] | None:
        pieces: list[Piece] = []
        while at < len(text):
            whole = (text[at : at + size] for size in self._lengths if at + size <= len(text))
            document = next((one for one in whole if one in self._known), None)
            if document is None:
                is_a_start = _BORDER + text[at:] in self._all
                return [*pieces, Piece(text[at:], True, False)] if is_a_start else None
            pieces.append(Piece(document, True, True))
            at += len(document)
        return pieces

    def _pieces(self, text: str) -> list[Piece] | None:
        if text in self._all:
            return [Piece(text, False, False)]
        ends = [at + 1 for at, token in enumerate(text) if token in self._last_tokens]
        possible = itertools.takewhile(lambda end: text[:end] in self._all, ends)
        for end in reversed([end for end in possible if text[:end] + _BORDER in self._all]):
            if (rest := self._from_a_start(text, end)) is not None:
                return [Piece(text[:end], False, True), *rest]
        return None

    def _lacks_an_end(self, text: str) -> bool:
        """Tells whether some document's text is followed by the start of another."""
        ends = {document[-9:-1] for document in self._documents if len(document) > 2}
        starts = tuple(document[:4] for document in self._documents)
        return any(rest.startswith(starts) for end in ends for rest in text.split(end)[1:])

    def _places(self, piece: Piece) -> Iterator[int]:
        sought = _BORDER * piece.opens + piece.text + _BORDER * piece.closes
        at = self._all.find(sought)
        while at >= 0:
            yield at + piece.opens
            at = self._all.find(sought, at + 1)

    def _count(self, piece: Piece, *, lacks_first: bool) -> None:
        """Of several places, it takes the one that fills a hole, and else the one that was seen least."""
        size = len(piece.text)

        def cost(at: int) -> tuple[int, int]:
            inside = int(self._times[at : at + size].max())
            around = max(int(self._times[at - 1 - lacks_first]), int(self._times[at + size]))
            return min(inside - around, 0), inside

        places = list(self._places(piece))
        at = min(places, key=cost) if places[1:] else places[0]
        start = at - 1 if lacks_first and self._all[at - 1] != _BORDER else at
        self._times[start : at + size] += 1
        self._is_certain[start : at + size] |= not places[1:]
        self._doubtful += size * bool(places[1:])
        for place in places if places[1:] else ():
            self._is_in_doubt[place : place + size] = True
        if lacks_first and start == at and at > 1:
            self._overwritten_ends.append(Piece(self._all[at - 2], False, True))

    def enter(self, sequences: list[Fed]) -> None:
        """The longest pieces go first, since they leave no doubt, and the holes then place the short ones."""
        parsed = {text: self._pieces(text) for text in {fed.text for fed in sequences}}
        pieces = []
        for fed in sequences:
            found = parsed[fed.text]
            if found is None:
                (self._unterminated if self._lacks_an_end(fed.text) else self._unexplained).append(fed.place)
            pieces += [(piece, fed.lacks_first and not number) for number, piece in enumerate(found or ())]
        for piece, lacks_first in sorted(pieces, key=lambda entry: -len(entry[0].text)):
            self._count(piece, lacks_first=lacks_first)
        for piece in self._overwritten_ends:
            self._count(piece, lacks_first=False)

    def _holes(self, number: int) -> Iterator[tuple[int, int]]:
        """Yields the start and the stop of each run of a document's tokens that was never seen."""
        start = self._starts[number]
        unseen = (self._times[start : self._starts[number + 1] - 1] == 0).long()
        edges = (
            torch.diff(unseen, prepend=unseen.new_zeros(1), append=unseen.new_zeros(1)).nonzero().flatten()
        )
        yield from ((start + first, start + stop) for first, stop in edges.view(-1, 2).tolist())

    def is_repeated(self, text: str) -> bool:
        """Tells whether the data itself may give that sequence twice."""
        return all(len(list(itertools.islice(self._places(one), 2))) > 1 for one in self._pieces(text) or ())

    def facts(self, limit: int, rounds: wire.Rounds) -> wire.Documents:
        unseen, cut, gaps = [], [], []
        for number, document in enumerate(self._documents):
            for start, stop in self._holes(number):
                if stop - start == len(document):
                    unseen.append(len(document))
                elif self._is_in_doubt[start:stop].all():
                    continue
                elif not (self._is_certain[start - 1] and self._is_certain[stop]):
                    cut.append(f"row {number + 1}")
                elif (stop - start) % limit:  # Whole sequences may be left for later.
                    gaps.append(
                        f"row {number + 1} ({stop - start} after token {start - self._starts[number]})"
                    )
        times = Counter(self._times.tolist())
        times[0] -= len(self._documents) + 1  # The borders.
        return wire.Documents(
            times={count: tokens for count, tokens in sorted(times.items()) if tokens},
            doubtful=self._doubtful,
            limit=limit,
            rounds=rounds,
            unseen=sorted(unseen, reverse=True),
            cut=names(cut),
            gaps=names(gaps),
            unterminated=names(dict.fromkeys(self._unterminated)),
            unexplained=names(dict.fromkeys(self._unexplained)),
        )
