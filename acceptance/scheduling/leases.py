"""Leases GPUs: all or nothing, first come first served."""

import os
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from acceptance.contracts.host import GpuLimits
from acceptance.errors import RunnerError
from acceptance.scheduling.inventory import Gpu, driver, inventory
from acceptance.scheduling.lock_folder import Claim, LockFolder
from acceptance.scheduling.needs import Want, gibibytes
from acceptance.scheduling.settling import Settling
from acceptance.scheduling.signals import checkpoint, shielded

_POLL_SECONDS = 0.1


@dataclass
class Lease:
    """An empty one stands for a job on the CPU."""

    limits: GpuLimits = field(default_factory=GpuLimits)
    id: str = ""
    gpus: list[str] = field(default_factory=list)
    """The UUIDs that the job may use. An exclusive lease holds others too."""
    holds: list[int] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)
    """The files behind `holds`, for processes that inherit no descriptors."""
    disturbed: bool = False


@dataclass(frozen=True)
class Applicant:
    """A run, as it appears to those who wait for it."""

    run: str
    limits: GpuLimits
    patience: float
    url: str | None = None


def _grouped(reasons: list[tuple[Gpu, str]]) -> str:
    indices: dict[str, list[str]] = {}
    for gpu, reason in reasons:
        indices.setdefault(reason, []).append(str(gpu.index))
    return "; ".join(f"GPU {', '.join(numbers)}: {reason}" for reason, numbers in indices.items())


class _Waiter:
    def __init__(self, applicant: Applicant, case: str, want: Want) -> None:
        self._applicant, self._want, self._folder = applicant, want, LockFolder()
        self._settling = Settling(applicant.limits)
        self._behind_own_run = False
        eligible = [gpu.uuid for gpu in self._eligible()]
        self._claim = Claim(
            id=secrets.token_hex(8),
            user=psutil.Process().username(),
            pid=os.getpid(),
            run=applicant.run,
            case=case,
            url=applicant.url,
            since=time.time(),
            count=len(eligible) if want.exclusive else want.gpus,
            eligible=eligible,
            host_memory=want.host_memory,
        )

    def _eligible(self) -> list[Gpu]:
        """Those that fit come first."""
        gpus = inventory(self._applicant.limits) if self._want.gpus else []
        fitting = self._want.fitting(gpus)
        return fitting + [
            gpu for gpu in gpus if self._want.exclusive and not (gpu in fitting or gpu.unusable)
        ]

    def _survey(self, gpus: list[Gpu]) -> tuple[list[str], list[tuple[Gpu, str]], dict[str, Claim]]:
        free, reasons, holders = [], [], {}
        for gpu in gpus:
            held, note = self._folder.is_held(gpu.uuid), self._folder.note(gpu.uuid)
            if held:
                self._settling.forget(gpu)
                holders[note.id] = note
            if reason := f"leased to {note}" if held else self._settling.why_not_free(gpu, note.released):
                reasons.append((gpu, reason))
            else:
                free.append(gpu.uuid)
        return free, reasons, holders

    def _memory_lacking(self, ahead: list[Claim]) -> str | None:
        """What others have asked for is theirs, even while they have not loaded it yet."""
        if not self._want.host_memory:
            return None
        memory, others = psutil.virtual_memory(), [*self._folder.holders(), *ahead]
        room = min(memory.available, memory.total - sum(other.host_memory for other in others))
        lacking = self._want.host_memory > max(room, 0)
        return f"{gibibytes(self._want.host_memory)} of host memory are not free" if lacking else None

    def _choose(self, ticket: Path) -> list[str] | str:
        """The GPUs to take, or what is being waited for."""
        gpus = self._eligible()
        count = len(gpus) if self._want.exclusive else self._want.gpus
        free, reasons, holders = self._survey(gpus)
        self._behind_own_run = any(holder.run == self._claim.run for holder in holders.values())
        if len(free) < count:
            return _grouped(reasons)
        ahead = []
        for waiter in self._folder.waiters(before=ticket):
            # One that cannot be served yet keeps all that it could use, or small cases would starve it.
            theirs = [uuid for uuid in free if uuid in waiter.eligible][: waiter.count]
            free = [uuid for uuid in free if uuid not in theirs]
            if len(free) < count:
                return f"{waiter} is ahead in the queue"
            ahead.append(waiter)
        return self._memory_lacking(ahead) or free[:count]

    def _take(self, uuids: list[str], locks: ExitStack) -> Lease | None:
        limits = self._applicant.limits
        with ExitStack() as taken:
            holds = [hold for uuid in uuids if (hold := self._folder.take(uuid, taken)) is not None]
            if len(holds) < len(uuids):
                return None
            # The last look: nothing is left to do between here and the launch.
            now = {gpu.uuid: gpu for gpu in inventory(limits)}
            if any(uuid not in now or now[uuid].why_busy(limits, count_load=False) for uuid in uuids):
                return None
            claim = self._claim.model_copy(update={"since": time.time()})
            for uuid in uuids:
                self._folder.write_note(uuid, claim)
            files = [self._folder.busy_file(uuid) for uuid in uuids]
            lease = Lease(limits, claim.id, uuids[: self._want.gpus], holds, files)
            taken.callback(self._hand_back, lease, uuids)
            locks.enter_context(taken.pop_all())
            return lease

    def _hand_back(self, lease: Lease, uuids: list[str]) -> None:
        for uuid in () if lease.disturbed else uuids:
            with suppress(OSError):  # Without the note, the next waiter only settles longer.
                self._folder.write_note(uuid, self._claim.model_copy(update={"released": time.time()}))

    def _poll(self, attempt: Callable[[], Lease | str], on_wait: Callable[[str], None]) -> Lease:
        # Settling is no delay of anyone's making, so even the shortest patience allows for it.
        left = self._applicant.patience + (self._applicant.limits.settle if self._want.gpus else 0)
        while True:
            checkpoint()
            started = time.monotonic()
            if isinstance(result := attempt(), Lease):
                return result
            if left < -2 * _POLL_SECONDS:
                raise RunnerError(
                    f"The machine did not come free within {self._applicant.patience:g} s: {result}.",
                    "Run again later, or raise --gpu-wait.",
                )
            on_wait(f"waiting for {self._claim.count} GPU(s): {result}" if self._want.gpus else result)
            time.sleep(_POLL_SECONDS)
            left -= 0 if self._behind_own_run else time.monotonic() - started

    def wait(self, locks: ExitStack, on_wait: Callable[[str], None]) -> Lease:
        if not self._want.gpus:
            return self._poll(lambda: self._memory_lacking([]) or Lease(), on_wait)
        self._folder.prepare()

        def attempt() -> Lease | str:
            os.utime(ticket)
            if isinstance(choice := self._choose(ticket), str):
                return choice
            with shielded():
                return self._take(choice, locks) or "a GPU was taken at the last moment"

        try:
            with self._folder.queued(self._claim) as ticket:
                return self._poll(attempt, on_wait)
        except OSError as error:
            raise self._folder.refusal(error) from None


@contextmanager
def lease(applicant: Applicant, case: str, want: Want, on_wait: Callable[[str], None]) -> Iterator[Lease]:
    with ExitStack() as locks:
        if want.gpus:
            locks.enter_context(driver())
        yield _Waiter(applicant, case, want).wait(locks, on_wait)
