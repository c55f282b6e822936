"""Matches names with globs, and folds lists of them, for the probe and the judge alike."""

import fnmatch
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

_NUMBER = re.compile(r"(?<![^.\[])(0|[1-9]\d*)(?![^.\]])")
_FOLD = re.compile(r"\{([\d,-]+)\}")


def matches(name: str, pattern: str) -> bool:
    """A glob, which may match any run of the name's dotted parts."""
    return fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")


def _ranges(numbers: list[int]) -> str:
    runs = [
        [n for _, n in run] for _, run in itertools.groupby(enumerate(sorted(numbers)), lambda e: e[1] - e[0])
    ]
    return ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)


def fold(names: Iterable[str]) -> list[str]:
    """Joins names that differ in an index, so that the evidence does not grow with the model."""
    split = {tuple(_NUMBER.split(name)) for name in names}
    for at in reversed(range(1, max(map(len, split), default=0), 2)):
        indexes = defaultdict(list)
        for parts in (parts for parts in split if len(parts) > at):
            indexes[parts[:at], parts[at + 1 :]].append(int(parts[at]))
        split = {parts for parts in split if len(parts) <= at}
        split |= {(*head, f"{{{_ranges(found)}}}", *tail) for (head, tail), found in indexes.items()}
    return sorted("".join(parts) for parts in split)


def _indexes(ranges: str) -> list[str]:
    bounds = ([int(bound) for bound in span.split("-")] for span in ranges.split(","))
    return [str(number) for ends in bounds for number in range(ends[0], ends[-1] + 1)]


def unfold(folded: Iterable[str]) -> Iterator[str]:
    for name in folded:
        choices = (_indexes(part) if at % 2 else [part] for at, part in enumerate(_FOLD.split(name)))
        yield from map("".join, itertools.product(*choices))
