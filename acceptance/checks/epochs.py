"""Splits the rows that the ranks saw into epochs."""

import math
from collections import Counter
from dataclasses import dataclass, field
from itertools import zip_longest

from acceptance.checks.case_facts import CaseFacts
from acceptance.contracts.expected import Unknown

UNKNOWN = -1
Round = tuple[list[int], ...]
"""The rows of one micro-batch on each data-parallel group."""


@dataclass
class Epoch:
    rounds: list[Round] = field(default_factory=list)
    seen: Counter[int] = field(default_factory=Counter)
    complete: bool = False
    covered: int = 0
    """How many rows of the data those are."""


def planned_epochs(case: CaseFacts) -> int | None:
    """None where training may rightly stop within an epoch."""
    expected, trainer = case.expected, case.ranks()[0].trainer
    if expected.ends_with_epochs:
        return int(expected.epochs) if expected.epochs.is_integer() else None
    return int(trainer.epochs) if trainer and trainer.whole_epochs else None


def drops_last(case: CaseFacts) -> bool:
    drops, trainer = case.expected.drops_last, case.ranks()[0].trainer
    return bool(trainer and trainer.drop_last) if isinstance(drops, Unknown) else drops


class Stream:
    def __init__(self, case: CaseFacts) -> None:
        self._case, self.rows = case, case.each("rows", lambda facts: facts.rows)
        alike = {row: count for facts in self.rows.values() for row, count in facts.alike.items()}
        self.copies = case.plan.data.copies | alike | {UNKNOWN: 10**9}
        """The rows that may be seen more than once in an epoch, and how often."""
        self.seen = Counter(row for facts in self.rows.values() for batch in facts.batches for row in batch)

    @property
    def kept(self) -> int:
        """How many rows are not set aside."""
        expected, rows = self._case.expected, self._case.plan.data.rows
        rows = min(rows, expected.rows_used or rows)
        stated = int(expected.held_out) if expected.held_out > 1 else math.ceil(expected.held_out * rows)
        evaluated = {row for facts in self.rows.values() if facts.reading for row in facts.reading.evaluated}
        return rows - (stated or sum(self.copies.get(row, 1) for row in evaluated - self.seen.keys()))

    @property
    def odd(self) -> int:
        """How many rows a sampler that is not known may drop, where others repeat some, to even out ranks."""
        groups = len(self.rows) // self._case.plan.settings.sequence_parallel
        return self.kept % groups if isinstance(self._case.expected.drops_last, Unknown) else 0

    def sizes(self) -> list[int]:
        """How many rows an epoch may have, since a trainer may cut or drop each row that is too long."""
        readings = [facts.reading for facts in self.rows.values() if facts.reading]
        too_long = {row for reading in readings for row in reading.too_long}
        # A repeated row is seen under the index of its first copy.
        unseen = len(too_long) - sum(self.copies.get(row, 1) for row in too_long & self.seen.keys())
        known = sum(self.copies.get(row, 1) for row in self.seen if row != UNKNOWN)
        passes = max(round((self.seen.total() - self.seen[UNKNOWN]) / max(known, 1)), 1)
        likely, least = known + self.seen[UNKNOWN] // passes, max(self.kept - unseen, 1)
        evened = max(self.kept - self.odd, 1)
        return list(dict.fromkeys([self.kept, min(max(likely, least), self.kept), least, evened]))

    def epochs(self, size: int) -> list[Epoch]:
        """One ends where every row has been seen, or where a full last batch no longer fits."""
        case = self._case
        leaders = [
            self.rows[rank].batches for rank in range(0, len(self.rows), case.plan.settings.sequence_parallel)
        ]
        drops = drops_last(case)
        rounds = list(zip_longest(*leaders, fillvalue=list[int]()))
        fullest = max((sum(map(len, batches)) for batches in rounds), default=0)
        epochs: list[Epoch] = []
        for batches in rounds:
            if not epochs or epochs[-1].complete:
                epochs.append(Epoch())
            (epoch := epochs[-1]).rounds.append(batches)
            for row in (row for batch in batches for row in batch):
                epoch.seen[row] += 1
                epoch.covered += epoch.seen[row] <= self.copies.get(row, 1)
            epoch.complete = size - epoch.covered < (fullest if drops else 1)
        return epochs

    def repeats(self, epoch: Epoch) -> dict[int, list[int]]:
        """Rows seen too often, with the groups that saw them. A last round may repeat, to even out."""
        holders: dict[int, list[int]] = {}
        for batches in epoch.rounds[:-1] if epoch.complete else epoch.rounds:
            for group, batch in enumerate(batches):
                for row in batch:
                    holders.setdefault(row, []).append(group)
        return {row: groups for row, groups in holders.items() if len(groups) > self.copies.get(row, 1)}
