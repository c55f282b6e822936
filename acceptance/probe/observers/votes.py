"""Lets the ranks agree on something between two steps."""

import time
from contextlib import suppress

from ..peers import PeerError, Peers

_PATIENCE_SECONDS = 30


class Votes:
    """A rank that a fault keeps from its step must not hang the others, so they stop asking it."""

    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._all_answer = True

    def _of_all(self, topic: str, value: float) -> list[float]:
        if self._all_answer:
            self._peers.begin(topic)
            deadline = time.monotonic() + _PATIENCE_SECONDS
            with suppress(PeerError):
                return self._peers.gather(value, give_up=lambda _rank: time.monotonic() > deadline)
            self._all_answer = False
        return [value]

    def largest(self, topic: str, value: int) -> int:
        return int(max(self._of_all(topic, value)))
