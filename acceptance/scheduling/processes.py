"""Child processes that leave nothing behind."""

import ctypes
import os
import re
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from acceptance.scheduling.signals import shielded

GRACE_SECONDS = 2.5

_DISK_FULL = re.compile(r"No space left on device|Disk quota exceeded")
_LEAST_FREE_BYTES = 8 * 2**20
_PR_SET_CHILD_SUBREAPER = 36
_READ_BYTES = 2**18
_LINE_CHARACTERS = 400


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def ran_out_of_disk(output: str, folder: Path) -> bool:
    """For a process that failed. On a full disk it may not even have been able to say so."""
    return bool(_DISK_FULL.search(output)) or shutil.disk_usage(folder).free < _LEAST_FREE_BYTES


def read_end(path: Path, limit: int = _READ_BYTES) -> str:
    try:
        with path.open("rb") as file:
            skipped = max(file.seek(0, os.SEEK_END) - limit, 0)
            file.seek(skipped)
            if skipped:
                file.readline()  # Half a line could hold half a credential, which no mask would match.
            return file.read(limit).decode(errors="replace")
    except FileNotFoundError:
        return ""


def last_lines(text: str, count: int) -> list[str]:
    return [line.rstrip()[:_LINE_CHARACTERS] for line in text.splitlines() if line.strip()][-count:]


class Tree:
    """A command and all that descends from it.

    torchrun gives each worker a session of its own, so a process group would miss them. This process
    adopts orphans instead: whatever descends from it, and did not before, belongs to the command.
    """

    def __init__(self, command: Sequence[str], variables: Mapping[str, str], cwd: Path, log: Path) -> None:
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self._strangers = set(psutil.Process().children())
        with log.open("ab") as output:
            self.process = subprocess.Popen(
                command,
                env=variables,
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def members(self) -> list[psutil.Process]:
        found = []
        for child in set(psutil.Process().children()) - self._strangers:
            with suppress(psutil.NoSuchProcess):
                found += [child, *child.children(recursive=True)]
        return found

    def send(self, number: int, only: set[int] | None = None) -> None:
        for member in self.members():
            if only is None or member.pid in only:
                with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                    member.send_signal(number)

    def _gone(self) -> bool:
        self.process.poll()
        for member in self.members():
            if member.pid != self.process.pid:
                with suppress(ChildProcessError):
                    os.waitpid(member.pid, os.WNOHANG)
        return not self.members()

    def wait(self, seconds: float | None) -> bool:
        """Whether the command itself has ended."""
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)
        return self.process.returncode is not None

    def end(self) -> None:
        """SIGTERM, and after a short grace SIGKILL, again and again for what was forked meanwhile."""
        started = time.monotonic()
        self.send(signal.SIGTERM)
        while not self._gone() and time.monotonic() < started + 2 * GRACE_SECONDS:
            if time.monotonic() > started + GRACE_SECONDS:
                self.send(signal.SIGKILL)
            time.sleep(0.02)


@contextmanager
def running(command: Sequence[str], variables: Mapping[str, str], cwd: Path, log: Path) -> Iterator[Tree]:
    tree = None
    try:
        with shielded():
            tree = Tree(command, variables, cwd, log)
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


def run_to_end(
    command: Sequence[str], variables: Mapping[str, str], cwd: Path, timeout: float | None = None
) -> Outcome:
    with tempfile.NamedTemporaryFile(dir=cwd, suffix=".log") as log:
        with running(command, variables, cwd, Path(log.name)) as tree:
            timed_out = not tree.wait(timeout)
        code = tree.process.returncode
        return Outcome(-signal.SIGKILL if code is None else code, read_end(Path(log.name)), timed_out)
