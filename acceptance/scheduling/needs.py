"""What a case asks of the machine, and whether the machine could ever give it."""

import shutil
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from acceptance.contracts.config import Case
from acceptance.contracts.host import GpuLimits
from acceptance.errors import NoRoomError, RunnerError
from acceptance.scheduling.inventory import GLITCH_SECONDS, Gpu, NvmlError, driver, inventory
from acceptance.scheduling.lock_folder import LockFolder


def gibibytes(size: float) -> str:
    return f"{size / 2**30:.1f} GiB"


@dataclass(frozen=True)
class Want:
    gpus: int
    gpu_memory: int = 0
    host_memory: int = 0
    exclusive: bool = False
    gpu_model: str = ""
    """Set where a run is to be compared with another: models differ in the random numbers that they draw."""
    ranks: int = 1
    nodes: int = 1

    @classmethod
    def of(cls, case: Case) -> "Want":
        gpus = case.ranks if case.device == "cuda" else 0
        needs = case.needs
        return cls(
            gpus, needs.gpu_memory, needs.host_memory, case.exclusive, ranks=case.ranks, nodes=case.nodes
        )

    def why_unfit(self, gpu: Gpu) -> str | None:
        if gpu.is_instance and self.gpus > 1:
            return "MIG instances serve cases of one rank only"
        if gpu.unusable or (gpu.unknown and gpu.total is None):
            return gpu.unusable
        if self.gpu_model not in ("", gpu.name):
            return f"it is no {self.gpu_model}"
        # Without a figure of its own, a GPU shares the host's memory.
        total = gpu.total or psutil.virtual_memory().total
        return f"it has {gibibytes(total)}" if total < self.gpu_memory else None


class Shortage:
    """Tells a machine that can never serve a case from one whose NVML fails for a moment."""

    def __init__(self, want: Want, limits: GpuLimits) -> None:
        self._want = want
        self._limits = limits
        self._since: float | None = None

    def _too_few(self, gpus: list[Gpu], fitting: list[Gpu]) -> RunnerError:
        want = self._want
        size = f" of {gibibytes(want.gpu_memory)}" if want.gpu_memory else ""
        visible = "visible" if self._limits.ci is None else "visible and under gpus.ci in the host settings"
        unfit = (f" GPU {gpu.index}: {want.why_unfit(gpu)}." for gpu in gpus if gpu not in fitting)
        self._since = self._since or time.monotonic()
        may_pass = any(gpu.unusable for gpu in gpus) and time.monotonic() - self._since < GLITCH_SECONDS
        return (NvmlError if may_pass else RunnerError)(
            f"The case needs {want.gpus} GPU(s){size}. {len(gpus)} are {visible}, and {len(fitting)} can "
            f"serve.{''.join(dict.fromkeys(unfit))}",
            "Run it on a machine with enough GPUs, or set 'device: cpu'.",
        )

    def eligible(self) -> list[Gpu]:
        """The GPUs that may serve, then those that only an exclusive case holds.

        Too few is an error: an NvmlError if it is worth asking again.
        """
        gpus = inventory(self._limits)
        fitting = [gpu for gpu in gpus if not self._want.why_unfit(gpu)]
        if len(fitting) < self._want.gpus:
            raise self._too_few(gpus, fitting)
        self._since = None
        others = [gpu for gpu in gpus if gpu not in fitting and not gpu.unusable]
        return fitting + others if self._want.exclusive else fitting

    def ensure_none(self) -> None:
        deadline = time.monotonic() + 2 * GLITCH_SECONDS
        while time.monotonic() < deadline:
            with suppress(NvmlError):
                self.eligible()
                return
            time.sleep(GLITCH_SECONDS / 20)
        self.eligible()


def ensure_disk(needed: int, folder: Path) -> None:
    if (free := shutil.disk_usage(folder).free) < needed:
        raise NoRoomError(
            f"The case needs {gibibytes(needed)} of disk, and {folder} has {gibibytes(free)} free.",
            "Free some space, or move TRAIN_ACCEPTANCE_CACHE.",
            folder,
            needed,
        )


def ensure_possible(want: Want, limits: GpuLimits) -> None:
    """Fails before any slow work if this machine could never run the case."""
    if want.nodes > 1:
        raise RunnerError(
            f"The case needs {want.nodes} nodes, and this is one machine.", "Run it with --executor slurm."
        )
    if (total := psutil.virtual_memory().total) < want.host_memory:
        raise RunnerError(
            f"The case needs {gibibytes(want.host_memory)} of memory, and the host has {gibibytes(total)}.",
            "Run it on a larger machine.",
        )
    if not want.gpus:
        return
    with ExitStack() as nvml:
        try:
            nvml.enter_context(driver())
        except RunnerError as error:
            problem = f"The case needs {want.gpus} GPU(s). {error}"
            raise RunnerError(problem, "Or set 'device: cpu'.") from None
        Shortage(want, limits).ensure_none()
    LockFolder().prepare()
