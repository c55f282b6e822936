"""mutants.json: which one-line edits of the candidates the cases stop. It is no evidence."""

from collections import Counter
from typing import Literal

from acceptance.contracts.base import FormatVersion, Number, Record
from acceptance.contracts.verdict import CheckStatus, SealedFile, Stage

Outcome = Literal["caught", "missed", "inert", "crashed"]


class Effect(Record):
    """Where training first parts from that of the unedited wheel."""

    stage: Stage
    description: str
    distance: Number
    """Relative to the size of what is compared."""


class Mutant(Record):
    id: str
    file: str
    """As the wheel installs it."""
    line: int
    function: str
    kind: str
    before: str
    after: str
    outcome: Outcome
    case: str | None = None
    """The one that decided the outcome."""
    effect: Effect | None = None
    checks: dict[str, CheckStatus] = {}
    """Those that passed on the unedited wheel, and no longer did. Judging ends at the first failure."""
    message: str | None = None
    """What the first of them said, or how the job crashed."""
    would_catch: list[str] = []
    """For a miss."""
    seconds: float = 0


class Mutants(Record):
    format: FormatVersion
    tool_version: str
    identity: str
    """A hash of the candidates, the cases and the choice of edits. Only the same can be resumed."""
    candidates: list[SealedFile]
    cases: list[str] = []
    seed: int
    lines: int = 0
    """How many of the lines that ran can be edited."""
    possible: int = 0
    """How many edits those lines have."""
    seconds: float = 0
    """Spent on edits, after the install and the unedited runs."""
    notes: list[str] = []
    mutants: list[Mutant] = []

    @property
    def counts(self) -> Counter[Outcome]:
        return Counter(mutant.outcome for mutant in self.mutants)
