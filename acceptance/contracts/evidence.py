"""An output folder, in memory: the judge's only input beside the policy."""

from dataclasses import dataclass, field

from acceptance.contracts.launch import Launch
from acceptance.contracts.rank import RankEvidence
from acceptance.contracts.run import RunRecord


@dataclass
class Phase:
    launch: Launch | None = None
    ranks: dict[int, RankEvidence] = field(default_factory=dict)
    """By the number in the file's name."""
    unreadable: list[str] = field(default_factory=list)


@dataclass
class Evidence:
    run: RunRecord
    cases: dict[str, dict[str, Phase]] = field(default_factory=dict)
    baseline: "Evidence | None" = None
    """The same cases, on the last release."""
