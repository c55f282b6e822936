"""`gate`: judges the facts again, under the config, for exactly the bytes in --dist."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from acceptance.checks.changes import unexercised_changes
from acceptance.checks.findings import finding
from acceptance.checks.judge import conclude, judge_shared, lacking_checks
from acceptance.checks.outcomes import named
from acceptance.checks.wheels import unpublishable, wheel_publishable, wheel_valid
from acceptance.contracts.config import Publish
from acceptance.contracts.evidence import Evidence
from acceptance.contracts.run import Candidate, Origin
from acceptance.contracts.verdict import CaseVerdict, CheckResult, SealedFile, Verdict, status_of
from acceptance.environment.archives import refusals_of
from acceptance.environment.candidates import wanted_extras
from acceptance.errors import RunnerError
from acceptance.planning.cases import plan_cases
from acceptance.planning.config_file import ConfigFile
from acceptance.release.attempts import EarlierAttempts
from acceptance.release.collecting import Collection, collect
from acceptance.release.deciding import Attempt, CaseDecision, decide, dropped_cases
from acceptance.release.dist import Dist, read_dist
from acceptance.release.shipment import Shipment, judge_dist, shipment_of

if TYPE_CHECKING:
    from acceptance.release.index import Index

_UNREADABLE_CURE = (
    "Fetch it again, or upgrade train-acceptance if it is newer. If it is lost for good, and you know "
    "that it held no rejection, remove that folder or delete that artifact."
)


def _shared_checks(
    attempts: list[Attempt], tested: list[Candidate], cases: int, limits: Publish, *, partial: bool
) -> list[CheckResult]:
    """Over all attempts together, unless one run of the whole config was rejected by itself."""
    for run in {attempt.facts.run.run_id for attempt in attempts}:
        own = [attempt for attempt in attempts if attempt.facts.run.run_id == run]
        if len({attempt.verdict.name for attempt in own}) == cases:
            files = [file for attempt in own for file in attempt.files]
            facts = [attempt.facts for attempt in own]
            results = judge_shared(facts, files, limits.metapackages, partial_run=partial)
            if status_of(results) == "rejected":
                return results
    if not attempts:
        return []
    return judge_shared(
        [attempt.facts for attempt in attempts], tested, limits.metapackages, partial_run=partial
    )


def _attempt_problems(attempt: Attempt, tested: list[Candidate], dist: Dist) -> Iterator[str]:
    run, plan = attempt.facts.run, attempt.facts.plan
    # A case that was not offered one of the projects ran with the released version of it, if any.
    wanted = wanted_extras(plan.settings.environment) or {file.name for file in tested}
    absent = sorted(set(wanted) - {file.name for file in run.candidates})
    if absent and run.candidates:
        yield f"case {plan.name} ran without the candidate {absent[0]}"
    if attempt.tested_these_bytes(dist):
        return
    if attempt.is_rejection and attempt.tested_these_contents(dist):
        yield f"case {plan.name} rejected an earlier build with the same contents, in run {run.run_id}"
    else:
        yield f"case {plan.name} tested other bytes than those in --dist"


def _rejected_earlier(earlier: EarlierAttempts, found: Collection, dist: Dist) -> Iterator[str]:
    """A run whose evidence is here is judged from that."""
    present = {run.evidence.run.run_id for run in found.runs}
    for lost in earlier.rejections:
        if lost.run_id not in present and lost.digests and lost.digests <= dist.digests:
            yield (
                f"attempt {lost.attempt} of this workflow run rejected wheels with these very contents, "
                f"in run {lost.run_id}"
            )


def _evidence_check(
    found: Collection, decisions: list[CaseDecision], earlier: EarlierAttempts, shipment: Shipment
) -> CheckResult:
    problems = [*found.refused, *_rejected_earlier(earlier, found, shipment.dist)]
    for attempt in (attempt for decision in decisions for attempt in decision.attempts):
        problems += _attempt_problems(attempt, shipment.tested, shipment.dist)
    lacking = [decision.lacking for decision in decisions if decision.lacking]
    if not found.unreadable:  # Otherwise what is lacking may well be in there.
        problems += lacking
    if problems:
        return finding("failed", f"Refused: {'; '.join(problems)}.")
    unreadable = [*found.unreadable, *(loss for decision in decisions for loss in decision.losses)]
    if unreadable:
        so_far = f" So far {'; '.join(lacking)}." if lacking else ""
        message = f"Evidence that may hold a rejection cannot be read: {'; '.join(unreadable)}.{so_far}"
        return finding("not-run", f"{message} {_UNREADABLE_CURE}")
    if earlier.unknown:
        return finding("not-run", earlier.unknown)
    return finding(
        "passed", f"There is evidence of all {len(decisions)} case(s), with the config's settings."
    )


def _publishable(shipment: Shipment, limits: Publish, index: "Index | None") -> tuple[CheckResult, set[str]]:
    """With the names of the files that the index has already. The metadata is held to today's rules."""
    files = [
        file
        if file.problems
        else file.model_copy(update={"refusals": refusals_of(shipment.dist.path_of(file))})
        for file in shipment.released
    ]
    problems, uploaded = unpublishable(files, limits), set[str]()
    try:
        if index and not problems:
            problems, uploaded = index.refusals(files, limits)
    except RunnerError as error:
        return finding("not-run", str(error)), uploaded
    return wheel_publishable(problems, enforced=True, asked=index is not None), uploaded


def _case_verdict(name: str, decision: CaseDecision, found: Collection) -> CaseVerdict:
    if decision.attempts:
        return decision.attempts[0].verdict
    return CaseVerdict(name=name, status="inconclusive" if found.unreadable else "rejected", checks=[])


def _notes(index: "Index | None", uploaded: set[str], attempts: list[Attempt]) -> Iterator[str]:
    if index is None:
        yield "The index was not asked, so it may still refuse a file, such as one of a version that it has."
    else:
        yield from (f"{name} is on the index already, with the same bytes." for name in sorted(uploaded))
        yield from (f"{name} is new to the index." for name in sorted(index.new_projects))
    yield from dict.fromkeys(lacking_checks([attempt.facts for attempt in attempts]))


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
    earlier: EarlierAttempts | None = None,
    *,
    tag: str | None = None,
    only: tuple[str, ...] = (),
) -> Decision:
    """`only` is for a rehearsal, which may leave cases out."""
    planned = plan_cases(config.with_needed(only), config)
    left_out = {name: case for name, case in config.select().items() if name not in planned}
    limits = config.config.publish
    dist = read_dist(dist_folder, origin, limits)
    found = collect(evidence, origin)
    decisions = {name: decide(case, found.runs, dist, config) for name, case in planned.items()}
    attempts = [attempt for decision in decisions.values() for attempt in decision.attempts]
    installed = [file for attempt in attempts for file in attempt.files]
    shipment = shipment_of(dist, installed, [run.evidence.run for run in found.runs], limits, left_out)
    check = _evidence_check(found, list(decisions.values()), earlier or EarlierAttempts(), shipment)
    checks = [named("gate.evidence", check)]
    uploaded: set[str] = set()
    # Evidence that cannot be read may be what covers the other files.
    if attempts and not (found.unreadable and check.status == "not-run"):
        publishable, uploaded = _publishable(shipment, limits, index)
        checks += [
            named("gate.dist", judge_dist(shipment, limits, tag)),
            named("wheel.valid", wheel_valid([*shipment.tested, *shipment.untested])),
            named("wheel.publishable", publishable),
            *_shared_checks(attempts, shipment.tested, len(planned), limits, partial=bool(left_out)),
        ]
    deciding = sorted({attempt.facts.run.run_id for attempt in attempts})
    subjects = [file for file in shipment.tested if not file.built_from or dist.holds(file)]
    cases = [_case_verdict(name, decision, found) for name, decision in decisions.items()]
    verdict = conclude(deciding, subjects, checks, cases)
    verdict.untested = [SealedFile(filename=file.filename, sha256=file.sha256) for file in shipment.untested]
    verdict.dropped = dropped_cases(planned, found.runs, dist, config)
    verdict.unexercised = unexercised_changes([attempt.facts for attempt in attempts])
    verdict.notes = [*_notes(index, uploaded, attempts), *shipment.notes, *config.refusals]
    pending = {dist.path_of(file): file for file in shipment.released if file.filename not in uploaded}
    return Decision(
        verdict,
        [run.evidence for run in found.runs if run.evidence.run.run_id in deciding],
        pending if verdict.status == "passed" else {},
    )
