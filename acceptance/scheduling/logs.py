"""Reads what a child process printed."""

import os
import re
import shutil
import signal
from pathlib import Path

from acceptance.storage import open_regular

_DISK_FULL = re.compile(r"No space left on device|Disk quota exceeded")
_GPU_FULL = re.compile(
    r"(?i)CUDA\b.{0,40}out of memory|\bOutOfMemoryError|_STATUS_ALLOC_FAILED|cudaErrorMemoryAllocation"
    r"|CUDA_ERROR_OUT_OF_MEMORY|CUDA-capable device.{0,20}busy or unavailable"
)
_LEAST_FREE_BYTES = 8 * 2**20
_READ_BYTES = 2**18
_LINE_CHARACTERS = 400


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def ran_out_of_disk(output: str, folder: Path) -> bool:
    """For a process that failed. On a full disk it may not even have been able to say so."""
    return bool(_DISK_FULL.search(output)) or shutil.disk_usage(folder).free < _LEAST_FREE_BYTES


def ran_out_of_gpu_memory(output: str) -> bool:
    return bool(_GPU_FULL.search(output))


def read_end(path: Path, limit: int = _READ_BYTES, *, up_to: int | None = None) -> str:
    try:
        with open_regular(path) as file:
            end = file.seek(0, os.SEEK_END) if up_to is None else up_to
            skipped = max(end - limit, 0)
            file.seek(skipped)
            if skipped:
                file.readline(limit)  # Half a line could hold half a credential, which no mask would match.
            return file.read(max(end - file.tell(), 0)).decode(errors="replace")
    except OSError:
        return ""


def last_lines(text: str, count: int) -> list[str]:
    return [line.rstrip()[:_LINE_CHARACTERS] for line in text.splitlines() if line.strip()][-count:]
