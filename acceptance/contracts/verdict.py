"""verdict.json: derived from the evidence, and never read back by the gate."""

import hashlib
from collections.abc import Iterable
from typing import Literal

from acceptance.contracts.base import FormatVersion, Number, Record

Status = Literal["passed", "rejected", "inconclusive"]
CheckStatus = Literal["passed", "failed", "not-applicable", "waived", "not-run"]


class CheckResult(Record):
    id: str
    status: CheckStatus
    message: str
    observed: Number | str | None = None
    limit: Number | str | None = None
    ranks: list[int] = []
    log_tail: list[str] = []
    log_of: str | None = None
    """Whose output `log_tail` is: the rank and the phase, say."""
    baseline: CheckStatus | None = None
    """For a failure: how the last release did on this check, if it was run."""
    as_before: bool = False
    """Whether the last release fails it in the same way."""


class Extent(Record):
    extent: Literal["full", "partial", "none"]
    reason: str | None = None
    """Unless it is full: what was not judged, and how to get it."""


class Judged(Record):
    """How far each part of training was judged."""

    model: Extent
    loss: Extent
    gradient: Extent
    update: Extent
    data: Extent
    saving: Extent
    resume: Extent
    ranks: Extent


class Scope(Record):
    """What a case trained, and so what its verdict is about."""

    model: str
    device: str
    dtype: str | None
    ranks: int
    sharding: str | None
    depth: str


Stage = Literal["start", "batches", "loss", "gradient", "update", "saved"]


class Parting(Record):
    """The first place at which two runs differ by more than rounding."""

    stage: Stage
    step: int | None
    tensor: str | None


class Distance(Record):
    """Between two runs, relative to the size of what is compared."""

    stage: Literal["gradient", "update"]
    step: int
    by_layer: dict[str, Number]


class Comparison(Record):
    check: str
    against: str
    parting: Parting | None
    distances: list[Distance]


class StatedChange(Record):
    """The case's `changed`."""

    since: list[str]
    reason: str
    effect: Literal["accepted", "unused", "lapsed"]


class CaseVerdict(Record):
    name: str
    status: Status
    checks: list[CheckResult]
    seconds: float = 0
    rerun: str | None = None
    unchecked: list[str] = []
    """The settings that the case states, and that no check held the trainer to."""
    scope: Scope | None = None
    judged: Judged | None = None
    """Null if there is no evidence of the case."""
    loosened: list[str] = []
    """The checks whose limit the config has made wider than the default."""
    comparisons: list[Comparison] = []
    changed: StatedChange | None = None


class SealedFile(Record):
    filename: str
    sha256: str


class DroppedCase(Record):
    """A case that rejected the released files, and that has since left the config or changed."""

    name: str
    run_id: str
    failed: list[str]
    why: str


class UnexercisedChanges(Record):
    candidate: str
    since: str | None
    """The last release's version."""
    changed: int
    """How many functions differ from that release's."""
    functions: list[str]
    """Those of them that ran in no case."""
    trouble: str | None = None
    """Why they are not known."""


class Verdict(Record):
    format: FormatVersion
    status: Status
    run_ids: list[str]
    trouble: str | None = None
    candidates: list[SealedFile]
    untested: list[SealedFile] = []
    """Files that the config lets through the gate though no case installed them."""
    dropped: list[DroppedCase] = []
    unexercised: list[UnexercisedChanges] = []
    gate_will_refuse: list[str] = []
    notes: list[str] = []
    checks: list[CheckResult]
    cases: list[CaseVerdict]

    @property
    def groups(self) -> list[tuple[str | None, list[CheckResult]]]:
        """The run's checks, then each case's with its name."""
        return [(None, self.checks), *((case.name, case.checks) for case in self.cases)]

    @property
    def digest(self) -> str:
        """One file's SHA-256. Of several, that of what `sha256sum` prints for them in order of name."""
        files = sorted((file.filename, file.sha256) for file in (*self.candidates, *self.untested))
        listing = "".join(f"{sha256}  {name}\n" for name, sha256 in files)
        return hashlib.sha256(listing.encode()).hexdigest() if files[1:] else listing[:64]


def status_of(checks: Iterable[CheckResult]) -> Status:
    """A failure rejects. Short of that, anything that did not run leaves the question open."""
    statuses = {check.status for check in checks}
    if "failed" in statuses:
        return "rejected"
    return "inconclusive" if "not-run" in statuses or not statuses else "passed"
