"""`runner clean`: removes what our own killed runs left, and keeps the cache under its limit."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from acceptance.contracts.host import Host
from acceptance.environment.engine import find_engine
from acceptance.environment.store import NAME
from acceptance.errors import RunnerError
from acceptance.pipeline.workspace import cache_folder, remove_dead_containers, remove_dead_runs, using_cache
from acceptance.scheduling.needs import gibibytes

# Named, so that a cache folder that also holds someone's own files loses none of them.
_ENTRY = re.compile(
    rf"uv|resolutions|(candidates|containers)/([0-9a-f]{{64}}|unhashed)|environments/{NAME.pattern}"
)


def _size_and_age(folder: Path) -> tuple[int, float]:
    """Its bytes, and when it was last added to."""
    files = [os.lstat(Path(parent, name)) for parent, _, names in os.walk(folder) for name in names]
    return sum(file.st_blocks * 512 for file in files), max(
        file.st_mtime for file in (folder.lstat(), *files)
    )


def _prune(limit: int) -> Iterator[str]:
    cache = cache_folder()
    found = (
        path
        for path in (*cache.glob("*"), *cache.glob("*/*"))
        if _ENTRY.fullmatch(str(path.relative_to(cache)))
    )
    entries = {path: _size_and_age(path) for path in found}
    total = sum(size for size, _ in entries.values())
    # uv's cache goes last: it is one piece, and everything else is rebuilt from it.
    for path in sorted(entries, key=lambda path: (path.name == "uv", entries[path][1])):
        if total <= limit:
            break
        if not path.is_symlink():
            shutil.rmtree(path, ignore_errors=True)
            total -= entries[path][0]
            yield f"Removed {path.relative_to(cache)} ({gibibytes(entries[path][0])})."
    yield f"The cache holds {gibibytes(total)}; its limit is {gibibytes(limit)}."


def clean(host: Host) -> Iterator[str]:
    with suppress(RunnerError):  # With no engine that answers, there is no container to remove.
        engine = find_engine(host.containers, cache_folder())
        yield from (f"Removed the container {name}." for name in remove_dead_containers(engine))
    remove_dead_runs()
    with using_cache(alone=True) as alone:
        yield from _prune(host.cache_limit) if alone else ["A run is using the cache, so it was not pruned."]
