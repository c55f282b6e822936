"""Leases GPUs: all or nothing, first come first served."""

import os
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from acceptance.contracts.host import GpuLimits
from acceptance.errors import BusyError
from acceptance.scheduling.inventory import Gpu, NvmlError, driver, inventory
from acceptance.scheduling.lock_folder import Claim, LockFolder, Ticket
from acceptance.scheduling.needs import Shortage, Want, gibibytes
from acceptance.scheduling.signals import checkpoint, shielded
from acceptance.scheduling.survey import Lending, Survey, Surveyor

if TYPE_CHECKING:
    from acceptance.scheduling.slurm.allocation import Allocation

_POLL_SECONDS = 0.1
_in_use: set[str] = set()
"""The ids of the leases under which this process is still at work."""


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
    restore: Callable[[], None] = lambda: None
    """Makes its files again, if something has removed them."""
    allocation: "Allocation | None" = None
    """Set if the job runs on a cluster's nodes, and not on this machine."""

    @property
    def local_gpus(self) -> list[str]:
        return [] if self.allocation else self.gpus


@dataclass(frozen=True)
class Applicant:
    """A run, as it appears to those who wait for it."""

    run: str
    limits: GpuLimits
    patience: float
    url: str | None = None


class _Waiter:
    def __init__(self, applicant: Applicant, case: str, want: Want) -> None:
        self._applicant = applicant
        self._want = want
        self._folder = LockFolder()
        self._surveyor = Surveyor(self._folder, applicant.limits)
        self._shortage = Shortage(want, applicant.limits)
        self._lending = Lending()
        self._behind_own_run = False
        self._claim = Claim(
            id=secrets.token_hex(8),
            user=psutil.Process().username(),
            pid=os.getpid(),
            run=applicant.run,
            case=case,
            url=applicant.url,
            since=time.time(),
            count=want.gpus,
            unsure=True,
            host_memory=want.host_memory,
        )

    def _update_claim(self, eligible: list[Gpu]) -> None:
        self._claim.eligible = [gpu.uuid for gpu in eligible if gpu.uuid]
        self._claim.unsure = len(self._claim.eligible) < len(eligible)
        self._claim.count = len(eligible) if self._want.exclusive else self._want.gpus

    def _memory_lacking(self, ahead: list[Claim]) -> str | None:
        """What others have asked for is theirs, even while they have not loaded it yet."""
        if not self._want.host_memory:
            return None
        memory, others = psutil.virtual_memory(), [*self._folder.holders(), *ahead]
        room = min(memory.available, memory.total - sum(other.host_memory for other in others))
        lacking = self._want.host_memory > max(room, 0)
        return f"{gibibytes(self._want.host_memory)} of host memory are not free" if lacking else None

    def _choose(self, survey: Survey, ticket: Ticket) -> list[str] | str:
        """The GPUs to take, or what is being waited for."""
        free, count = survey.free, self._claim.count
        if len(free) < count:
            return survey.explanation()
        ahead = []
        for waiter in self._folder.waiters(before=ticket.path):
            if waiter.lends:
                continue
            # One that cannot be served yet keeps all that it could use, or small cases would starve it.
            theirs = [uuid for uuid in free if waiter.unsure or uuid in waiter.eligible][: waiter.count]
            free = [uuid for uuid in free if uuid not in theirs]
            if len(free) < count:
                return f"{waiter} is ahead in the queue"
            ahead.append(waiter)
        return self._memory_lacking(ahead) or free[:count]

    def _take(self, uuids: list[str], locks: ExitStack) -> Lease | None:
        limits = self._applicant.limits
        with ExitStack() as taken:
            holds: list[int] = []
            for uuid in uuids:
                if (descriptors := self._folder.take(uuid, taken)) is None:
                    return None
                holds += descriptors
            # The last look: nothing is left to do between here and the launch.
            now = {gpu.uuid: gpu for gpu in inventory(limits)}
            if any(uuid not in now or now[uuid].why_busy(limits, count_load=False) for uuid in uuids):
                return None
            claim = self._claim.model_copy(update={"since": time.time()})
            for uuid in uuids:
                self._folder.write_note(uuid, claim)
            files = [self._folder.busy_file(uuid) for uuid in uuids]
            lease = Lease(limits, claim.id, uuids[: self._want.gpus], holds, files)
            lease.restore = partial(self._restore, uuids, claim, locks)
            _in_use.add(lease.id)
            taken.callback(self._hand_back, lease, uuids)
            locks.enter_context(taken.pop_all())
            return lease

    def _restore(self, uuids: list[str], claim: Claim, locks: ExitStack) -> None:
        """Ranks lock these files, and runners in other containers see nothing else."""
        try:
            for uuid in (uuid for uuid in uuids if not self._folder.busy_file(uuid).exists()):
                self._folder.mark_busy(uuid, locks)
                self._folder.write_note(uuid, claim)
        except OSError as error:
            raise self._folder.refusal(error) from None

    def _hand_back(self, lease: Lease, uuids: list[str]) -> None:
        _in_use.discard(lease.id)
        for uuid in () if lease.disturbed else uuids:
            with suppress(OSError):  # Without the note, the next waiter only settles longer.
                self._folder.write_note(uuid, self._claim.model_copy(update={"released": time.time()}))

    def _attempt(self, ticket: Ticket, locks: ExitStack) -> Lease | str:
        self._behind_own_run = False
        try:
            eligible = self._shortage.eligible()
            self._update_claim(eligible)
            survey = self._surveyor.survey(eligible)
            self._claim.lends = self._lending.is_willing(self._claim, survey)
            ticket.show(self._claim)
            self._behind_own_run = any(holder.id in _in_use for holder in survey.holders.values())
            if isinstance(choice := self._choose(survey, ticket), str):
                return choice
            with shielded():
                return self._take(choice, locks) or "a GPU was taken at the last moment"
        except NvmlError as error:
            ticket.show(self._claim)
            return error.problem.removesuffix(".")
        except FileNotFoundError:
            return "the lock folder was removed"

    def _poll(self, attempt: Callable[[], Lease | str], on_wait: Callable[[str], None]) -> Lease:
        # Settling is no delay of anyone's making, so even the shortest patience allows for it.
        left = self._applicant.patience + (self._applicant.limits.settle if self._want.gpus else 0)
        while True:
            checkpoint()
            started = time.monotonic()
            if isinstance(result := attempt(), Lease):
                return result
            if left < -2 * _POLL_SECONDS:
                raise BusyError(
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
        try:
            with self._folder.queued() as ticket:
                return self._poll(lambda: self._attempt(ticket, locks), on_wait)
        except OSError as error:
            raise self._folder.refusal(error) from None


@contextmanager
def lease(applicant: Applicant, case: str, want: Want, on_wait: Callable[[str], None]) -> Iterator[Lease]:
    with ExitStack() as locks:
        if want.gpus:
            locks.enter_context(driver())
        yield _Waiter(applicant, case, want).wait(locks, on_wait)
