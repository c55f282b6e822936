"""`gate`: judges the facts again, under the config, for exactly the bytes in --dist."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from acceptance.checks.case_facts import CaseFacts
from acceptance.checks.findings import finding
from acceptance.checks.job import is_mixed_up
from acceptance.checks.judge import case_facts, conclude, judge_case, judge_shared, lacking_checks
from acceptance.checks.launches import LOST_CURE
from acceptance.checks.outcomes import named
from acceptance.checks.wheels import unpublishable, wheel_publishable, wheel_valid
from acceptance.contracts.config import Publish
from acceptance.contracts.evidence import Evidence
from acceptance.contracts.plan import Settings
from acceptance.contracts.run import Candidate, Origin, RunRecord
from acceptance.contracts.verdict import CaseVerdict, CheckResult, SealedFile, Verdict, status_of
from acceptance.environment.archives import refusals_of
from acceptance.environment.candidates import wanted_extras
from acceptance.environment.inputs import changed_input
from acceptance.errors import RunnerError
from acceptance.planning.cases import PlannedCase, plan_case, recorded
from acceptance.planning.config_file import ConfigFile
from acceptance.release.dist import Dist, judge_dist, let_through, read_dist
from acceptance.storage import UnreadableError, find_runs, read_evidence, sha256_of

if TYPE_CHECKING:
    from acceptance.release.attempts import Rejection
    from acceptance.release.index import Index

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

    @property
    def precedence(self) -> int:
        """A rejection stands, unless all that is wrong is that the run's files were mixed with another's."""
        failed = {check.id for check in self.verdict.checks if check.status == "failed"}
        if failed == {"ranks.complete"} and is_mixed_up(self.facts):
            return len(_DECISIVE_FIRST)
        return _DECISIVE_FIRST.index(self.verdict.status)

    def is_about(self, dist: Dist) -> bool:
        """Whether it tested these bytes. A changed sdist does not wash away its wheel's rejection."""
        built = {file.built_from for file in self.files}
        used = [
            f
            for f in self.files
            if not f.built_from and (f.kind == "wheel" or f.filename in built or f.problems)
        ]
        return all(map(dist.holds, used))


def _unfit(run: RunRecord, origin: Origin | None) -> str | None:
    if run.source != "files":
        return "tested --from-index versions, not the files to be released"
    if origin is None:
        return None
    if run.origin is None:
        return f"was not made in a workflow of {origin.repository}"
    if (run.origin.repository.lower(), run.origin.commit) != (origin.repository.lower(), origin.commit):
        return (
            f"was made for {run.origin.repository} at {run.origin.commit}, "
            f"not {origin.repository} at {origin.commit}"
        )
    return None


def _read_all(folders: Iterable[Path], origin: Origin | None) -> tuple[list[Evidence], list[str], list[str]]:
    """The runs, why others are refused, and why others cannot be read."""
    runs, problems, unreadable = [], [], []
    for folder in dict.fromkeys(folders):
        if not (places := find_runs(folder)):
            problems.append(f"{folder} holds no run.json")
        for place in places:
            try:
                evidence = read_evidence(place)
            except UnreadableError as error:
                unreadable.append(f"in {place}, {error}")
                continue
            if reason := _unfit(evidence.run, origin):
                problems.append(f"{place} {reason}")
            else:
                runs.append(evidence)
    return runs, problems, unreadable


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


def _decide(
    planned: PlannedCase, runs: list[Evidence], dist: Dist, config: ConfigFile
) -> list[Attempt] | str:
    """The attempts that decide the case, or why there are none.

    A case may have passed more than once with different wheels: one for each Python or platform.
    """
    tries = [(run, plan) for run in runs for plan in run.run.cases if plan.name == planned.name]
    if not tries:
        return f"there is no evidence of case {planned.name}"
    if not (alike := [(run, plan) for run, plan in tries if planned.is_stated_by(plan.settings)]):
        difference = _difference(recorded(tries[-1][1].settings), planned.settings)
        return f"case {planned.name} ran with other settings: {difference}"
    changes = [changed_input(plan, run.run.run_id, planned, config, resuming=False) for run, plan in alike]
    if all(changes):
        return f"case {planned.name} ran with another {changes[-1]} than is there now"
    alike = [attempt for attempt, change in zip(alike, changes, strict=True) if not change]
    model = config.locate(planned.case.model)
    now = sha256_of(model / "config.json") if (model / "config.json").is_file() else None
    facts = [
        case_facts(run, plan, planned.policy)
        for run, plan in alike
        if not (now and plan.model) or plan.model.config_sha256 == now
    ]
    if not facts:
        return f"case {planned.name} ran with another {model / 'config.json'} than is there now"
    attempts = [Attempt(case, judge_case(case)) for case in facts]
    # With no attempt at these bytes, the latest is shown, and gate.dist names the files that differ.
    attempts.sort(key=lambda attempt: attempt.facts.run.started, reverse=True)
    relevant = [attempt for attempt in attempts if attempt.is_about(dist)] or attempts[:1]
    first = min(attempt.precedence for attempt in relevant)
    return [attempt for attempt in relevant if attempt.precedence == first]


def _shared_checks(
    attempts: list[Attempt], tested: list[Candidate], cases: int, limits: Publish
) -> list[CheckResult]:
    """Over all attempts together, unless one run of the whole config was rejected by itself."""
    for run in {attempt.facts.run.run_id for attempt in attempts}:
        own = [attempt for attempt in attempts if attempt.facts.run.run_id == run]
        if len({attempt.verdict.name for attempt in own}) == cases:
            files = [file for attempt in own for file in attempt.files]
            results = judge_shared(
                [attempt.facts for attempt in own], files, limits.metapackages, partial_run=False
            )
            if status_of(results) == "rejected":
                return results
    return (
        judge_shared([attempt.facts for attempt in attempts], tested, limits.metapackages, partial_run=False)
        if attempts
        else []
    )


def _tested_apart(attempt: Attempt, tested: list[Candidate]) -> str | None:
    """A case that was not offered one of the projects ran with the released version of it, if any."""
    run, plan = attempt.facts.run, attempt.facts.plan
    wanted = wanted_extras(plan.settings.environment) or {file.name for file in tested}
    absent = sorted(set(wanted) - {file.name for file in run.candidates})
    return f"case {plan.name} ran without the candidate {absent[0]}" if absent and run.candidates else None


def _evidence_check(
    problems: list[str], attempts: list[Attempt], tested: list[Candidate], dist: Dist
) -> CheckResult:
    problems = problems + [problem for attempt in attempts if (problem := _tested_apart(attempt, tested))]
    problems += [
        f"case {a.verdict.name} tested other bytes than those in --dist"
        for a in attempts
        if not a.is_about(dist)
    ]
    if problems:
        return finding("failed", f"Refused: {'; '.join(problems)}.")
    cases = len({attempt.verdict.name for attempt in attempts})
    return finding("passed", f"There is evidence of all {cases} case(s), with the config's settings.")


def _publishable(
    dist: Dist, files: list[Candidate], limits: Publish, index: "Index | None"
) -> tuple[CheckResult, set[str]]:
    """With the names of the files that the index has already. The metadata is held to today's rules."""
    files = [
        file if file.problems else file.model_copy(update={"refusals": refusals_of(dist.path_of(file))})
        for file in files
    ]
    problems, uploaded = unpublishable(files, limits), set[str]()
    try:
        if index and not problems:
            problems, uploaded = index.refusals(files, limits)
    except RunnerError as error:
        return finding("not-run", str(error)), uploaded
    return wheel_publishable(problems, enforced=True), uploaded


@dataclass(frozen=True)
class Decision:
    verdict: Verdict
    runs: list[Evidence]
    """Those that decided a case."""
    pending: dict[Path, Candidate]
    """If it passed: the accepted files that the index does not have yet."""


def gate(
    config: ConfigFile,
    evidence: Iterable[Path],
    dist_folder: Path,
    index: "Index | None" = None,
    origin: Origin | None = None,
    rejections: "Iterable[Rejection]" = (),
) -> Decision:
    planned = [plan_case(name, case, config) for name, case in config.select().items()]
    dist, limits = read_dist(dist_folder), config.config.publish
    runs, problems, unreadable = _read_all(evidence, origin)
    present, digests = {run.run.run_id for run in runs}, {digest for _, digest in dist.files}
    problems += [
        f"attempt {lost.attempt} of this workflow run rejected these very wheels, in run {lost.run_id}"
        for lost in rejections
        if lost.run_id not in present and lost.digests and lost.digests <= digests
    ]
    decisions = {case.name: _decide(case, runs, dist, config) for case in planned}
    attempts = [
        attempt for decision in decisions.values() if isinstance(decision, list) for attempt in decision
    ]
    tested = list({(f.filename, f.sha256): f for attempt in attempts for f in attempt.files}.values())
    current = {file.filename for file in tested if dist.holds(file)}
    tested = [
        file for file in tested if dist.holds(file) or file.kind == "wheel" or file.filename not in current
    ]
    lacking = [decision for decision in decisions.values() if isinstance(decision, str)]
    # What is lacking may well be in a run that cannot be read.
    check = _evidence_check(problems + ([] if unreadable else lacking), attempts, tested, dist)
    if lacking and check.status == "passed":
        check = finding("not-run", f"So far {'; '.join([*lacking, *unreadable])}. {LOST_CURE}")
    checks = [named("gate.evidence", check)]
    sealed = [file for run in runs for file in run.run.candidates]
    untested = let_through(dist, tested, sealed, limits)
    released, uploaded = [*(file for file in tested if dist.holds(file)), *untested], set[str]()
    if tested and check.status != "not-run":
        publishable, uploaded = _publishable(dist, released, limits, index)
        checks += [
            named("gate.dist", judge_dist(dist, tested, untested, sealed, limits)),
            named("wheel.valid", wheel_valid([*tested, *untested])),
            named("wheel.publishable", publishable),
        ]
    checks += _shared_checks(attempts, tested, len(planned), limits) if check.status != "not-run" else []
    cases = [
        decision[0].verdict
        if isinstance(decision, list)
        else CaseVerdict(name=name, status="inconclusive" if unreadable else "rejected", checks=[])
        for name, decision in decisions.items()
    ]
    deciding = sorted({attempt.facts.run.run_id for attempt in attempts})
    verdict = conclude(
        deciding, [file for file in tested if not file.built_from or dist.holds(file)], checks, cases
    )
    verdict.untested = [SealedFile(filename=file.filename, sha256=file.sha256) for file in untested]
    verdict.notes = [f"{name} is on the index already, with the same bytes." for name in sorted(uploaded)]
    verdict.notes += [f"{name} is new to the index." for name in sorted(index.new_projects if index else ())]
    verdict.notes += [f"Left aside: {problem}." for problem in unreadable]
    verdict.notes += dict.fromkeys(lacking_checks([attempt.facts for attempt in attempts]))
    pending = {dist.path_of(file): file for file in released if file.filename not in uploaded}
    return Decision(
        verdict,
        [run for run in runs if run.run.run_id in deciding],
        pending if verdict.status == "passed" else {},
    )
