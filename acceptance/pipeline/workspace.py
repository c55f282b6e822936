"""A run's scratch folder, inside the cache and so outside the checkout."""

import hashlib
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from acceptance.cache import cache_folder, cache_lock
from acceptance.environment.engine import Engine
from acceptance.scheduling.lock_folder import is_locked
from acceptance.scheduling.processes import Invocation, run_to_end
from acceptance.scheduling.signals import was_cancelled

_PROBE = Path(__file__).parent.parent / "probe"
PROBE_PACKAGE = "train_acceptance_probe"
_HURRIED_SECONDS = 1.5


def probe_digest() -> str:
    digest = hashlib.sha256()
    for path in sorted(_PROBE.rglob("*.py")):
        digest.update(f"{path.relative_to(_PROBE)}\0".encode() + path.read_bytes() + b"\0")
    return digest.hexdigest()


def install_probe(folder: Path) -> Path:
    """Copies the probe beside a script that starts it, and returns that script."""
    shutil.copytree(_PROBE, folder / PROBE_PACKAGE, ignore=shutil.ignore_patterns("__pycache__"))
    entry = folder / "start_rank.py"
    entry.write_text(f'from {PROBE_PACKAGE}.shim import main\n\nif __name__ == "__main__":\n    main()\n')
    return entry


def remove(folder: Path) -> None:
    """After a cancellation only seconds are left, so the next run may have to finish the removal."""
    deadline = time.monotonic() + _HURRIED_SECONDS
    for parent, _, _ in os.walk(folder, topdown=False):
        if was_cancelled() and time.monotonic() > deadline:
            return
        shutil.rmtree(parent, ignore_errors=True)


def remove_dead_runs() -> None:
    """A folder whose lock is free belongs to a run that was killed. Other names are someone else's."""
    for folder in cache_folder().glob(f"runs/{'[0-9a-f]' * 16}"):
        with suppress(Timeout, PermissionError), FileLock(f"{folder}.lock", timeout=0):
            remove(folder)
            Path(f"{folder}.lock").unlink(missing_ok=True)


def remove_dead_containers(engine: Engine) -> list[str]:
    """Those that a run from this cache folder started, and was killed before it could remove."""
    runs = cache_folder() / "runs"
    dead = [name for name, run in engine.own_containers().items() if not is_locked(runs / f"{run}.lock")]
    for name in dead:
        run_to_end(Invocation(engine.removal(name), os.environ, engine.cache), timeout=60)
    return sorted(set(dead) - engine.own_containers().keys()) if dead else []


@contextmanager
def workspace(run_id: str) -> Iterator[Path]:
    folder = cache_folder() / "runs" / run_id
    folder.parent.mkdir(parents=True, exist_ok=True)
    # The runner kit on a host may be older than the action. It prunes whatever it finds unless this is held.
    with cache_lock("in-use"), FileLock(f"{folder}.lock"):
        remove_dead_runs()
        remove(folder)  # A resumed run has the id of the one that was killed.
        folder.mkdir(mode=0o700)
        try:
            yield folder
        finally:
            remove(folder)
            Path(f"{folder}.lock").unlink(missing_ok=True)
