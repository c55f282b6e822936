"""On a shared file system, one machine may see another's new file only after a while."""

import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

Listing = dict[str, tuple[int, int]]
"""By each file's path: the time of its last change, and its size."""
_PRIVATE = {"home", "peers", "__pycache__", "torchrun"}
_POLL_SECONDS = 0.1


def _state(path: str) -> tuple[int, int]:
    status = os.lstat(path)
    return status.st_mtime_ns, status.st_size


def _is_passing(name: str) -> bool:
    return name.endswith(".partial") or name.startswith(".nfs")


def list_files(folder: str | Path) -> Listing:
    """Leaves out caches, messages and files that are still being written."""
    found: Listing = {}
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name not in _PRIVATE]
        for path in (str(Path(parent, name)) for name in names if not _is_passing(name)):
            with suppress(FileNotFoundError):
                found[path] = _state(path)
    return found


def newest(entries: Iterable[tuple[str, tuple[int, int]]]) -> Listing:
    return dict(sorted(entries))


def look_again(folder: Path) -> None:
    """Reading a folder makes an NFS client forget that a file was not in it."""
    with suppress(OSError):
        next(folder.iterdir(), None)


def _is_here(path: str, state: tuple[int, int]) -> bool:
    try:
        return _state(path) >= tuple(state)
    except OSError:
        return False


def await_files(listing: Listing, seconds: float, on_wait: Callable[[], None] = lambda: None) -> list[str]:
    """Returns the files that this machine still lacks, or has in an older state, after that long."""
    deadline = time.monotonic() + seconds
    lacking = list(listing)
    while lacking := [path for path in lacking if not _is_here(path, listing[path])]:
        if time.monotonic() >= deadline:
            break
        on_wait()
        time.sleep(_POLL_SECONDS)
        for folder in {folder for path in lacking for folder in Path(path).parents[:3]}:
            look_again(folder)
    return lacking
