"""Every way a command can end early, each with its exit code."""

import errno
import signal
from collections.abc import Iterable
from pathlib import Path

EXIT_CODES = {"passed": 0, "rejected": 1, "inconclusive": 3}


class AcceptanceError(Exception):
    """An ending that the user is told about: what happened, then how to fix it."""

    exit_code: int

    def __init__(self, problem: str, fix: str = "") -> None:
        super().__init__(f"{problem} {fix}".strip())
        self.problem, self.fix = problem, fix


class UsageError(AcceptanceError):
    """The command line, the config or a file that they name is wrong."""

    exit_code = 2
    parts: "tuple[UsageError, ...]" = ()
    """Set if it stands for several."""


class RunnerError(AcceptanceError):
    """The machine, an index or the model hub failed, which says nothing about the wheel."""

    exit_code = EXIT_CODES["inconclusive"]


class BusyError(RunnerError):
    """Others held the GPUs or the nodes for as long as there was time to wait."""


class NoRoomError(RunnerError):
    """A disk lacks `needed` free bytes, which pruning may find."""

    def __init__(self, problem: str, fix: str, place: Path, needed: int) -> None:
        super().__init__(problem, fix)
        self.place, self.needed = place, needed


class Cancelled(BaseException):
    """SIGINT or SIGTERM arrived. Like KeyboardInterrupt, it passes through `except Exception`."""

    def __init__(self, number: int) -> None:
        super().__init__(f"The run was cancelled by {signal.Signals(number).name}.")
        self.exit_code = 128 + number


def describe_os_error(error: OSError) -> str:
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return (
            "The disk is full. Free some space, or move --output or TRAIN_ACCEPTANCE_CACHE, then run again."
        )
    return f"The machine refused an operation: {error}. Correct that, then run again."


def all_of(errors: Iterable[UsageError]) -> UsageError:
    """Returns one error that has each of them, on a line of its own."""
    each = (one for error in errors for one in error.parts or [error])
    distinct = list({str(error): error for error in each}.values())
    if len(distinct) == 1:
        return distinct[0]
    joined = UsageError("\n- ".join([f"There are {len(distinct)} problems:", *map(str, distinct)]))
    joined.parts = tuple(distinct)
    return joined
