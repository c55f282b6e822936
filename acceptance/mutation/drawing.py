"""Which edits are tried, and in what order."""

import fnmatch
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from acceptance.contracts.base import digest_of
from acceptance.mutation.edits import Edit

Lines = Mapping[str, set[int]]
"""By file, as the wheel installs it."""


@dataclass(frozen=True)
class Choice:
    seed: int
    changed: bool = False
    """Whether to keep to the lines that differ from the last release's."""
    only: tuple[str, ...] = ()
    """Patterns of files, or folders."""

    def takes(self, file: str) -> bool:
        patterns = (one for pattern in self.only for one in (pattern, f"{pattern.rstrip('/')}/*"))
        return not self.only or any(fnmatch.fnmatchcase(file, pattern) for pattern in patterns)


def in_order(edits: Iterable[Edit], seed: int) -> list[Edit]:
    """Every line gets one edit before any gets its second. An edit's place does not depend on other lines."""
    by_line = defaultdict(list)
    for edit in edits:
        by_line[edit.file, edit.line].append(edit)
    places = {}
    for line, own in by_line.items():
        for turn, edit in enumerate(sorted(own, key=lambda edit: digest_of([seed, edit.id]))):
            places[edit] = turn, digest_of([seed, turn, line])
    return sorted(places, key=places.__getitem__)
