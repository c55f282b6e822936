"""Ranks that are forked from processes which have made their imports already."""

import json
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from acceptance.scheduling.processes import Invocation, running
from acceptance.scheduling.signals import checkpoint, raise_if_cancelled, shielded

_POLL_SECONDS = 0.1
_ENDING_SECONDS = 5.0


class WarmProcess:
    """It forks one rank at a time."""

    def __init__(self, line: Connection) -> None:
        self.line = line
        self.is_lost = False
        self._has_imported = False

    def say(self, message: Any) -> None:
        with suppress(OSError):  # `hear` finds out.
            self.line.send_bytes(json.dumps(message).encode())

    def hear(self) -> int | None:
        try:
            code = json.loads(self.line.recv_bytes())
        except (EOFError, OSError):
            self.is_lost = True
            return None
        return None if code is None else int(code)

    def is_ready(self, patience: float) -> bool:
        """Waits for its imports."""
        deadline = time.monotonic() + patience
        while not (self._has_imported or self.is_lost):
            checkpoint()
            if self.line.poll(_POLL_SECONDS):
                self.hear()
                self._has_imported = True
            elif time.monotonic() > deadline:
                self.is_lost = True
        return not self.is_lost


@contextmanager
def warm_process(entry: Invocation, listing: Path, log: Path, holds: Sequence[int]) -> Iterator[WarmProcess]:
    """`entry` starts a rank, but for the job. All that is forked ends with the block."""
    ours, theirs = socket.socketpair()
    words = [*entry.words, "--warm", str(theirs.fileno()), str(listing)]
    invocation = Invocation(words, entry.variables, entry.cwd)
    with Connection(ours.detach()) as line, theirs, running(invocation, log, [*holds, theirs.fileno()]):
        theirs.close()
        yield WarmProcess(line)


class ForkedRanks:
    """As under a launcher, the first rank to fail stops the others."""

    def __init__(self, parents: Sequence[WarmProcess]) -> None:
        self.exit_code: int | None = None
        self._running = list(parents)
        self._codes: list[int | None] = []

    def _stop(self) -> None:
        for parent in self._running:
            parent.say(None)

    def _listen(self, seconds: float) -> None:
        ended = wait([parent.line for parent in self._running], seconds)
        for parent in [parent for parent in self._running if parent.line in ended]:
            self._running.remove(parent)
            self._codes.append(code := parent.hear())
            if code != 0:
                self._stop()
        if not self._running and None not in self._codes:
            self.exit_code = int(any(self._codes))

    def wait(self, seconds: float) -> bool:
        """Whether all have ended."""
        self._listen(seconds)
        (checkpoint if self._running else raise_if_cancelled)()
        return not self._running

    def end(self) -> None:
        self._stop()
        deadline = time.monotonic() + _ENDING_SECONDS
        while self._running and time.monotonic() < deadline:
            self._listen(_POLL_SECONDS)
        for parent in self._running:
            parent.is_lost = True


@contextmanager
def forked(
    parents: Sequence[WarmProcess], job: Path, cwd: Path, variables: Mapping[str, str]
) -> Iterator[ForkedRanks]:
    checkpoint()
    ranks = ForkedRanks(parents)
    try:
        with shielded():
            for parent in parents:
                parent.say({"job": str(job), "cwd": str(cwd), "variables": dict(variables)})
        yield ranks
    finally:
        with shielded():
            ranks.end()
