"""When a check applies, what it reads, and what its limits are."""

from dataclasses import dataclass
from typing import Literal

from acceptance.checks.reads import Read
from acceptance.contracts.catalog import DEPTHS, Depth
from acceptance.contracts.expected import Expected, Unknown
from acceptance.contracts.plan import Settings


@dataclass(frozen=True)
class Check:
    depth: Depth | Literal["opt-in"]
    reads: tuple[str | Read, ...] = ()
    """If one is lacking, it does not run. A string is a path in the train launch's files."""
    applies: str = ""
    """Fields of Expected. If one is Unknown, it does not apply."""
    tolerance: tuple[float, float, float] | None = None
    """In fp32, fp16 and bf16."""
    adjustable: bool = False
    """Whether a case may give it a tolerance, though it has no default one."""
    waivable: bool = False
    """Though it is of smoke depth."""
    opt_in: str = ""
    """The key of a case that switches it on."""
    for_servers: bool = False
    for_rollouts: bool = False
    """Whether only a case that trains on rollouts lists it."""

    for_images: bool = False
    """Whether only a case whose rows have images lists it."""

    def within(self, depth: Depth) -> bool:
        return self.depth in DEPTHS[: DEPTHS.index(depth) + 1]

    def is_asked_for(self, settings: Settings) -> bool:
        if settings.serve:
            return self.for_servers
        if self.for_rollouts and not settings.trains_on_rollouts:
            return False
        if self.for_images and not settings.has_images:
            return False
        return getattr(settings, self.opt_in) is not None if self.opt_in else self.within(settings.depth)

    def why_not(self, expected: Expected) -> str | None:
        values = (getattr(expected, name) for name in self.applies.split())
        return next((value.reason for value in values if isinstance(value, Unknown)), None)

    def applies_to(self, settings: Settings, expected: Expected) -> bool:
        return self.is_asked_for(settings) and self.why_not(expected) is None

    def reads_for(self, expected: Expected) -> list[Read]:
        every = (Read(read) if isinstance(read, str) else read for read in self.reads)
        return [read for read in every if not read.when or getattr(expected, read.when)]


DECLARED: dict[str, Check] = {}
