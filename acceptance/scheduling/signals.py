"""Turns SIGINT and SIGTERM into one exception in each thread, which clean-up can put off.

The main thread gets it at once. Other threads get it when they next call `checkpoint`.
"""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType

from acceptance.errors import Cancelled, RunnerError


@dataclass
class _Process:
    received: int | None = None
    halted: str | None = None


class _Thread(threading.local):
    shields = 0
    raised = False


_process, _thread = _Process(), _Thread()


def raise_if_cancelled() -> None:
    # Once only: GitHub follows SIGINT with SIGTERM, which must not cut the clean-up short.
    if _process.received and not _thread.shields and not _thread.raised:
        _thread.raised = True
        raise Cancelled(_process.received)


def _on_signal(number: int, _frame: FrameType | None) -> None:
    _process.received = _process.received or number
    raise_if_cancelled()


def was_cancelled() -> bool:
    return _process.received is not None


def halt(reason: str) -> None:
    """Ends the work of every thread at its next checkpoint, as a fault of the runner would."""
    _process.halted = _process.halted or reason


def checkpoint() -> None:
    """To be called in every loop that waits."""
    raise_if_cancelled()
    if _process.halted and not _thread.shields:
        raise RunnerError(_process.halted)


@contextmanager
def cancellable() -> Iterator[None]:
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # Under nohup it is.
        numbers.append(signal.SIGHUP)
    previous = {number: signal.signal(number, _on_signal) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        _process.received, _process.halted, _thread.raised = None, None, False


@contextmanager
def shielded() -> Iterator[None]:
    """A cancellation that arrives in here takes effect at the end."""
    _thread.shields += 1
    try:
        yield
    finally:
        _thread.shields -= 1
    raise_if_cancelled()
