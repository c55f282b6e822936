"""One case's evidence, as the checks see it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar, get_args

from acceptance.checks.findings import NotRunError
from acceptance.checks.launches import LOST_CURE, launch_problem, probe_cure
from acceptance.checks.reads import Read, lacks
from acceptance.checks.roles import Roles
from acceptance.checks.specification import DECLARED
from acceptance.checks.tolerances import Precision
from acceptance.contracts.config import Policy
from acceptance.contracts.evidence import Phase
from acceptance.contracts.expected import Expected
from acceptance.contracts.plan import TRAIN, CasePlan
from acceptance.contracts.rank import RankEvidence, Setup
from acceptance.contracts.run import RunRecord
from acceptance.contracts.verdict import CheckResult
from acceptance.upgrading import Format

Fact = TypeVar("Fact")


@dataclass(frozen=True)
class CaseFacts:
    run: RunRecord
    plan: CasePlan
    policy: Policy
    phases: dict[str, Phase]
    identity: str
    baseline: "CaseFacts | None" = None
    """The same case, on the last release."""
    twins: "dict[str, CaseFacts]" = field(default_factory=dict)
    """The cases that it must train as."""
    outcomes: dict[str, CheckResult] = field(default_factory=dict, init=False, compare=False)
    """Of the checks that have been made so far."""
    _present: dict[str, dict[int, RankEvidence]] = field(default_factory=dict, init=False, compare=False)
    _stated: set[Read] = field(default_factory=set, init=False, compare=False)
    _complete: set[str] = field(default_factory=set, init=False, compare=False)

    @property
    def trouble(self) -> str | None:
        """The fault of the runner that kept the case from running, if there was one."""
        environment = self.run.environments.get(self.plan.environment)
        return self.plan.trouble or (environment.trouble if environment else None) or self.run.trouble

    @property
    def format(self) -> Format:
        return Format(self.run.format)

    @cached_property
    def expected(self) -> Expected:
        return self.format.expect(self.plan.model_copy(update={"policy": self.policy}))

    @cached_property
    def with_reported(self) -> Expected:
        """The same, with the arguments that a script's Trainer reported wherever the case states nothing."""
        first = self.present().get(0) if self.started else None
        arguments = first.trainer.arguments if first and first.trainer else None
        plan = self.plan.model_copy(update={"policy": self.policy})
        return self.format.expect(plan, arguments) if arguments else self.expected

    def roles(self, setup: Setup) -> Roles:
        return Roles(setup, self.expected.unreached, self.expected.image_parts)

    def applies(self, check: str) -> bool:
        return DECLARED[check].applies_to(self.plan.settings, self.expected)

    @cached_property
    def lacking(self) -> list[str]:
        """The checks that apply, and that the release which made the evidence did not have."""
        newer = (name for name in DECLARED if self.format.lacks_check(name, self.plan.settings.depth))
        return sorted(filter(self.applies, newer))

    @cached_property
    def _optional_fields(self) -> frozenset[str]:
        return self.format.optional_fields(self.present().values())

    def ensure_stated(self, read: Read) -> None:
        """For ranks that reached their end. A check explains any others by how their launch went."""
        if read in self._stated or not self.format.records(read.path):
            return
        fact = read.path.partition(".")[0]
        for phase in (name for name in self.phases if name.startswith(read.phase)):
            for rank, facts in self.present(phase).items():
                if "steps" in facts.unmeasured:
                    raise NotRunError(facts.unmeasured["steps"])
                is_explained = fact in facts.errors or fact in facts.unmeasured
                is_whole = facts.state in ("finished", "waiting") and not is_explained
                if is_whole and (path := lacks(facts, read, self._optional_fields)):
                    raise NotRunError(f"{phase}/rank-{rank}.json lacks {path}. {LOST_CURE}")
        self._stated.add(read)

    @property
    def is_rearranged(self) -> bool:
        return bool(self.plan.model and self.plan.model.rearranged)

    def world_size(self, phase: str) -> int:
        return self.plan.settings.world_size(phase)

    @property
    def started(self) -> bool:
        return self.plan.settings.main_phase in self.phases

    @property
    def releases(self) -> str:
        return ", ".join(
            f"{wheel.name} {wheel.version}" for wheel in self.run.wheels_of(self.plan.environment)
        )

    def phase(self, name: str | None = None) -> Phase:
        name = name or self.plan.settings.main_phase
        if name not in self.phases:
            raise NotRunError(f"The {name} launch did not take place.")
        return self.phases[name]

    def foreign(self, phase: str, number: int, facts: RankEvidence) -> str | None:
        """Why a rank file does not belong where it lies."""
        stamps = {
            "run": (facts.run_id, self.run.run_id),
            "training identity": (facts.identity, self.identity),
            "case": (facts.case, self.plan.name),
            "launch": (facts.phase, phase),
            "rank": (facts.rank, number),
            "world size": (facts.world_size, self.world_size(phase)),
        }
        return next(
            (f"another {what}" for what, (found, expected) in stamps.items() if found != expected), None
        )

    def present(self, phase: str | None = None) -> dict[int, RankEvidence]:
        phase = phase or self.plan.settings.main_phase
        if phase not in self._present:  # Checks ask for it once for each rank.
            # What a rank saw on a failing host, such as a NaN or the wrong device, is not the wheel's doing.
            launch = self.phase(phase).launch
            ranks = [] if launch and launch.trouble else sorted(self.phase(phase).ranks.items())
            self._present[phase] = {at: facts for at, facts in ranks if not self.foreign(phase, at, facts)}
        return self._present[phase]

    def _excuse(self, phase: str) -> str | None:
        problem = launch_problem(self.phase(phase))
        return problem.message if problem and problem.status == "not-run" else None

    def ranks(self, phase: str = TRAIN) -> dict[int, RankEvidence]:
        if phase not in self._complete:
            absent = set(range(self.world_size(phase))) - self.present(phase).keys()
            if absent:
                raise NotRunError(
                    self._excuse(phase) or f"Rank {min(absent)} left no evidence of the {phase} launch."
                )
            self._complete.add(phase)
        return self.present(phase)

    def each(
        self, name: str, pick: Callable[[RankEvidence], Fact | None], phase: str = TRAIN
    ) -> dict[int, Fact]:
        """One field of every rank's file. `name` is that field's, under which its error would stand."""
        found = {}
        for rank, facts in self.ranks(phase).items():
            if (fact := pick(facts)) is None:
                for other in self.ranks(phase).values():
                    if reason := other.unmeasured.get(name) or other.unmeasured.get("steps"):
                        raise NotRunError(reason)
                errors = [other.errors[name] for other in self.ranks(phase).values() if name in other.errors]
                cause = min(errors, key=lambda error: error.startswith("PeerError"), default=None)
                if cause:
                    raise NotRunError(f"The probe could not measure it: {cause}. {probe_cure(cause)}")
                lacking = f"{phase}/rank-{rank}.json has nothing under {name}."
                raise NotRunError(
                    self._excuse(phase)
                    or (lacking if facts.state == "finished" else "Training did not finish.")
                )
            found[rank] = fact
        return found

    @property
    def setups(self) -> dict[int, Setup]:
        return self.each("setup", lambda facts: facts.setup)

    @property
    def precision(self) -> Precision:
        setups = self.setups.values()
        # KT computes its experts in bf16 or less, and TF32 has the mantissa of fp16.
        if any(setup.dtype not in ("fp32", "fp16") or setup.kt_layers for setup in setups):
            return "bf16"
        return "fp16" if any(setup.dtype == "fp16" or setup.tf32 for setup in setups) else "fp32"

    def default_tolerance(self, check: str, precision: Precision | None = None) -> float:
        return (DECLARED[check].tolerance or ())[get_args(Precision).index(precision or self.precision)]

    def tolerance(self, check: str, precision: Precision | None = None) -> float:
        return self.policy.tolerances.get(check, self.default_tolerance(check, precision))
