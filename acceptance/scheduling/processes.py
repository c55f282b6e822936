"""Child processes that leave nothing behind."""

import json
import math
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from acceptance.errors import RunnerError
from acceptance.scheduling.logs import last_lines, read_end
from acceptance.scheduling.signals import checkpoint, raise_if_cancelled, shielded

_KEEPER = Path(__file__).with_name("keeper.py")
_GRACE_SECONDS = 2.5
_ENDING_SECONDS = 5.0
_POLL_SECONDS = 0.1
_ENGINE_FAILURES = (125, 126, 127)


@dataclass(frozen=True)
class Invocation:
    words: Sequence[str]
    variables: Mapping[str, str]
    cwd: Path
    cleanup: Sequence[str] = ()
    """For a container: the command that removes it."""

    def trouble(self, exit_code: int | None, output: str) -> str | None:
        """Why the exit code is not the command's own, and so says nothing about the wheel."""
        if exit_code is None:
            return "A process was killed from outside the run, or could not be ended. Run again."
        if self.cleanup and (exit_code in _ENGINE_FAILURES or exit_code < 0):
            said = " ".join(last_lines(output, 3)) or f"exit code {exit_code}"
            return f"The container engine failed: {said}."
        return None


class Tree:
    """A command and all that descends from it, in the care of a keeper process."""

    def __init__(self, invocation: Invocation, log: Path, holds: Sequence[int]) -> None:
        self.exit_code: int | None = None
        self._line, theirs = socket.socketpair()
        settings = [str(theirs.fileno()), str(_GRACE_SECONDS), json.dumps(invocation.cleanup)]
        with theirs, log.open("ab") as output:
            self._keeper = subprocess.Popen(
                [sys.executable, "-I", "-S", _KEEPER, *settings, *invocation.words],
                env=invocation.variables,
                cwd=invocation.cwd,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                pass_fds=[theirs.fileno(), *holds],
            )

    def _listen(self, seconds: float) -> bool:
        self._line.settimeout(seconds)
        try:
            said = self._line.recv(16)
        except TimeoutError:
            return False
        self.exit_code = int(said) if said else self.exit_code
        return True

    def wait(self, seconds: float | None) -> bool:
        """Whether the command itself has ended."""
        deadline = time.monotonic() + (math.inf if seconds is None else seconds)
        while self.exit_code is None and not self._listen(_POLL_SECONDS):
            checkpoint()
            if time.monotonic() >= deadline:
                return False
        raise_if_cancelled()  # The signal that cancels the run may have ended the command too.
        return True

    def end(self) -> None:
        """A rank that is stuck in the driver outlasts this. Its keeper stays, and holds the lease."""
        with self._line:
            self._line.shutdown(socket.SHUT_WR)
            with suppress(subprocess.TimeoutExpired):
                self._keeper.wait(_ENDING_SECONDS)
            self._listen(0.001)


@contextmanager
def running(invocation: Invocation, log: Path, holds: Sequence[int] = ()) -> Iterator[Tree]:
    """`holds` are descriptors that stay open until every descendant is gone, even if this process is not."""
    checkpoint()
    tree = None
    try:
        with shielded():
            tree = Tree(invocation, log, holds)
        yield tree
    finally:
        if tree:
            with shielded():
                tree.end()


@dataclass(frozen=True)
class Outcome:
    exit_code: int
    output: str
    timed_out: bool

    def tail(self, count: int) -> list[str]:
        return last_lines(self.output, count)


def run_to_end(invocation: Invocation, timeout: float | None = None, holds: Sequence[int] = ()) -> Outcome:
    with tempfile.NamedTemporaryFile(dir=invocation.cwd, suffix=".log") as log:
        with running(invocation, Path(log.name), holds) as tree:
            timed_out = not tree.wait(timeout)
        output = read_end(Path(log.name))
    if not timed_out and (trouble := invocation.trouble(tree.exit_code, output)):
        raise RunnerError(trouble, "'train-acceptance doctor' checks this machine.")
    return Outcome((tree.exit_code or 1) if timed_out else tree.exit_code or 0, output, timed_out)
