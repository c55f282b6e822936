"""Stands between the controller and one command, and ends all that the command started.

Usage: python -I -S keeper.py LINE GRACE CLEANUP COMMAND...

LINE is a socket to the controller. The command's exit code is sent down it, and when it closes, even
because the controller was killed, the command is ended. CLEANUP is a JSON list: for a container, the
command that removes it. Other inherited descriptors are lease locks, which last as long as this process.
"""

import ctypes
import json
import os
import select
import signal
import sys
import time
from contextlib import suppress

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_POLL_SECONDS = 0.02
_REMOVALS = 3


def _start(command: list[str], *, silent: bool = False) -> int:
    if child := os.fork():
        return child
    try:
        os.setsid()
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM), 0, 0, 0)
        for number in (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        for descriptor in (1, 2) if silent else ():
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        os.execvp(command[0], command)
    except OSError as error:
        print(f"{command[0]}: {error.strerror}", file=sys.stderr, flush=True)
    finally:
        os._exit(127)


def _descendants() -> list[int]:
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{name}/stat", "rb") as file:
                children.setdefault(int(file.read().rpartition(b")")[2].split()[1]), []).append(int(name))
        except (OSError, IndexError):
            continue
    found = children.get(os.getpid(), [])
    for parent in found:
        found += children.pop(parent, [])
    return found


class Keeper:
    def __init__(self, line: int, command: list[str], *, adopt: bool) -> None:
        self._line, self._adopt, self.asked_to_end = line, adopt, False
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: setattr(self, "asked_to_end", True))
        # torchrun gives each worker a session of its own, so a process group would miss them. A container
        # engine's helpers, though, also serve the user's other containers, and must not be adopted.
        if adopt:
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self._child: int | None = _start(command)

    def _any_left(self) -> bool:
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._child:
                    self._child = None
                    self._report(os.waitstatus_to_exitcode(ended[1]))
        except ChildProcessError:
            return False
        return True

    def _report(self, code: int) -> None:
        with suppress(OSError):  # The controller may be gone.
            os.write(self._line, str(code).encode())

    def _send(self, number: int) -> None:
        for pid in _descendants() if self._adopt else filter(None, [self._child]):
            with suppress(ProcessLookupError, PermissionError):
                os.kill(pid, number)

    def watch(self) -> bool:
        """Whether the command ended by itself."""
        while self._any_left() and self._child and not self.asked_to_end:
            if select.select([self._line], [], [], _POLL_SECONDS)[0]:
                break
        return self._child is None

    def end(self, grace: float) -> None:
        """SIGTERM, and after the grace SIGKILL, again and again for what was forked meanwhile."""
        deadline = time.monotonic() + grace
        if self._any_left():
            self._send(signal.SIGTERM)
        while self._any_left():
            if time.monotonic() > deadline:
                self._send(signal.SIGKILL)
            time.sleep(_POLL_SECONDS)


def main() -> None:
    line, grace, cleanup = int(sys.argv[1]), float(sys.argv[2]), json.loads(sys.argv[3])
    # A long-lived helper of a container engine must not inherit a lease.
    for descriptor in map(int, os.listdir("/proc/self/fd")) if cleanup else [line]:
        with suppress(OSError):  # The listing's own descriptor is closed by now.
            os.set_inheritable(descriptor, descriptor <= 2)
    keeper = Keeper(line, sys.argv[4:], adopt=not cleanup)
    ended_by_itself = keeper.watch()
    keeper.end(grace)
    # A container that ended by itself is usually gone already, which some engines report as a failure.
    for _ in range((1 if ended_by_itself else _REMOVALS) if cleanup else 0):
        if not os.waitpid(_start(cleanup, silent=True), 0)[1]:
            return


if __name__ == "__main__":
    main()
