"""Writes the rank's evidence, and the heartbeat that the supervisor watches."""

import json
import math
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from . import wire
from .blame import candidates_in
from .following import stop_following
from .job import NODE, Job, replace_file

_LISTED = 12


def names(found: Iterable[str]) -> wire.Names:
    """A count and the first few: the evidence must not grow with the number of tensors."""
    every = list(found)
    return wire.Names(count=len(every), first=every[:_LISTED])


def joined(these: wire.Names, those: wire.Names) -> wire.Names:
    return wire.Names(count=these.count + those.count, first=[*these.first, *those.first][:_LISTED])


def _spelled(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    if isinstance(value, wire.Fact):
        return _spelled(vars(value))
    if isinstance(value, dict):
        return {key: _spelled(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_spelled(item) for item in value]
    if isinstance(value, str):
        return value.encode(errors="replace").decode()
    return value


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"[:2000]


class Recorder:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.facts = wire.RankEvidence(**job.stamp, rank=job.rank, host=os.environ.get(NODE), state="started")
        self.stage = "starting"
        self.batches = 0
        self._beats = 0
        self._claimed = False
        self._probe: str | None = None
        self._ending: dict[str, int] = {}

    def claim(self) -> None:
        """Of the processes that a rank's command starts, the one that trains writes the evidence."""
        self.job.rank_file("claim").touch()
        self._claimed = True
        stop_following()
        self.write()

    @property
    def is_bystander(self) -> bool:
        return not self._claimed and (bool(self.job.followed) or self.job.rank_file("claim").exists())

    def note_failure(self, error: BaseException, explanation: str = "") -> None:
        """Of a chain of processes, the first to fail knows why."""
        later = self.job.rank_file("failure").exists() or self.job.rank_file("claim").exists()
        if self._claimed or not later:
            self.job.rank_file("failure").touch()
            self._claimed = True
            error_in = candidates_in(error, self.job.candidate_files)
            self.write(state="failed", error=describe(error) + explanation, error_in=error_in)

    def note_end(self, stage: str | None = None, *, exited: bool = False) -> None:
        """Marks the end of the job's own output. Libraries print more as the interpreter shuts down.

        `exited` says that the job called `exit` with a number, so that Python adds nothing either.
        """
        with suppress(OSError, ValueError):
            sys.stdout.flush()
            self._ending = {"log_bytes": os.fstat(1).st_size, "exited": exited}
        self.heartbeat(stage)

    def write(self, **facts: Any) -> None:
        vars(self.facts).update(facts)
        if self.is_bystander:
            return
        replace_file(self.job.rank_file("json"), json.dumps(_spelled(self.facts), allow_nan=False).encode())

    def heartbeat(self, stage: str | None = None) -> None:
        self.stage = stage or self.stage
        self._beats += 1
        if self.is_bystander:
            return
        progress = {"stage": self.stage, "beat": self._beats, "batches": self.batches, "probe": self._probe}
        progress |= self._ending
        replace_file(self.job.rank_file("progress"), json.dumps(progress).encode())

    def note_own(self, work: str | None) -> None:
        self._probe = work
        self.heartbeat()

    @contextmanager
    def own_stage(self, work: str = "recording") -> Iterator[None]:
        """Tells the supervisor that the probe is at work, in case the rank dies without a word."""
        self.note_own(work)
        yield
        self.note_own(None)
