"""What NVML says about this machine's GPUs."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import psutil
import pynvml

from acceptance.contracts.host import GpuLimits, Query
from acceptance.errors import RunnerError
from acceptance.time_limit import Answer, within

_ABSENT = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
_REFUSED = (*_ABSENT, pynvml.NVML_ERROR_NO_PERMISSION)
_LOST = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)
_USUAL_CAUSE = {"memory": ", as with unified memory", "load": ", as under MIG", "processes": ""}
_PASSING = (pynvml.NVML_ERROR_TIMEOUT, pynvml.NVML_ERROR_UNKNOWN)
GLITCH_SECONDS = 2.0
"""How long a failure of NVML must last before it is believed."""
_HUNG_SECONDS = 60.0
"""Without persistence mode, waking eight GPUs can take half of this."""


class NvmlError(RunnerError):
    """NVML has failed in a way that may pass."""


@dataclass
class Gpu:
    """A whole GPU, or an instance of one that is split by MIG."""

    index: int
    uuid: str
    """Empty if the GPU does not answer at all."""
    name: str = ""
    total: int | None = None
    used: int | None = None
    load: int | None = None
    processes: dict[int, int | None] = field(default_factory=dict)
    """The memory of each compute process, by process id."""
    unusable: str | None = None
    """Why waiting for it is pointless, with the fix."""
    unknown: str | None = None
    """A failed query that may work next time."""

    @property
    def is_instance(self) -> bool:
        return self.uuid.startswith("MIG-")

    def why_busy(self, limits: GpuLimits, *, count_load: bool = True) -> str | None:
        if self.unusable or self.unknown:
            return self.unusable or self.unknown
        if self.processes:
            return f"used by {', '.join(describe_process(pid) or f'pid {pid}' for pid in self.processes)}"
        # In a container the process list can be empty while the GPU is in use.
        if (self.used or 0) > limits.max_used_memory:
            return f"{(self.used or 0) / 2**30:.1f} GiB in use, by no listed process"
        return f"{self.load}% load" if count_load and (self.load or 0) > limits.max_load else None


def describe_process(pid: int) -> str | None:
    """Not the command line, which may hold someone's token."""
    try:
        process = psutil.Process(pid)
        return f"{process.name()} of {process.username()} (pid {pid})"
    except psutil.Error:
        return None


def _unless_hung(call: Callable[[], Answer]) -> Answer:
    try:
        return within(_HUNG_SECONDS, call)
    except TimeoutError:
        raise RunnerError(
            f"NVML has not answered for {_HUNG_SECONDS:.0f} s.", "If nvidia-smi hangs too, reboot the host."
        ) from None


def _initialise() -> None:
    deadline = time.monotonic() + GLITCH_SECONDS
    while True:
        try:
            pynvml.nvmlInit()
            return
        except pynvml.NVMLError as error:
            if error.value not in _PASSING or time.monotonic() > deadline:
                raise
        time.sleep(GLITCH_SECONDS / 20)


@contextmanager
def driver() -> Iterator[None]:
    try:
        _unless_hung(_initialise)
    except pynvml.NVMLError as error:
        mismatch = error.value == pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH
        fix = "Reboot, to load the updated driver." if mismatch else "Use a machine with NVIDIA's driver."
        raise RunnerError(f"NVML finds no GPU ({error}).", fix) from None
    try:
        yield
    finally:
        with suppress(TimeoutError):
            within(GLITCH_SECONDS, pynvml.nvmlShutdown)


def _optional(query: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return query(*arguments)
    except pynvml.NVMLError as error:
        if error.value in (*_ABSENT, pynvml.NVML_ERROR_NOT_FOUND):
            return None
        raise


def driver_version() -> str:
    try:
        return str(pynvml.nvmlSystemGetDriverVersion())
    except pynvml.NVMLError:
        return "unknown"


def _memory(gpu: Gpu, handle: Any) -> None:
    # Drivers before 510 lack version 2, and count what they reserve as used.
    memory = _optional(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
    memory = memory or pynvml.nvmlDeviceGetMemoryInfo(handle)
    gpu.total, gpu.used = memory.total, memory.total - memory.free - getattr(memory, "reserved", 0)


def _load(gpu: Gpu, handle: Any) -> None:
    gpu.load = pynvml.nvmlDeviceGetUtilizationRates(handle).gpu


def _processes(gpu: Gpu, handle: Any) -> None:
    gpu.processes = {p.pid: p.usedGpuMemory for p in pynvml.nvmlDeviceGetComputeRunningProcesses(handle)}


_QUERIES: dict[Query, Callable[[Gpu, Any], None]] = {
    "memory": _memory,
    "load": _load,
    "processes": _processes,
}


def _note_failure(gpu: Gpu, error: Any, query: Query | None = None) -> None:
    if error.value in _LOST:
        gpu.unusable = f"it is lost ({error}); reset it or reboot"
    elif error.value in _REFUSED and query:
        gpu.unusable = gpu.unusable or (
            f"the {query} query is refused ({error}){_USUAL_CAUSE[query]}; to do without it, "
            f"add {query} to gpus.ignore in the host settings"
        )
    elif error.value in _REFUSED:
        gpu.unusable = f"it cannot be opened ({error}); check this user's access to /dev/nvidia*"
    else:
        gpu.unknown = f"a query failed ({error})"


def _inspect(index: int, handle: Any, limits: GpuLimits) -> Gpu:
    gpu = Gpu(index, str(pynvml.nvmlDeviceGetUUID(handle)))
    for name, query in _QUERIES.items():
        try:
            query(gpu, handle)
        except pynvml.NVMLError as error:
            if name not in limits.ignore or error.value not in _REFUSED:
                _note_failure(gpu, error, name)
    # The operator's word also covers figures that mislead, such as memory that stays "used" on a NUMA GPU.
    gpu.used = None if "memory" in limits.ignore else gpu.used
    gpu.load = None if "load" in limits.ignore else gpu.load
    gpu.processes = {} if "processes" in limits.ignore else gpu.processes
    return gpu


def _device(index: int, limits: GpuLimits) -> list[Gpu]:
    gpu = Gpu(index, "")
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        gpu = _inspect(index, handle, limits)
        gpu.name = str(_optional(pynvml.nvmlDeviceGetName, handle) or "")
        if not (_optional(pynvml.nvmlDeviceGetMigMode, handle) or [0])[0]:
            return [gpu]
        slots = range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle))
        handles = (_optional(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, slot) for slot in slots)
        if instances := [_inspect(index, instance, limits) for instance in handles if instance]:
            return instances
        gpu.unusable = "MIG is on, and it has no instances; create some, or switch MIG off"
    except pynvml.NVMLError as error:
        _note_failure(gpu, error)
    return [gpu]


def _named(gpus: list[Gpu], word: str) -> list[Gpu]:
    """By an index, or by a UUID or the start of one."""
    by_uuid = [gpu for gpu in gpus if word[:4] in ("GPU-", "MIG-") and gpu.uuid.startswith(word)]
    return [gpu for gpu in gpus if word == str(gpu.index)] or (by_uuid if len(by_uuid) == 1 else [])


def _ensure_all_answered(gpus: list[Gpu]) -> None:
    """Before a UUID is taken to name no GPU."""
    for gpu in gpus:
        if gpu.unknown and not gpu.uuid:
            raise NvmlError(f"GPU {gpu.index}: {gpu.unknown}.", "Check the driver.")


def _visible(gpus: list[Gpu]) -> list[Gpu]:
    """As CUDA reads its variable: in that order, up to the first entry that names no single GPU."""
    allowed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if allowed is None:
        return gpus
    chosen: list[Gpu] = []
    for word in map(str.strip, allowed.split(",")):
        if not (named := _named(gpus, word)):
            _ensure_all_answered(gpus)
            break
        chosen += [gpu for gpu in named if gpu not in chosen]
    return chosen


def is_for_ci(gpu: Gpu, gpus: list[Gpu], limits: GpuLimits) -> bool:
    return limits.ci is None or any(gpu in _named(gpus, str(word)) for word in limits.ci)


def inventory(limits: GpuLimits) -> list[Gpu]:
    """The visible GPUs that the host settings allow, as they are now. Call it inside `driver`."""
    return _unless_hung(lambda: _inventory(limits))


def _inventory(limits: GpuLimits) -> list[Gpu]:
    try:
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        raise NvmlError(f"NVML cannot count the GPUs ({error}).", "Check the driver.") from None
    gpus = [gpu for index in range(count) for gpu in _device(index, limits)]
    if not all(_named(gpus, str(word)) for word in limits.ci or ()):
        _ensure_all_answered(gpus)
    return [gpu for gpu in _visible(gpus) if is_for_ci(gpu, gpus, limits)]


def bus_indices(uuids: list[str]) -> list[int] | None:
    """The GPUs' places in CUDA's order by PCI bus. None where that order may not be NVML's."""
    try:
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        # CUDA does not count a GPU that it cannot open, and MIG instances have no index.
        every = [str(pynvml.nvmlDeviceGetUUID(handle)) for handle in handles]
    except pynvml.NVMLError:
        return None
    return [every.index(uuid) for uuid in uuids] if set(uuids) <= set(every) else None
