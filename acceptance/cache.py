"""The cache folder, and how a run tells those who prune it which entries it is using."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_IN_USE = "entries-in-use"


def cache_folder() -> Path:
    base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("TRAIN_ACCEPTANCE_CACHE") or base / "train-acceptance").expanduser().resolve()


@contextmanager
def cache_lock(name: str, *, exclusive: bool = False) -> Iterator[None]:
    cache_folder().mkdir(parents=True, exist_ok=True)
    with (cache_folder() / f"{name}.lock").open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
        yield


def use_entry(entry: Path, scratch: Path) -> None:
    """Keeps the entry until the run that owns the folder `scratch` ends, and counts it as recently used."""
    runs = cache_folder() / "runs"
    if not scratch.is_relative_to(runs):
        return
    listing = runs / scratch.relative_to(runs).parts[0] / _IN_USE
    with cache_lock("pruning"), listing.open("a", encoding="utf-8") as file:
        file.write(f"{entry}\n")
        with suppress(FileNotFoundError):
            os.utime(entry)


def entries_in_use() -> set[Path]:
    """Call it under the exclusive lock `pruning`."""
    entries: set[Path] = set()
    for listing in cache_folder().glob(f"runs/*/{_IN_USE}"):
        with suppress(FileNotFoundError):  # The run has just ended.
            entries.update(map(Path, listing.read_text(encoding="utf-8").splitlines()))
    return entries
