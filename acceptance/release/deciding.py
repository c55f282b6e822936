"""Of all the runs' tries at a case, chooses those that decide it."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from acceptance.checks.case_facts import CaseFacts
from acceptance.checks.job import is_mixed_up
from acceptance.checks.judge import case_facts, judge_case
from acceptance.checks.launches import LOST_CURE
from acceptance.contracts.plan import CasePlan
from acceptance.contracts.run import Candidate
from acceptance.contracts.verdict import CaseVerdict, DroppedCase
from acceptance.environment.inputs import changed_input
from acceptance.planning.cases import PlannedCase
from acceptance.planning.config_file import ConfigFile
from acceptance.planning.equivalence import difference
from acceptance.release.collecting import FoundRun
from acceptance.release.dist import Dist
from acceptance.storage import sha256_of

_DECISIVE_FIRST = ("rejected", "passed", "inconclusive")


@dataclass(frozen=True)
class Attempt:
    """One run's try at one case."""

    source: FoundRun
    facts: CaseFacts
    verdict: CaseVerdict

    @property
    def files(self) -> list[Candidate]:
        """The wheels that the case installed, with their sdists; all files if it did not get that far."""
        run = self.facts.run
        wheels = run.wheels_of(self.facts.plan.environment)
        projects = {wheel.name for wheel in wheels}
        sdists = [file for file in run.candidates if file.kind == "sdist" and file.name in projects]
        return [*wheels, *sdists] if wheels else run.candidates

    @property
    def _used(self) -> list[Candidate]:
        """The files on which its verdict rests. A changed sdist does not wash away its wheel's rejection."""
        built = {file.built_from for file in self.files}
        given = (file for file in self.files if not file.built_from)
        return [file for file in given if file.kind == "wheel" or file.filename in built or file.problems]

    @property
    def precedence(self) -> int:
        """A rejection stands, unless all that is wrong is that the run's files were mixed with another's."""
        failed = {check.id for check in self.verdict.checks if check.status == "failed"}
        if failed == {"ranks.complete"} and is_mixed_up(self.facts):
            return len(_DECISIVE_FIRST)
        return _DECISIVE_FIRST.index(self.verdict.status)

    @property
    def is_rejection(self) -> bool:
        return self.precedence == _DECISIVE_FIRST.index("rejected")

    def tested_these_bytes(self, dist: Dist) -> bool:
        return all(map(dist.holds, self._used))

    def tested_these_contents(self, dist: Dist) -> bool:
        """Whether --dist holds the same files, or another build of them."""
        return all(dist.holds_a_build_of(file, self.facts.run.origin) for file in self._used)

    @property
    def loss(self) -> str | None:
        """What has gone from the facts of an inconclusive try, and so might have been a rejection."""
        if self.verdict.status != "inconclusive":
            return None
        for name, phase in self.facts.phases.items():
            if phase.unreadable:
                return f"{name}/{phase.unreadable[0]}"
        messages = [check.message for check in self.verdict.checks]
        # A run that was killed, or whose host failed, never wrote its last files.
        ended = self.facts.plan.audit or (self.source.place / "verdict.json").exists()
        if ended and not self.facts.trouble:
            for message in (message for message in messages if LOST_CURE in message):
                return message.partition(f". {LOST_CURE}")[0]
        said = self.source.rejection_of(self.verdict.name)
        if said is None:
            return None
        if not self.facts.started or any("did not take place" in text for text in messages):
            return "a launch is missing"
        if self.facts.format.rejected_only_the_wheel:
            unjudged = {check.id for check in self.verdict.checks if check.status == "not-run"}
            for check in (
                check for check in said.checks if check.status == "failed" and check.id in unjudged
            ):
                return f"it failed {check.id}, and the facts for that are gone"
        return None


@dataclass(frozen=True)
class CaseDecision:
    attempts: list[Attempt] = field(default_factory=list)
    """A case may have passed more than once with different wheels: one for each Python or platform."""
    lacking: str | None = None
    """Why there are none."""
    losses: list[str] = field(default_factory=list)
    """Of other tries at the same files."""


def _why_outdated(run: FoundRun, plan: CasePlan, planned: PlannedCase, config: ConfigFile) -> str | None:
    record = run.evidence.run
    environment = record.environments.get(plan.environment)
    if changes := difference(plan.settings, planned.settings, environment.python if environment else None):
        return f"ran with other settings: {changes}"
    if changed := changed_input(plan, record.run_id, planned, config, resuming=False):
        return f"ran with another {changed} than is there now"
    model_config = config.locate(planned.case.model) / "config.json"
    if plan.model and model_config.is_file() and plan.model.config_sha256 != sha256_of(model_config):
        return f"ran with another {model_config} than is there now"
    return None


def _tries(runs: list[FoundRun]) -> Iterator[tuple[FoundRun, CasePlan]]:
    """The latest first."""
    for run in sorted(runs, key=lambda run: run.evidence.run.started, reverse=True):
        yield from ((run, plan) for plan in run.evidence.run.cases)


def decide(planned: PlannedCase, runs: list[FoundRun], dist: Dist, config: ConfigFile) -> CaseDecision:
    attempts, outdated = [], []
    for run, plan in _tries(runs):
        if plan.name != planned.name:
            continue
        if reason := _why_outdated(run, plan, planned, config):
            outdated.append(f"case {plan.name} {reason}")
        else:
            facts = case_facts(run.evidence, plan, planned.policy)
            attempts.append(Attempt(run, facts, judge_case(facts)))
    if not attempts:
        return CaseDecision(lacking=next(iter(outdated), f"there is no evidence of case {planned.name}"))
    alike = [attempt for attempt in attempts if attempt.tested_these_contents(dist)]
    relevant = [attempt for attempt in alike if attempt.is_rejection or attempt.tested_these_bytes(dist)]
    # With no attempt at these files, the latest is shown, and gate.dist names those that differ.
    relevant = relevant or attempts[:1]
    first = min(attempt.precedence for attempt in relevant)
    deciding = [attempt for attempt in relevant if attempt.precedence == first]
    others = (attempt for attempt in alike if all(attempt is not other for other in deciding))
    losses = [f"in {one.source.place}, case {planned.name}: {one.loss}" for one in others if one.loss]
    return CaseDecision(deciding, losses=losses)


def dropped_cases(
    planned: dict[str, PlannedCase], runs: list[FoundRun], dist: Dist, config: ConfigFile
) -> list[DroppedCase]:
    """The rejections of these files that no longer count, since their case has left the config or changed."""
    dropped = []
    for run, plan in _tries(runs):
        present = planned.get(plan.name)
        if present:
            why = _why_outdated(run, plan, present, config)
        else:
            why = None if plan.name in config.config.cases else "is no longer in the config"
        if not why:
            continue
        facts = case_facts(run.evidence, plan, plan.policy)
        attempt = Attempt(run, facts, judge_case(facts))
        if attempt.is_rejection and attempt.tested_these_contents(dist):
            failed = [check.id for check in attempt.verdict.checks if check.status == "failed"]
            dropped.append(DroppedCase(name=plan.name, run_id=facts.run.run_id, failed=failed, why=why))
    return dropped
