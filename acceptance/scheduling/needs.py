"""What a case asks of the machine, and whether the machine could ever give it."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import psutil

from acceptance.contracts.config import Case
from acceptance.contracts.host import GpuLimits
from acceptance.errors import RunnerError
from acceptance.scheduling.inventory import Gpu, driver, inventory
from acceptance.scheduling.lock_folder import LockFolder


def gibibytes(size: float) -> str:
    return f"{size / 2**30:.1f} GiB"


@dataclass(frozen=True)
class Want:
    gpus: int
    gpu_memory: int = 0
    host_memory: int = 0
    exclusive: bool = False

    @classmethod
    def of(cls, case: Case) -> "Want":
        gpus = case.ranks if case.device == "cuda" else 0
        return cls(gpus, case.needs.gpu_memory, case.needs.host_memory, case.exclusive)

    def _why_unfit(self, gpu: Gpu) -> str | None:
        if gpu.is_instance and self.gpus > 1:
            return "MIG instances serve cases of one rank only"
        # Without a figure of its own, a GPU shares the host's memory.
        total = gpu.total or psutil.virtual_memory().total
        return gpu.unusable or (f"it has {gibibytes(total)}" if total < self.gpu_memory else None)

    def fitting(self, gpus: list[Gpu]) -> list[Gpu]:
        """The GPUs that could serve. Too few is an error, since waiting would not help."""
        reasons = [self._why_unfit(gpu) for gpu in gpus]
        fitting = [gpu for gpu, reason in zip(gpus, reasons, strict=True) if not reason]
        if len(fitting) < self.gpus:
            size = f" of {gibibytes(self.gpu_memory)}" if self.gpu_memory else ""
            unfit = (f" GPU {gpu.index}: {why}." for gpu, why in zip(gpus, reasons, strict=True) if why)
            raise RunnerError(
                f"The case needs {self.gpus} GPU(s){size}. {len(gpus)} are visible, and {len(fitting)} can "
                f"serve.{''.join(dict.fromkeys(unfit))}",
                "Run it on a machine with enough GPUs, or set 'device: cpu'.",
            )
        return fitting


def ensure_disk(needed: int, folder: Path) -> None:
    if (free := shutil.disk_usage(folder).free) < needed:
        raise RunnerError(
            f"The case needs {gibibytes(needed)} of disk, and {folder} has {gibibytes(free)} free.",
            "Free some space, or move TRAIN_ACCEPTANCE_CACHE.",
        )


def ensure_possible(want: Want, limits: GpuLimits) -> None:
    """Fails before any slow work if this machine could never run the case."""
    if (total := psutil.virtual_memory().total) < want.host_memory:
        raise RunnerError(
            f"The case needs {gibibytes(want.host_memory)} of memory, and the host has {gibibytes(total)}.",
            "Run it on a larger machine.",
        )
    if not want.gpus:
        return
    try:
        with driver():
            gpus = inventory(limits)
    except RunnerError as error:
        raise RunnerError(f"The case needs {want.gpus} GPU(s). {error}", "Or set 'device: cpu'.") from None
    want.fitting(gpus)
    LockFolder().prepare()
