"""What a folder holds, in a form that any write to it would change."""

import os
import shutil
import stat
from pathlib import Path

from acceptance.scheduling.signals import raise_if_cancelled

Manifest = dict[str, int]
"""A stamp for each path below the folder."""


def _stamp(status: os.stat_result) -> int:
    if stat.S_ISDIR(status.st_mode):
        return status.st_mode  # Its times move whenever an entry comes or goes.
    # A job can set a file's mtime back, but not its ctime.
    return hash((status.st_mode, status.st_ino, status.st_size, status.st_ctime_ns))


def survey(folder: Path) -> Manifest:
    found, pending, start = {}, [str(folder)], len(str(folder)) + 1
    while pending:
        raise_if_cancelled()
        with os.scandir(pending.pop()) as entries:
            for entry in entries:
                found[entry.path[start:]] = _stamp(entry.stat(follow_symlinks=False))
                if entry.is_dir(follow_symlinks=False):
                    pending.append(entry.path)
    return found


def restore(folder: Path, manifest: Manifest) -> list[str] | None:
    """Removes all that was added, and returns its paths. None if something else happened to the folder."""
    found = survey(folder)
    if not manifest.items() <= found.items():
        return None
    added = sorted(found.keys() - manifest.keys())
    for name in (name for name in added if name.rpartition("/")[0] in manifest or "/" not in name):
        path = folder / name
        shutil.rmtree(path) if stat.S_ISDIR(path.lstat().st_mode) else path.unlink()
    return added
