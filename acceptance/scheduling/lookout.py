"""Watches leased GPUs during a launch. It only records: no stranger is ever signalled."""

import math
import time
from contextlib import suppress

import psutil

from acceptance.contracts.launch import Stranger
from acceptance.errors import RunnerError
from acceptance.scheduling.inventory import describe_process, inventory
from acceptance.scheduling.leases import Lease

MARK = "TRAIN_ACCEPTANCE_LEASE"
"""The variable by which a job's processes are known, in a container too."""

_INTERVAL_SECONDS = 0.5
_LISTED = 32


def _carries(process: psutil.Process, mark: str) -> bool:
    try:
        return process.environ().get(MARK) == mark
    except psutil.Error:
        return False


class Lookout:
    def __init__(self, lease: Lease) -> None:
        self._lease, self._last = lease, -math.inf
        self._ours: set[int] = set()
        self._unseen: set[int] = set()
        self._strangers: dict[tuple[str, int], Stranger] = {}
        self.lost: str | None = None

    @property
    def strangers(self) -> list[Stranger]:
        return list(self._strangers.values())[:_LISTED]

    def _is_stranger(self, pid: int) -> bool:
        try:
            process = psutil.Process(pid)
            if any(_carries(relative, self._lease.id) for relative in (process, *process.parents())):
                self._ours.add(pid)
        except psutil.Error:
            # It has just ended, unless it is listed again: then it lives in another process namespace.
            if pid not in self._unseen:
                self._unseen.add(pid)
                return False
        return pid not in self._ours

    def look(self, *, now: bool = False) -> None:
        if not self._lease.gpus or not (now or time.monotonic() - self._last > _INTERVAL_SECONDS):
            return
        self._last = time.monotonic()
        with suppress(RunnerError):
            gpus = {gpu.uuid: gpu for gpu in inventory(self._lease.limits)}
            for uuid in self._lease.gpus:
                if uuid not in gpus or gpus[uuid].unusable:
                    self.lost = uuid
                    continue
                for pid, memory in gpus[uuid].processes.items():
                    if pid not in self._ours and self._is_stranger(pid):
                        found = Stranger(gpu=uuid, pid=pid, process=describe_process(pid))
                        stranger = self._strangers.setdefault((uuid, pid), found)
                        stranger.memory = max(stranger.memory or 0, memory or 0) or None
        self._lease.disturbed |= bool(self._strangers)
