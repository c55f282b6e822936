"""The depths, and the ids of the checks that judge a run or a release as a whole."""

from typing import Literal

Depth = Literal["smoke", "standard", "full"]
DEPTHS: tuple[Depth, ...] = ("smoke", "standard", "full")

RUN_CHECKS = (
    "wheel.valid",
    "wheel.publishable",
    "env.resolves",
    "env.provenance",
    "env.imports",
    "env.as-user",
    "candidate.exercised",
)
CHANGES_EXERCISED = "changes.exercised"
"""A check of the run that a case can require, for all modules or as changes.exercised:MODULE."""
GATE_CHECKS = ("gate.evidence", "gate.dist", "index.serves")
