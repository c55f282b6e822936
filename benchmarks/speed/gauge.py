"""Watches a piece of work from outside: its time, its largest process, and a folder's size."""

import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass
class Cost:
    seconds: float = 0
    peak: int = 0
    scratch: int = 0
    held: float = 0
    """Seconds for which a case has its devices."""


def _peak(process: psutil.Process) -> int:
    with suppress(OSError, IndexError):
        return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[0]) * 1024
    return 0


def _size(folder: Path) -> int:
    with suppress(OSError):
        return sum(path.lstat().st_size for path in folder.rglob("*"))
    return 0


def gauged(work: Callable[[], object], scratch: Path) -> Cost:
    cost, ended = Cost(), threading.Event()

    def watch() -> None:
        while not ended.wait(0.5):
            cost.peak = max([cost.peak, *map(_peak, psutil.Process().children(recursive=True))])
            cost.scratch = max(cost.scratch, _size(scratch))

    (watcher := threading.Thread(target=watch)).start()
    started = time.monotonic()
    try:
        work()
        cost.seconds = cost.held = time.monotonic() - started
    finally:
        ended.set()
        watcher.join()
    return cost
