"""Leases whole GPUs: idle ones, each under a lock that all users of the host share."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import pynvml
from filelock import FileLock, Timeout

from acceptance.errors import RunnerError

_DEFAULT_LOCKS = "/var/tmp/train-acceptance-locks"
_IDLE_BYTES = 2**30
_POLL_SECONDS = 2.0
_LONGEST_WAIT = 6 * 3600


@dataclass(frozen=True)
class Gpu:
    uuid: str
    idle: bool


def _inspect(index: int) -> Gpu | None:
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        uuid = str(pynvml.nvmlDeviceGetUUID(handle))
    except pynvml.NVMLError:
        return None
    try:
        # In a container the process list can be empty while the GPU is in use, so memory counts too.
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle, version=pynvml.nvmlMemory_v2)
        busy = bool(pynvml.nvmlDeviceGetComputeRunningProcesses(handle))
        return Gpu(uuid, not busy and memory.total - memory.free - memory.reserved < _IDLE_BYTES)
    except pynvml.NVMLError:
        return Gpu(uuid, idle=False)


def _inventory(needed: int) -> list[Gpu]:
    fix = "Run the case on a machine with enough GPUs, or set 'device: cpu'."
    try:
        pynvml.nvmlInit()
        try:
            found = [_inspect(index) for index in range(pynvml.nvmlDeviceGetCount())]
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        raise RunnerError(f"The case needs {needed} GPU(s), and NVML finds none ({error}).", fix) from None
    allowed = os.environ.get("CUDA_VISIBLE_DEVICES")
    words = [word.strip() for word in (allowed or "").split(",") if word.strip()]
    gpus = [
        gpu
        for index, gpu in enumerate(found)
        if gpu and (allowed is None or any(word == str(index) or gpu.uuid.startswith(word) for word in words))
    ]
    if len(gpus) < needed:
        raise RunnerError(f"The case needs {needed} GPU(s), and {len(gpus)} are visible.", fix)
    return gpus


def ensure_gpus(needed: int) -> None:
    """Fails before any slow work if this machine could never run the case."""
    _inventory(needed)


def _lock_folder() -> Path:
    folder = Path(os.environ.get("TRAIN_ACCEPTANCE_LOCKS") or _DEFAULT_LOCKS)
    with suppress(FileExistsError):
        folder.mkdir(parents=True)
        folder.chmod(0o777)  # Not sticky: Linux would refuse to open another user's lock file.
    return folder


@contextmanager
def lease(needed: int, on_wait: Callable[[str], None]) -> Iterator[list[str]]:
    """The UUIDs of `needed` GPUs. It holds all or none, so two runs cannot block each other."""
    deadline = time.monotonic() + _LONGEST_WAIT
    while time.monotonic() < deadline:
        with ExitStack() as locks:
            held: list[str] = []
            for gpu in _inventory(needed):
                if gpu.idle and len(held) < needed:
                    with suppress(Timeout):
                        locks.enter_context(
                            FileLock(_lock_folder() / f"{gpu.uuid}.lock", timeout=0, mode=0o666)
                        )
                        held.append(gpu.uuid)
            if len(held) == needed:
                yield held
                return
        on_wait(f"waiting for {needed} free GPU(s)")
        time.sleep(_POLL_SECONDS)
    raise RunnerError(f"{needed} GPU(s) did not come free in {_LONGEST_WAIT // 3600} hours.", "Run it again.")
