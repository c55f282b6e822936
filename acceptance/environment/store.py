"""Installed dependencies, kept between runs and keyed by their hashes.

Copying a CUDA stack and compiling it takes longer than a small job. So a run borrows an environment that
holds the dependencies alone, has it to itself, and installs the candidates into it. The next borrower
deletes whatever was added, and builds it anew if anything else was touched.
"""

import fcntl
import itertools
import json
import os
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from acceptance.contracts.base import digest_of
from acceptance.environment.installer import Installer, Locked
from acceptance.environment.manifest import Manifest, restore, survey
from acceptance.storage import write_atomically

NAME = re.compile(r"[0-9a-f]{24}-\d+")
_KEPT = 6
_ROOM_BYTES = 20 * 2**30
_BYTECODE = re.compile(r"(.*)/__pycache__/([^/.]+)\.cpython-\d+\.pyc")


def _claim(folder: Path) -> int | None:
    """A descriptor that holds the folder's lock. Lock files stay, so that all who ask meet at one file."""
    descriptor = os.open(f"{folder}.lock", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor


def _make_room(store: Path) -> None:
    oldest_first = sorted(
        (path for path in store.iterdir() if NAME.fullmatch(path.name)), key=lambda p: p.stat().st_mtime
    )
    for at, folder in enumerate(oldest_first):
        if len(oldest_first) - at < _KEPT and shutil.disk_usage(store).free > _ROOM_BYTES:
            return
        if (descriptor := _claim(folder)) is not None:
            shutil.rmtree(folder, ignore_errors=True)
            os.close(descriptor)


class CachedEnvironment:
    """An environment with exactly these dependencies, as they were installed."""

    def __init__(self, installer: Installer, dependencies: Sequence[Locked], *, build: bool = True) -> None:
        self._installer, self._built = installer, False
        store = installer.root / "environments"
        store.mkdir(parents=True, exist_ok=True)
        # What has no hash or commit, such as a local folder, may have changed under the same name.
        contents = [entry.pin if entry.is_immutable else os.urandom(8).hex() for entry in dependencies]
        key = digest_of([installer.interpreter_facts, sorted(contents), str(store)])[:24]
        folders = (store / f"{key}-{number}" for number in itertools.count())
        self._folder, self.hold = next((f, hold) for f in folders if (hold := _claim(f)) is not None)
        self.prefix = self._folder / "venv"
        try:
            if not self._refresh():
                if not build:
                    raise LookupError("there is no such environment")
                self._build(dependencies)
            os.utime(self._folder)
        except BaseException:
            os.close(self.hold)
            raise

    def _save(self) -> None:
        # Outside the environment, where no container sees it.
        write_atomically(self._folder / "manifest.json", json.dumps(survey(self.prefix)))

    def _build(self, dependencies: Sequence[Locked]) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
        with suppress(FileNotFoundError):  # Another run is making room too.
            _make_room(self._folder.parent)
        self.prefix.mkdir(parents=True)
        self._installer.install(self._installer.create(self.prefix), dependencies)
        # Python would rewrite bytecode that came in a wheel, and the environment would never be used again.
        for name in filter(_BYTECODE.fullmatch, survey(self.prefix)):
            (self.prefix / name).unlink()
        self._save()
        self._built = True

    def _refresh(self) -> bool:
        try:
            manifest: Manifest = json.loads((self._folder / "manifest.json").read_bytes())
            added = restore(self.prefix, manifest)
        except (OSError, ValueError):
            return False
        # A job's own bytecode is not trusted. It only tells which sources are worth compiling.
        sources = (
            f"{match[1]}/{match[2]}.py" for name in added or () if (match := _BYTECODE.fullmatch(name))
        )
        if wanted := [source for source in sources if source in manifest]:
            self._installer.compile(self.prefix, wanted)
            self._save()
        return added is not None

    def give_back(self, *, tidy: bool) -> None:
        """The run that built it also compiles it, so that the very next run is a fast one."""
        try:
            if tidy and self._built:
                self._refresh()
            with suppress(OSError):
                os.utime(self._folder)
        finally:
            os.close(self.hold)
