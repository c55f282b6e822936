"""Failures that a job's output shows to be the host's, each with its cure."""

import re
import shutil
from contextlib import suppress
from pathlib import Path

SHARED_MEMORY = "/dev/shm"
DEFAULT_CUDA = 13
_LEAST_SHARED_BYTES = 2**20
_DRIVERS = {11: 450, 12: 525, 13: 580}
"""For each major version of CUDA, the first driver that runs it."""

_NO_COMPILER = re.compile(
    r"Failed to find C compiler|No working C\+\+ compiler found|InvalidCxxCompiler|Python\.h: No such file"
    r"|No such file or directory: '[^']*\b(gcc|cc|clang|g\+\+)'"
)
_NO_SHARED_MEMORY = re.compile(
    r"(?i)insufficient shared memory|out of shared memory|unable to (write to|resize) file </torch_"
    r"|unable to allocate shared memory|(creating|extend) .{0,40}/dev/shm"
    r"|No space left on device.{0,20}/dev/shm|/dev/shm.{0,80}No space left on device"
)
_OLD_DRIVER = re.compile(
    r"NVIDIA driver on your system is too old|driver version is insufficient for CUDA runtime"
    r"|forward compatibility was attempted on non supported HW|unsupported display driver / cuda driver"
)
_CLUSTER_GLITCH = re.compile(r"Stale file handle|\[Errno 5\] Input/output error|EADDRINUSE")
_LOST_GPU = re.compile(r"fallen off the bus|GPU is lost|uncorrectable ECC error")
_NO_KERNELS = re.compile(
    r"(?s)[/\\]kernels[/\\].*(OfflineModeIsEnabled|LocalEntryNotFoundError|[Oo]ffline mode)"
    r"|Hub kernels are disabled through"
)
_NO_TOOLKIT = re.compile(
    r"MissingCUDAException|CUDAMismatchException|CUDA_HOME (does not exist|environment variable is not set)"
    r"|No such file or directory: '[^']*\bnvcc'|Ninja is required to load"
)


def _shared_memory_is_full() -> bool:
    with suppress(OSError):
        return shutil.disk_usage(SHARED_MEMORY).free < _LEAST_SHARED_BYTES
    return False


def oom_kills() -> int:
    """How many processes the kernel has killed for lack of memory since it started, in any cgroup."""
    with suppress(OSError):
        if match := re.search(r"(?m)^oom_kill (\d+)", Path("/proc/vmstat").read_text()):
            return int(match[1])
    return 0


def host_lack(output: str) -> str | None:
    """For a process that failed."""
    if _NO_COMPILER.search(output):
        return (
            "The job needs a C compiler and Python's headers, as Triton does, and found none. "
            "Install gcc and python3-dev, in the image if there is one, then run again."
        )
    if _NO_TOOLKIT.search(output):
        return (
            "The job builds a CUDA extension, as DeepSpeed does, and found no ninja or no CUDA toolkit that "
            "matches torch's. Install them, and set CUDA_HOME, then run again."
        )
    if _NO_SHARED_MEMORY.search(output) or _shared_memory_is_full():
        return (
            f"{SHARED_MEMORY} is full. Free it or remount it larger; in a container, raise 'shm-size'. "
            "Then run again."
        )
    if _NO_KERNELS.search(output):
        return (
            "The job asked for a kernel from the hub, which jobs cannot reach. "
            "Set USE_HUB_KERNELS to YES under 'env', which lets them, then run again."
        )
    return None


def cluster_glitch(output: str) -> str | None:
    """For a process that failed on a cluster. A control would come too late to meet these."""
    found = _CLUSTER_GLITCH.search(output)
    return found and f"The shared storage or a port failed the job ({found[0]}). Run again with --resume."


def unfit_host(control: str) -> str:
    return (
        f"torch alone fails there too, with no code of the wheel: {control}. "
        "Mend the host, or choose another build of torch, then run again. 'train-acceptance doctor' tries it."
    )


def is_older(driver: str, cuda: int | None) -> bool:
    """Than a major version of CUDA needs."""
    major = driver.partition(".")[0]
    return major.isdigit() and 0 < int(major) < _DRIVERS.get(cuda or 0, 0)


def gpu_fault(output: str, driver: str, torch_cuda: int | None, *, unused: bool) -> str | None:
    """For a process that was given GPUs, and failed or did not use them."""
    if _LOST_GPU.search(output):
        return "A GPU was lost during the job. Reset it or reboot, then run again."
    needed = _DRIVERS.get(torch_cuda or 0)
    # A compatibility package lets an older driver serve, so the versions alone excuse only a missing device.
    unused = unused or bool(
        re.search(r"(?i)cuda.{0,40}(not available|unavailable|initializ)|no cuda|no accelerator", output)
    )
    if _OLD_DRIVER.search(output) or (unused and is_older(driver, torch_cuda)):
        built = f", which is built for CUDA {torch_cuda} and needs driver {needed} or later" if needed else ""
        return (
            f"The NVIDIA driver ({driver}) is too old for this build of torch{built}. "
            "Update the driver, or choose an older build with 'torch-backend', then run again."
        )
    return None
