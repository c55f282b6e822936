"""The folder through which all users and runners of a host share its GPUs.

UUID.lock    locked by the controller that leases the GPU
UUID.busy    locked, shared, by each process of its job: it outlasts a killed controller
UUID.json    who holds it, or when it was handed back
queue-*      a waiter's claim, and a lock that shows that the waiter lives

Cleaners of /var/tmp remove such files. So a holder also binds an abstract socket for each GPU, which has no
file. The kernel drops a lock or a socket when its holder dies, so nothing goes stale.
"""

import errno
import fcntl
import hashlib
import os
import random
import secrets
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import BaseModel

from acceptance.errors import RunnerError
from acceptance.storage import read_regular, write_atomically

_DEFAULT = "/var/tmp/train-acceptance-locks"
_NOTE_BYTES = 2**20
_SILENT_SECONDS = 30
_PROBE_SECONDS = 0.05
_LOOKS = 6
_CURES = {
    errno.ENOSPC: "Free some space there",
    errno.EDQUOT: "Raise this user's quota there",
    errno.EROFS: "Mount it for writing",
    errno.EACCES: "Let every user reach it and write to it (chmod 0777, not sticky)",
    errno.EPERM: "Let every user replace the files in it (chmod 0777, not sticky)",
}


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
    unsure: bool = False
    """Whether NVML has failed to name some GPU, so that any may turn out to be eligible."""
    lends: bool = False
    """Whether later waiters may take idle GPUs, for as long as strangers keep this one waiting."""
    host_memory: int = 0
    released: float | None = None
    """When it was handed back with no stranger seen."""

    def __str__(self) -> str:
        if not self.pid:
            return "a holder whose note is gone"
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
        self._last_touched: dict[Path, tuple[int, float]] = {}
        """For each ticket: its modification time, and when this process first saw that one."""

    def refusal(self, error: OSError) -> RunnerError:
        cure = _CURES.get(error.errno or 0, "Correct that")
        return RunnerError(
            f"The lock folder {self.path} cannot be used: {error.strerror}.",
            f"{cure}, or name another for all users in TRAIN_ACCEPTANCE_LOCKS.",
        )

    def _make(self) -> None:
        """Whatever this user's umask. It is not sticky, since users replace each other's notes."""
        for folder in (*reversed(self.path.parents), self.path):
            if not folder.exists():
                with suppress(FileExistsError):
                    folder.mkdir()
                    folder.chmod(0o777 if folder == self.path else 0o755)

    def prepare(self) -> None:
        """Never falls back to a private folder, in which locks would exclude no one."""
        try:
            self._make()
            with tempfile.TemporaryFile(dir=self.path, buffering=0) as file:
                file.write(b"room")
        except OSError as error:
            raise self.refusal(error) from None

    def publish(self, name: str, content: str, *, replace: bool = True) -> None:
        """No other user ever sees the file half written, or with this user's umask."""
        self._make()
        write_atomically(self.path / name, content, mode=0o666, replace=replace)

    def lock(self, name: str) -> FileLock:
        if not (self.path / name).exists():
            self.publish(name, "", replace=False)
        return FileLock(self.path / name, timeout=_PROBE_SECONDS, poll_interval=0.002, mode=0o666)

    def busy_file(self, uuid: str) -> Path:
        return self.path / f"{uuid}.busy"

    def _socket_names(self, uuid: str) -> list[str]:
        """By its real path too, and not alone: a link to the folder can be removed like the folder."""
        places = sorted({str((self.path / uuid).absolute()), os.path.realpath(self.path / uuid)})
        return [f"\0train-acceptance/{hashlib.sha256(os.fsencode(place)).hexdigest()}" for place in places]

    def note(self, uuid: str) -> Claim:
        return _read(self.path / f"{uuid}.json")

    def write_note(self, uuid: str, claim: Claim) -> None:
        self.publish(f"{uuid}.json", claim.model_dump_json())

    def _is_bound(self, uuid: str) -> bool:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
            return any(probe.connect_ex(name) == 0 for name in self._socket_names(uuid))

    def is_held(self, uuid: str) -> bool:
        return (
            self._is_bound(uuid) or is_locked(self.path / f"{uuid}.lock") or _has_users(self.busy_file(uuid))
        )

    def holders(self) -> list[Claim]:
        """Of any of the host's GPUs, visible or not."""
        uuids = (path.stem for path in self.path.glob("*.busy"))
        return list(
            {note.id: note for note in (self.note(uuid) for uuid in uuids if self.is_held(uuid))}.values()
        )

    def take(self, uuid: str, locks: ExitStack) -> list[int] | None:
        """The descriptors that the job's processes are to hold, or None if the GPU is someone else's."""
        sockets = []
        for name in self._socket_names(uuid):
            bound = locks.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
            try:
                bound.bind(name)
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
                return None
            sockets.append(bound.fileno())
        try:
            locks.enter_context(self.lock(f"{uuid}.lock"))
        except Timeout:
            return None
        if _has_users(self.busy_file(uuid)):
            return None
        return [self.mark_busy(uuid, locks), *sockets]

    def mark_busy(self, uuid: str, locks: ExitStack) -> int:
        busy = self.busy_file(uuid)
        if not busy.exists():
            self.publish(busy.name, "", replace=False)
        descriptor = os.open(busy, os.O_RDONLY | os.O_NOFOLLOW)
        locks.callback(os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        return descriptor

    def _tickets(self) -> list[Path]:
        return sorted(self.path.glob("queue-*.json"))

    @contextmanager
    def queued(self) -> Iterator["Ticket"]:
        """Behind every ticket that is there, even if the clock has been set back since."""
        numbers = (path.name.split("-")[1] for path in self._tickets())
        last = max((int(number) for number in numbers if number.isdecimal()), default=0)
        name = f"queue-{max(time.time_ns(), last + 1):020}-{secrets.token_hex(4)}.json"
        ticket = Ticket(self, self.path / name)
        try:
            yield ticket
        finally:
            ticket.give_up()

    def _is_silent(self, ticket: Path) -> bool:
        """By this process's own steady clock, which no one sets."""
        touched = ticket.stat().st_mtime_ns
        if self._last_touched.get(ticket, (None, 0))[0] != touched:
            self._last_touched[ticket] = (touched, time.monotonic())
        return time.monotonic() - self._last_touched[ticket][1] > _SILENT_SECONDS

    def waiters(self, before: Path | None = None) -> Iterator[Claim]:
        """In order of arrival. A waiter that is suspended keeps its place, and holds no one up meanwhile."""
        for ticket in self._tickets():
            if before and ticket >= before:
                return
            with suppress(FileNotFoundError):
                if not is_locked(ticket.with_suffix(".lock")):
                    _discard(ticket)
                elif not self._is_silent(ticket):
                    yield _read(ticket)


class Ticket:
    """A place in the queue."""

    def __init__(self, folder: LockFolder, path: Path) -> None:
        self.path = path
        self._folder = folder
        self._lock: FileLock | None = None
        self._shown: Claim | None = None

    def show(self, claim: Claim) -> None:
        """To be called again and again, or those behind will pass it. It restores files that were removed."""
        lock_file = self.path.with_suffix(".lock")
        if self._lock is None or not is_locked(lock_file):
            self._lock = self._folder.lock(lock_file.name)
            self._lock.acquire(timeout=-1)
        if claim != self._shown or not self.path.exists():
            self._folder.publish(self.path.name, claim.model_dump_json())
            self._shown = claim.model_copy()
        os.utime(self.path)

    def give_up(self) -> None:
        if self._lock:
            self._lock.release()
        _discard(self.path)


def _discard(ticket: Path) -> None:
    for path in (ticket, ticket.with_suffix(".lock")):
        with suppress(OSError):
            path.unlink()
