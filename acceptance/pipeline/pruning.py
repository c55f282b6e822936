"""Keeps the cache within its limit, and the disk from filling. What a live run is using stays."""

import fcntl
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from acceptance.cache import cache_folder, cache_lock, entries_in_use
from acceptance.contracts.host import Host
from acceptance.environment.store import NAME
from acceptance.planning.hub import downloaded_repository, remove_repository
from acceptance.scheduling.needs import gibibytes

# Named, so that a cache folder that also holds someone's own files loses none of them.
_ENTRY = re.compile(
    rf"uv|resolutions|(candidates|containers|downloaded-models|references)/([0-9a-f]{{64}}|unhashed)"
    rf"|environments/{NAME.pattern}"
)
_MOST_KEPT_FREE = 10 * 2**30
_SHARE_KEPT_FREE = 0.1


@dataclass(frozen=True)
class _Entry:
    path: Path
    content: Path
    """Where its bytes are. A model's are in the hub's cache."""
    size: int
    last_used: float

    @property
    def name(self) -> str:
        if self.content != self.path:
            return f"the model {self.content.name.removeprefix('models--').replace('--', '/')}"
        return str(self.path.relative_to(cache_folder()))


def _size(folder: Path, *, through_links: bool = False) -> int:
    blocks = {}
    for parent, _, names in os.walk(folder):
        for name in (".", *names):
            with suppress(OSError):  # A live run has just removed it.
                status = os.stat(os.path.join(parent, name), follow_symlinks=through_links)  # noqa: PTH116, PTH118
                blocks[status.st_ino] = status.st_blocks
    return 512 * sum(blocks.values())


def _size_of_environment(folder: Path) -> int:
    """It has tens of thousands of files, which change only while a run has it."""
    noted = folder / "size"
    with suppress(OSError, ValueError):
        if noted.stat().st_mtime > folder.stat().st_mtime:
            return int(noted.read_bytes())
    size = _size(folder)
    with suppress(OSError):
        used = folder.stat()
        noted.write_text(str(size), encoding="utf-8")
        os.utime(folder, ns=(used.st_atime_ns, used.st_mtime_ns))
    return size


def _entry(path: Path) -> _Entry:
    last_used = path.stat().st_mtime
    if path.parent.name == "downloaded-models" and (repository := downloaded_repository(path)):
        return _Entry(path, repository, _size(repository, through_links=True), last_used)
    size = _size_of_environment(path) if path.parent.name == "environments" else _size(path)
    return _Entry(path, path, size, last_used)


def _entries() -> list[_Entry]:
    """Least recently used first. uv's cache is last: it is one piece, and environments are built from it."""
    cache, entries = cache_folder(), []
    for path in (*cache.glob("*"), *cache.glob("*/*")):
        if _ENTRY.fullmatch(str(path.relative_to(cache))) and not path.is_symlink():
            with suppress(FileNotFoundError):
                entries.append(_entry(path))
    return sorted(entries, key=lambda entry: (entry.path.name == "uv", entry.last_used))


@contextmanager
def _unless_locked(path: Path) -> Iterator[bool]:
    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_free = True
        except BlockingIOError:
            is_free = False
        yield is_free


def _remove(entry: _Entry) -> bool:
    """False if it is in use."""
    path = entry.path
    if path.name == "uv":
        with _unless_locked(path / ".lock") as is_free:  # Each uv process holds it.
            for child in path.iterdir() if is_free else ():
                if child.is_dir():
                    shutil.rmtree(child, ignore_errors=True)
            return is_free
    if path.parent.name == "environments":
        with _unless_locked(Path(f"{path}.lock")) as is_free:
            if is_free:
                shutil.rmtree(path, ignore_errors=True)
            return is_free
    with cache_lock("pruning", exclusive=True):
        if path in entries_in_use():
            return False
        if entry.content != path:
            remove_repository(entry.content)
        shutil.rmtree(path, ignore_errors=True)
    return True


def _try_removing(entry: _Entry) -> tuple[bool, str]:
    """Whether it is gone, and a line that says so. One that stays must not stop the pruning of the others."""
    try:
        if _remove(entry):
            return True, f"Removed {entry.name} ({gibibytes(entry.size)})."
    except OSError as error:
        return False, f"Could not remove {entry.name}: {error}."
    return False, f"Kept {entry.name}, which a run is using."


def _is_disk_short(place: Path, host: Host) -> bool:
    with suppress(FileNotFoundError):
        disk = shutil.disk_usage(place)
        default = min(_MOST_KEPT_FREE, _SHARE_KEPT_FREE * disk.total)
        return disk.free < (default if host.min_free is None else host.min_free)
    return False


def prune(host: Host, *, after_a_run: bool = False) -> Iterator[str]:
    """A run keeps uv's downloads on a short disk, since the very next one would fetch them all again."""
    entries = _entries()
    total = sum(entry.size for entry in entries)
    for entry in entries:
        is_spared = after_a_run and entry.path.name == "uv"
        if total <= host.cache_limit and (is_spared or not _is_disk_short(entry.content, host)):
            continue
        is_gone, line = _try_removing(entry)
        total -= entry.size if is_gone else 0
        yield line
    free = gibibytes(shutil.disk_usage(cache_folder()).free)
    limit = gibibytes(host.cache_limit)
    yield f"The cache holds {gibibytes(total)}; its limit is {limit}, and {free} of the disk are free."


def make_room(place: Path, needed: int) -> Iterator[str]:
    """Frees so many bytes on the disk of `place`. It removes nothing if all of the cache would not do."""
    disk = place.stat().st_dev
    entries = [entry for entry in _entries() if entry.size and entry.content.stat().st_dev == disk]
    if shutil.disk_usage(place).free + sum(entry.size for entry in entries) < needed:
        return
    for entry in entries:
        if shutil.disk_usage(place).free >= needed:
            return
        yield _try_removing(entry)[1]
