"""The folder through which all users and runners of a host share its GPUs.

UUID.lock    locked by the controller that leases the GPU
UUID.busy    locked, shared, by each process of its job: it outlasts a killed controller
UUID.json    who holds it, or when it was handed back
queue-*      a waiter's claim, and a lock that shows that the waiter lives

The kernel drops a lock when its holder dies, so nothing goes stale.
"""

import fcntl
import os
import random
import secrets
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import BaseModel

from acceptance.errors import RunnerError
from acceptance.storage import read_regular

_DEFAULT = "/var/tmp/train-acceptance-locks"
_NOTE_BYTES = 2**20
_SILENT_SECONDS = 30
_PROBE_SECONDS = 0.05
_LOOKS = 6


class Claim(BaseModel):
    """Other releases share the folder, so unknown keys are ignored and every key has a default."""

    id: str = ""
    user: str = "someone"
    pid: int = 0
    run: str = ""
    case: str = ""
    url: str | None = None
    since: float = 0
    count: int = 0
    eligible: list[str] = []
    host_memory: int = 0
    released: float | None = None
    """When it was handed back with no stranger seen."""

    def __str__(self) -> str:
        return f"{self.case or 'a case'} of {self.user} ({self.url or f'pid {self.pid}'})"


def is_locked(path: Path, *, even_shared: bool = False) -> bool:
    """Looks without creating the file. Two who look at an exclusive lock do not see each other."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except FileNotFoundError:
        return False
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_EX if even_shared else fcntl.LOCK_SH) | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(descriptor)
    return False


def _has_users(path: Path) -> bool:
    """For a shared lock. To look is to lock it for a moment, so one look may only have met another."""
    for _ in range(_LOOKS):
        if not is_locked(path, even_shared=True):
            return False
        time.sleep(random.uniform(0.001, 0.005))
    return True


def _read(path: Path) -> Claim:
    try:
        return Claim.model_validate_json(read_regular(path, _NOTE_BYTES))
    except (OSError, ValueError):
        return Claim()


class LockFolder:
    def __init__(self) -> None:
        self.path = Path(os.environ.get("TRAIN_ACCEPTANCE_LOCKS") or _DEFAULT).absolute()

    def refusal(self, error: OSError) -> RunnerError:
        return RunnerError(
            f"The lock folder {self.path} cannot be used: {error.strerror}.",
            "Let every user write to it (chmod 0777, not sticky), or name another in TRAIN_ACCEPTANCE_LOCKS.",
        )

    def prepare(self) -> None:
        """Never falls back to a private folder, in which locks would exclude no one."""
        try:
            with suppress(FileExistsError):
                self.path.mkdir(parents=True)
                self.path.chmod(0o777)  # Not sticky: users replace each other's notes.
            tempfile.TemporaryFile(dir=self.path).close()
        except OSError as error:
            raise self.refusal(error) from None

    def _publish(self, name: str, content: str, *, replace: bool = True) -> None:
        """No other user ever sees the file half written, or with this user's umask."""
        with tempfile.NamedTemporaryFile("w", dir=self.path, prefix="new-", delete=False) as file:
            os.fchmod(file.fileno(), 0o666)
            file.write(content)
        try:
            with suppress(FileExistsError):
                (os.replace if replace else os.link)(file.name, self.path / name)
        finally:
            Path(file.name).unlink(missing_ok=True)

    def _lock(self, name: str) -> FileLock:
        if not (self.path / name).exists():
            self._publish(name, "", replace=False)
        return FileLock(self.path / name, timeout=_PROBE_SECONDS, poll_interval=0.002, mode=0o666)

    def busy_file(self, uuid: str) -> Path:
        return self.path / f"{uuid}.busy"

    def note(self, uuid: str) -> Claim:
        return _read(self.path / f"{uuid}.json")

    def write_note(self, uuid: str, claim: Claim) -> None:
        self._publish(f"{uuid}.json", claim.model_dump_json())

    def is_held(self, uuid: str) -> bool:
        return is_locked(self.path / f"{uuid}.lock") or _has_users(self.busy_file(uuid))

    def holders(self) -> list[Claim]:
        """Of any of the host's GPUs, visible or not."""
        uuids = (path.stem for path in self.path.glob("*.busy"))
        return list(
            {note.id: note for note in (self.note(uuid) for uuid in uuids if self.is_held(uuid))}.values()
        )

    def take(self, uuid: str, locks: ExitStack) -> int | None:
        """The descriptor that the job's processes are to hold, or None if the GPU is someone else's."""
        try:
            locks.enter_context(self._lock(f"{uuid}.lock"))
        except Timeout:
            return None
        busy = self.busy_file(uuid)
        if not busy.exists():
            self._publish(busy.name, "", replace=False)
        if _has_users(busy):
            return None
        descriptor = os.open(busy, os.O_RDONLY | os.O_NOFOLLOW)
        locks.callback(os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        return descriptor

    @contextmanager
    def queued(self, claim: Claim) -> Iterator[Path]:
        """The waiter must touch the ticket that it is given, or those behind will pass it."""
        ticket = self.path / f"queue-{time.time_ns():020}-{secrets.token_hex(4)}.json"
        try:
            with self._lock(f"{ticket.stem}.lock").acquire(timeout=-1):
                self._publish(ticket.name, claim.model_dump_json())
                yield ticket
        finally:
            _discard(ticket)

    def waiters(self, before: Path | None = None) -> Iterator[Claim]:
        """In order of arrival. A waiter that is suspended keeps its place, and holds no one up meanwhile."""
        for ticket in sorted(self.path.glob("queue-*.json")):
            if before and ticket >= before:
                return
            with suppress(FileNotFoundError):
                if not is_locked(ticket.with_suffix(".lock")):
                    _discard(ticket)
                elif time.time() - ticket.stat().st_mtime < _SILENT_SECONDS:
                    yield _read(ticket)


def _discard(ticket: Path) -> None:
    for path in (ticket, ticket.with_suffix(".lock")):
        with suppress(OSError):
            path.unlink()
