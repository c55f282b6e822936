"""A row as turns of text, and where those stand in a sequence."""

import unicodedata
from dataclasses import dataclass
from typing import NamedTuple

USER, ANSWER, SYSTEM, TOOL = range(4)

TELLING = 8
"""From this many characters on, a text is unlikely to stand somewhere by chance."""

Turns = tuple[tuple[int, str], ...]
"""Each turn of a row: its role, and its squashed text."""


class Span(NamedTuple):
    """Where a turn stands in a sequence's squashed text."""

    role: int
    start: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.start


def squash(text: str) -> str:
    """Templates and tokenizers add and drop white space freely, so it is left out."""
    return "".join(unicodedata.normalize("NFKC", text).split())


@dataclass(frozen=True)
class Match:
    """A row that was found in a sequence."""

    row: int
    spans: list[Span]
    """Of each turn that was found."""
    complete: bool
    alike: int
    """How many rows of the data the sequence could be. `row` is the first of them."""
    turns: tuple[int, ...] = ()
    """Which of the row's turns the spans are of."""
    known: bool = True
    """False if the rows that it could be differ from each other."""

    @property
    def length(self) -> int:
        return sum(span.size for span in self.spans)
