"""Watches leased GPUs during a launch. It only records: no stranger is ever signalled."""

import math
import time
from collections import Counter
from contextlib import suppress

import psutil

from acceptance.contracts.launch import Stranger
from acceptance.errors import RunnerError
from acceptance.scheduling.host_faults import gpu_fault
from acceptance.scheduling.inventory import describe_process, driver_version, inventory
from acceptance.scheduling.leases import Lease
from acceptance.scheduling.logs import ran_out_of_gpu_memory

MARK = "TRAIN_ACCEPTANCE_LEASE"
"""The variable by which a job's processes are known, in a container too."""

_INTERVAL_SECONDS = 0.5
_LISTED = 32
_LASTING_LOOKS = 4


def _carries(process: psutil.Process, mark: str) -> bool:
    try:
        return process.environ().get(MARK) == mark
    except psutil.Error:
        return False


class GpuMonitor:
    def __init__(self, lease: Lease, torch_cuda: int | None = None) -> None:
        self._lease, self._torch_cuda, self._last = lease, torch_cuda, -math.inf
        self._ours: set[int] = set()
        self._unseen: set[int] = set()
        self._strangers: dict[tuple[str, int], Stranger] = {}
        self._lost: str | None = None
        self._still_lost = False
        self._unexplained: Counter[str] = Counter()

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
        if not self._lease.local_gpus or not (now or time.monotonic() - self._last > _INTERVAL_SECONDS):
            return
        self._last = time.monotonic()
        self._still_lost = False
        with suppress(RunnerError):
            self._lease.restore()
        with suppress(RunnerError):
            gpus = {gpu.uuid: gpu for gpu in inventory(self._lease.limits)}
            for uuid in self._lease.local_gpus:
                if uuid not in gpus or gpus[uuid].unusable:
                    self._lost, self._still_lost = uuid, True
                    continue
                # Memory of no listed process may be anyone's, unless it only lags after an exit.
                unlisted = (
                    not gpus[uuid].processes and (gpus[uuid].used or 0) > self._lease.limits.max_used_memory
                )
                self._unexplained[uuid] = self._unexplained[uuid] + 1 if unlisted else 0
                if self._unexplained[uuid] >= _LASTING_LOOKS:
                    self._strangers[uuid, 0] = Stranger(gpu=uuid, pid=0, process="an unlisted process")
                for pid, memory in gpus[uuid].processes.items():
                    if pid not in self._ours and self._is_stranger(pid):
                        found = Stranger(gpu=uuid, pid=pid, process=describe_process(pid))
                        stranger = self._strangers.setdefault((uuid, pid), found)
                        stranger.memory = max(stranger.memory or 0, memory or 0) or None
        self._lease.disturbed |= bool(self._strangers)

    def loss(self, *, lasting: bool = True) -> str | None:
        """A lasting one casts doubt even on a job that ended well."""
        if self._lost and (self._still_lost or not lasting):
            return f"{self._lost} was lost during the job. Reset it or reboot, then run again."
        return None

    def excuse(self, output: str, *, afresh: bool = False, unused: bool = False) -> str | None:
        """Why a failure with this output is not the wheel's. `afresh` is for an unwatched command."""
        for _ in range(2 * afresh):
            self.look(now=True)
        if lost := self.loss(lasting=False):
            return lost
        version = driver_version() if self._lease.local_gpus else "the node's"
        if self._lease.gpus and (fault := gpu_fault(output, version, self._torch_cuda, unused=unused)):
            return fault
        for stranger in self.strangers if ran_out_of_gpu_memory(output) else ():
            who = stranger.process or f"pid {stranger.pid}"
            return f"The job ran out of GPU memory while {who} was on the leased {stranger.gpu}. Run again."
        return None
