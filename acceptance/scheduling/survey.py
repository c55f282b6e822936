"""One look at the GPUs, sorted by what stands between each and a lease."""

import time
from dataclasses import dataclass, field

from acceptance.contracts.host import GpuLimits
from acceptance.scheduling.inventory import Gpu
from acceptance.scheduling.lock_folder import Claim, LockFolder
from acceptance.scheduling.settling import Settling

# Memory and load outlast the job that made them, and look like a stranger's for about this long.
_LINGERING_SECONDS = 2.0


@dataclass
class Survey:
    free: list[str] = field(default_factory=list)
    holders: dict[str, Claim] = field(default_factory=dict)
    with_strangers: set[str] = field(default_factory=set)
    reasons: list[tuple[int, str]] = field(default_factory=list)
    """Why each of the others is not free, by its index."""

    def is_kept_by_strangers(self, claim: Claim) -> bool:
        """Whether the claim could not be served even if every lease ended now."""
        return not claim.unsure and len(set(claim.eligible) - self.with_strangers) < claim.count

    def explanation(self) -> str:
        indices: dict[str, list[str]] = {}
        for index, reason in self.reasons:
            indices.setdefault(reason, []).append(str(index))
        return "; ".join(f"GPU {', '.join(numbers)}: {reason}" for reason, numbers in indices.items())


class Surveyor:
    def __init__(self, folder: LockFolder, limits: GpuLimits) -> None:
        self._folder = folder
        self._limits = limits
        self._settling = Settling(limits)

    def survey(self, gpus: list[Gpu]) -> Survey:
        survey = Survey()
        for gpu in gpus:
            note = self._folder.note(gpu.uuid)
            reason: str | None
            if gpu.uuid and self._folder.is_held(gpu.uuid):
                self._settling.forget(gpu)
                survey.holders[gpu.uuid] = note
                reason = f"leased to {note}"
            else:
                reason = self._settling.why_not_free(gpu, note.released)
                if not gpu.unknown and gpu.why_busy(self._limits):
                    survey.with_strangers.add(gpu.uuid)
            if reason:
                survey.reasons.append((gpu.index, reason))
            else:
                survey.free.append(gpu.uuid)
        return survey


class Lending:
    """Decides whether a waiter lets later ones take idle GPUs while strangers keep it waiting.

    It stops for good once that has cost it a turn, so strangers who come and go cannot starve it.
    """

    def __init__(self) -> None:
        self._kept_since: float | None = None
        self._has_lent = False
        self._missed_a_turn = False

    def is_willing(self, claim: Claim, survey: Survey) -> bool:
        if not survey.is_kept_by_strangers(claim):
            self._kept_since = None
            only_leases_in_the_way = len(survey.free) < claim.count <= len(survey.free) + len(survey.holders)
            self._missed_a_turn |= self._has_lent and only_leases_in_the_way
            return False
        self._kept_since = self._kept_since or time.monotonic()
        if self._missed_a_turn or time.monotonic() - self._kept_since < _LINGERING_SECONDS:
            return False
        self._has_lent = True
        return True
