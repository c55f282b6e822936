"""Times steps and reads memory. It is the only observer of its launch, and copies nothing."""

import ctypes
import gc
import resource
import statistics
import time
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from .. import wire
from ..blame import own_work
from ..job import Job
from ..recorder import Recorder
from ..subject.batch import Call
from ..subject.finding import Found, Search, architecture_of, unwrapped
from .calls import watch_calls


class _MallocInfo(ctypes.Structure):
    _fields_ = (("before", ctypes.c_size_t * 8), ("free", ctypes.c_size_t), ("after", ctypes.c_size_t))


def _held() -> int:
    """Host memory in use. Resident memory would not do: it creeps up as a healthy heap fragments."""
    pages = Path("/proc/self/statm").read_text().split()
    libc = ctypes.CDLL(None)
    if hasattr(libc, "mallinfo2"):
        libc.mallinfo2.restype = _MallocInfo
        return int(pages[5]) * resource.getpagesize() - int(libc.mallinfo2().free)
    if hasattr(libc, "malloc_trim"):  # Before glibc 2.33.
        libc.malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def _growth(sizes: list[int]) -> int:
    """Over stretches of a third, so that a leak on every third step counts and a single jump does not."""
    stretch = max((len(sizes) - 1) // 3, 1)
    return int(statistics.median(b - a for a, b in zip(sizes, sizes[stretch:], strict=False)) / stretch)


class Meter:
    def __init__(self, job: Job, recorder: Recorder) -> None:
        self._job = job
        self._warm_up = job.warm_up or 1
        self._recorder = recorder
        self._gpu: torch.device | None = None
        self._masks: list[tuple[torch.Size, Any]] = []
        self._steps: list[dict[str, Any]] = []
        self._started = time.perf_counter()
        Search(self._on_model)
        register_optimizer_step_post_hook(self._after_step)

    def _on_model(self, found: Found) -> None:
        self._recorder.claim()
        self._gpu = found.device if found.device.type == "cuda" else None
        self._architecture = architecture_of(unwrapped(found.called), self._job)
        watch_calls(found, self._before_forward, lambda _output: None)

    def _before_forward(self, call: Call) -> None:
        if torch.is_grad_enabled():
            batch = self._architecture.read_call(call)
            self._masks.append((batch.ids.shape, batch.mask))

    @own_work
    def _after_step(self, *_arguments: object) -> None:
        """A step runs from the end of one update to the end of the next, so loading and logging count."""
        if not self._masks:
            return  # A second optimizer.
        if self._gpu:
            torch.cuda.synchronize(self._gpu)
        seconds = time.perf_counter() - self._started
        rows = [
            length
            for shape, mask in self._masks
            for length in ([shape[1]] * shape[0] if mask is None else mask.count_nonzero(dim=1).tolist())
        ]
        self._masks.clear()
        gc.collect()  # Garbage that is waiting for the collector is no leak.
        allocated = torch.cuda.memory_allocated(self._gpu) if self._gpu else 0
        self._steps.append({"seconds": seconds, "rows": rows, "host": _held(), "allocated": allocated})
        self._recorder.batches += 1
        self._recorder.heartbeat(f"step {len(self._steps)}")
        self._started = time.perf_counter()

    def report(self) -> wire.Performance | None:
        timed = self._steps[self._warm_up :]
        sampled = self._steps[self._warm_up - 1 :]
        if len(timed) < 2:
            self._recorder.facts.errors["perf"] = f"only {len(self._steps)} step(s) were made; obey max_steps"
            return None
        rows = [length for step in timed for length in step["rows"]]
        facts = wire.Performance(
            step_seconds=[step["seconds"] for step in timed[:1000]],
            median_step_seconds=statistics.median(step["seconds"] for step in timed),
            tokens_per_second=statistics.median(sum(step["rows"]) / step["seconds"] for step in timed),
            shortest_row=min(rows),
            longest_row=max(rows),
            peak_host=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
            host_growth=_growth([step["host"] for step in sampled]),
        )
        if self._gpu:
            facts.peak_allocated = torch.cuda.max_memory_allocated(self._gpu)
            facts.peak_reserved = torch.cuda.max_memory_reserved(self._gpu)
            facts.allocated_growth = _growth([step["allocated"] for step in sampled])
        return facts
