"""`gate`: judges the facts again, under the config, for exactly the bytes in --dist."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from acceptance.checks.case_facts import CaseFacts
from acceptance.checks.findings import finding
from acceptance.checks.judge import case_facts, conclude, judge_case, judge_shared, named
from acceptance.checks.wheels import unpublishable, wheel_publishable, wheel_valid
from acceptance.contracts.config import Publish
from acceptance.contracts.evidence import Evidence
from acceptance.contracts.plan import Settings
from acceptance.contracts.run import Candidate
from acceptance.contracts.verdict import CaseVerdict, CheckResult, Verdict, status_of
from acceptance.environment.candidates import wanted_extras
from acceptance.errors import RunnerError, UsageError
from acceptance.planning.cases import PlannedCase, plan_case
from acceptance.planning.config_file import ConfigFile
from acceptance.release.dist import Dist, judge_dist, read_dist
from acceptance.release.index import index_refusals
from acceptance.storage import UnreadableError, read_evidence

_DECISIVE_FIRST = ("rejected", "passed", "inconclusive")


@dataclass(frozen=True)
class Attempt:
    """One run's try at one case."""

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

    def is_about(self, dist: Dist) -> bool:
        """Whether it tested these bytes. A changed sdist does not wash away its wheel's rejection."""
        built = {file.built_from for file in self.files}
        used = [
            f
            for f in self.files
            if not f.built_from and (f.kind == "wheel" or f.filename in built or f.problems)
        ]
        return all(map(dist.holds, used))


def _read_all(folders: Iterable[Path]) -> tuple[list[Evidence], list[str]]:
    """Downloaded artifacts lie one folder down, so each folder is searched."""
    runs, problems = [], []
    for folder in dict.fromkeys(folders):
        if not folder.is_dir():
            raise UsageError(f"--evidence {folder} is not a folder.", "Name the --output of a run.")
        places = (
            [folder] if (folder / "run.json").exists() else sorted(p.parent for p in folder.rglob("run.json"))
        )
        if not places:
            problems.append(f"{folder} holds no run.json")
        for place in places:
            try:
                evidence = read_evidence(place)
            except UnreadableError as error:
                problems.append(f"in {place}, {error}")
                continue
            if evidence.run.source == "index":
                problems.append(f"{place} tested --from-index versions, not the files to be released")
            else:
                runs.append(evidence)
    return runs, problems


def _difference(ran: Settings, configured: Settings) -> str:
    before, now = ran.model_dump(mode="json"), configured.model_dump(mode="json")
    differences = []
    for key in (key for key in now if before[key] != now[key]):
        pairs = {key: (before[key], now[key])}
        if isinstance(before[key], dict) and isinstance(now[key], dict):
            pairs = {f"{key}.{k}": (before[key].get(k), now[key].get(k)) for k in before[key] | now[key]}
        differences += [
            f"{name} was {a!r}, and is {b!r} in the config" for name, (a, b) in pairs.items() if a != b
        ]
    return "; ".join(differences) or "a key is set to null in one and absent from the other"


def _decide(planned: PlannedCase, runs: list[Evidence], dist: Dist) -> list[Attempt] | str:
    """The attempts that decide the case, or why there are none.

    A case may have passed more than once with different wheels: one for each Python or platform.
    """
    tries = [(run, plan) for run in runs for plan in run.run.cases if plan.name == planned.name]
    if not tries:
        return f"there is no evidence of case {planned.name}"
    facts = [
        case_facts(run, plan, planned.policy) for run, plan in tries if plan.settings == planned.settings
    ]
    if not facts:
        difference = _difference(tries[-1][1].settings, planned.settings)
        return f"case {planned.name} ran with other settings: {difference}"
    attempts = [Attempt(case, judge_case(case)) for case in facts]
    # With no attempt at these bytes, the latest is shown, and gate.dist names the files that differ.
    attempts.sort(key=lambda attempt: attempt.facts.run.started, reverse=True)
    relevant = [attempt for attempt in attempts if attempt.is_about(dist)] or attempts[:1]
    status = min((attempt.verdict.status for attempt in relevant), key=_DECISIVE_FIRST.index)
    return [attempt for attempt in relevant if attempt.verdict.status == status]


def _shared_checks(attempts: list[Attempt], tested: list[Candidate], cases: int) -> list[CheckResult]:
    """Over all attempts together, unless one run of the whole config was rejected by itself."""
    for run in {attempt.facts.run.run_id for attempt in attempts}:
        own = [attempt for attempt in attempts if attempt.facts.run.run_id == run]
        if len({attempt.verdict.name for attempt in own}) == cases:
            files = [file for attempt in own for file in attempt.files]
            results = judge_shared([attempt.facts for attempt in own], files, partial_run=False)
            if status_of(results) == "rejected":
                return results
    return (
        judge_shared([attempt.facts for attempt in attempts], tested, partial_run=False) if attempts else []
    )


def _tested_apart(attempt: Attempt, tested: list[Candidate]) -> str | None:
    """A case that was not offered one of the projects ran with the released version of it, if any."""
    run, plan = attempt.facts.run, attempt.facts.plan
    wanted = wanted_extras(plan.settings.environment) or {file.name for file in tested}
    absent = sorted(set(wanted) - {file.name for file in run.candidates})
    return f"case {plan.name} ran without the candidate {absent[0]}" if absent and run.candidates else None


def _publishable(files: list[Candidate], limits: Publish, ask: Callable[[], list[str]]) -> CheckResult:
    try:
        return wheel_publishable(unpublishable(files, limits) or ask(), enforced=True)
    except RunnerError as error:
        return finding("not-run", str(error))


def gate(
    config: ConfigFile, evidence: Iterable[Path], dist_folder: Path, *, index_url: str | None, offline: bool
) -> Verdict:
    planned = [plan_case(name, case, config) for name, case in config.select().items()]
    dist = read_dist(dist_folder)
    runs, problems = _read_all(evidence)
    decisions = {case.name: _decide(case, runs, dist) for case in planned}
    attempts = [
        attempt for decision in decisions.values() if isinstance(decision, list) for attempt in decision
    ]
    tested = list({(f.filename, f.sha256): f for attempt in attempts for f in attempt.files}.values())
    problems += [decision for decision in decisions.values() if isinstance(decision, str)]
    problems += [problem for attempt in attempts if (problem := _tested_apart(attempt, tested))]
    problems += [
        f"case {attempt.verdict.name} tested other bytes than those in --dist"
        for attempt in attempts
        if not attempt.is_about(dist)
    ]
    found = finding("passed", f"There is evidence of all {len(planned)} case(s), with the config's settings.")
    checks = [
        named("gate.evidence", finding("failed", f"Refused: {'; '.join(problems)}.") if problems else found)
    ]
    if tested:
        released, limits = [file for file in tested if dist.holds(file)], config.config.publish
        sealed = [file for run in runs for file in run.run.candidates]
        checks += [
            named("gate.dist", judge_dist(dist, tested, sealed)),
            named("wheel.valid", wheel_valid(tested)),
            named(
                "wheel.publishable",
                _publishable(
                    released, limits, lambda: [] if offline else index_refusals(released, limits, index_url)
                ),
            ),
        ]
    checks += _shared_checks(attempts, tested, len(planned))
    cases = [
        decision[0].verdict
        if isinstance(decision, list)
        else CaseVerdict(name=name, status="rejected", checks=[])
        for name, decision in decisions.items()
    ]
    return conclude(sorted({attempt.facts.run.run_id for attempt in attempts}), tested, checks, cases)
