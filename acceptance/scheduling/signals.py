"""Turns SIGINT and SIGTERM into one exception, which clean-up can put off."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType

from acceptance.errors import Cancelled


@dataclass
class _State:
    shields: int = 0
    received: int | None = None
    raised: bool = False


_state = _State()


def _raise_if_due() -> None:
    # Once only: GitHub follows SIGINT with SIGTERM, which must not cut the clean-up short.
    if _state.received and not _state.shields and not _state.raised:
        _state.raised = True
        raise Cancelled(_state.received)


def _on_signal(number: int, _frame: FrameType | None) -> None:
    _state.received = _state.received or number
    _raise_if_due()


def was_cancelled() -> bool:
    return _state.received is not None


@contextmanager
def cancellable() -> Iterator[None]:
    _state.received, _state.raised = None, False
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # Under nohup it is.
        numbers.append(signal.SIGHUP)
    previous = {number: signal.signal(number, _on_signal) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextmanager
def shielded() -> Iterator[None]:
    """A cancellation that arrives in here takes effect at the end."""
    _state.shields += 1
    try:
        yield
    finally:
        _state.shields -= 1
    _raise_if_due()
