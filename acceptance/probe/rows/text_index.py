"""Finds any of many strings in a text, in time that hardly depends on how many they are."""

import bisect
import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

_HEAD = 3
_MOST_STARTS = 8


def shared_start(most: int, holds: Callable[[int], bool]) -> int:
    """The largest size up to `most` for which it holds."""
    return bisect.bisect_left(range(1, most + 1), True, key=lambda size: not holds(size))


def _shared_prefix(part: str, text: str) -> str:
    return part[: shared_start(len(part), lambda size: text.startswith(part[:size]))]


class TextIndex:
    def __init__(self, parts: Iterable[str]) -> None:
        self._parts = sorted(parts)
        self._heads = {part[:_HEAD] for part in self._parts}
        self._longest = max(map(len, self._parts), default=0)
        self._shorter: list[int] = []
        """For each, the longest other that it starts with."""
        for at, part in enumerate(self._parts):
            self._shorter.append(self._starting(part, at - 1))

    def _starting(self, text: str, at: int) -> int:
        while at >= 0 and not text.startswith(self._parts[at]):
            at = self._shorter[at]
        return at

    def _rest(self, text: str, at: int) -> str | None:
        heads = self._heads
        may_start = text[at : at + _HEAD] in heads or text[at : at + 2] in heads or text[at] in heads
        return text[at : at + self._longest] if may_start else None

    def places(self, text: str, skipping: int | None = None) -> dict[str, list[int]]:
        """Where each stands. With `skipping`, none are looked for inside those of that length or more."""
        found = defaultdict(list)
        at = 0
        while at < len(text):
            step = 1
            rest = self._rest(text, at)
            if rest:
                index = self._starting(rest, bisect.bisect_right(self._parts, rest) - 1)
                while index >= 0:
                    part = self._parts[index]
                    found[part].append(at)
                    if skipping and len(part) >= skipping:
                        step = max(step, len(part))
                    index = self._shorter[index]
            at += step
        return found

    def _starts(self, text: str, least: int) -> Iterator[str]:
        for rest in filter(None, (self._rest(text, at) for at in range(len(text)))):
            index = bisect.bisect_right(self._parts, rest)
            for part in self._parts[max(index - 1, 0) : index + 1]:
                if rest.startswith(part[:least]):
                    yield _shared_prefix(part, rest)

    def longest_starts(self, text: str, least: int, most: int) -> Iterator[tuple[int, list[str]]]:
        """For the longest starts that stand in the text: how many strings have it, and `most` of them."""
        for start in heapq.nlargest(_MOST_STARTS, sorted(set(self._starts(text, least))), key=len):
            first = bisect.bisect_left(self._parts, start)
            last = bisect.bisect_left(self._parts, start + "\U0010ffff")
            yield last - first, self._parts[first : min(last, first + most)]
