"""Tells a GPU that is free from one that is between two of someone's jobs."""

import math
import time

from acceptance.contracts.host import GpuLimits
from acceptance.scheduling.inventory import Gpu

# The load is an average over up to a second, and so outlasts the job that made it.
_HANDOVER_SECONDS = 2.0


class Settling:
    def __init__(self, limits: GpuLimits) -> None:
        self._limits = limits
        self._quiet_since: dict[str, float] = {}
        self._disturbed: dict[str, float | None] = {}

    def forget(self, gpu: Gpu) -> None:
        self._quiet_since.pop(gpu.uuid, None)

    def why_not_free(self, gpu: Gpu, released: float | None) -> str | None:
        """For a GPU that no one leases. If a job of ours has just `released` it, that job kept watch."""
        handed_over = released is not None and 0 <= time.time() - released < _HANDOVER_SECONDS
        if gpu.processes:
            self._disturbed[gpu.uuid] = released
        handed_over = handed_over and self._disturbed.get(gpu.uuid) != released
        if reason := gpu.why_busy(self._limits, count_load=not handed_over):
            self.forget(gpu)
            return reason
        if handed_over:
            self._quiet_since[gpu.uuid] = -math.inf
        quiet_since = self._quiet_since.setdefault(gpu.uuid, time.monotonic())
        return "idle, and settling" if time.monotonic() - quiet_since < self._limits.settle else None
