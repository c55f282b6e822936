"""From evidence to a verdict. `run` and `gate` both end here."""

from dataclasses import replace

from acceptance.checks.case_facts import CaseFacts
from acceptance.checks.catalog import DECLARED
from acceptance.checks.changes import changes_exercised, unexercised_changes
from acceptance.checks.environment import ENVIRONMENT_CHECKS, Installed, candidate_exercised, unexercised
from acceptance.checks.extents import judged_of, scope_of
from acceptance.checks.findings import finding
from acceptance.checks.last_release import fail_alike
from acceptance.checks.launches import log_of
from acceptance.checks.loosening import loosened
from acceptance.checks.outcomes import attempt, named, outcome
from acceptance.checks.sameness import comparisons_of, stated_change
from acceptance.checks.setup import unproven
from acceptance.checks.wheels import unpublishable, wheel_publishable, wheel_valid
from acceptance.contracts.catalog import CHANGES_EXERCISED
from acceptance.contracts.config import Policy
from acceptance.contracts.evidence import Evidence
from acceptance.contracts.plan import CasePlan
from acceptance.contracts.run import Candidate, RunRecord
from acceptance.contracts.verdict import CaseVerdict, CheckResult, SealedFile, Verdict, status_of

_ON_BASELINE = {"failed": "fails this too, in another way", "passed": "passes this"}
_OF_RELEASES = ("baseline.drift", "same.release")
_COMPARING = ("same.release", "same.case", "loss.judged")
_WORST_FIRST = ("failed", "not-run", "passed")


def case_facts(evidence: Evidence, plan: CasePlan, policy: Policy) -> CaseFacts:
    others = {other.name: other for other in evidence.run.cases if other.name != plan.name}
    # Each twin sees the run without the cases that led to it, so edited evidence cannot make a circle.
    rest = replace(evidence, run=evidence.run.model_copy(update={"cases": list(others.values())}))
    twins = {
        name: case_facts(rest, others[name], others[name].policy) for name in policy.twins if name in others
    }
    baseline, earlier = None, evidence.baseline
    if earlier and earlier.run.run_id == evidence.run.run_id:
        alike = (one for one in earlier.run.cases if (one.name, one.settings) == (plan.name, plan.settings))
        baseline = next((case_facts(earlier, one, policy) for one in alike), None)
    # The identity is derived again, so an edited run.json no longer matches its rank files.
    identity = evidence.run.identity_of(plan)
    return CaseFacts(evidence.run, plan, policy, evidence.cases.get(plan.name, {}), identity, baseline, twins)


def _found(name: str, case: CaseFacts) -> CheckResult:
    """A failure says how the last release did, which tells a regression from an old fault."""
    if name in ENVIRONMENT_CHECKS:
        result = attempt(name, lambda: ENVIRONMENT_CHECKS[name](Installed(case)))
    else:
        result = outcome(name, case)
    if result.status == "failed" and case.baseline and name not in _OF_RELEASES:
        before = _found(name, case.baseline)
        result.baseline = before.status
        result.as_before = fail_alike(result, before)
        how = _ON_BASELINE.get(before.status, "could not be judged on this")
        how = "fails this too, in the same way" if result.as_before else how
        releases = f" ({case.baseline.releases})" if case.baseline.releases else ""
        result.message += f" The last release{releases} {how}."
    return result


def _required(name: str, case: CaseFacts, result: CheckResult) -> CheckResult:
    """A config that requires what its own case rules out contradicts itself. Anything else is left open."""
    message = f"The config requires this check, and it does not apply. {result.message}"
    return named(name, finding("failed" if DECLARED[name].why_not(case.expected) else "not-run", message))


def _with_policy(name: str, case: CaseFacts) -> CheckResult:
    result = _found(name, case)
    if result.status == "not-run" and not case.started:
        return result
    if name in case.policy.waive:
        message = f"Waived: {case.policy.waive[name]} (otherwise {result.status}: {result.message})"
        return result.model_copy(
            update={"status": "waived", "message": message, "log_tail": [], "log_of": None}
        )
    if name in case.policy.require and result.status == "not-applicable":
        return _required(name, case, result)
    if not result.log_tail and result.status == "failed" and (launch := case.phase().launch):
        concerned = result.ranks[0] if result.ranks else 0
        result.log_tail = next((rank.log_tail[-5:] for rank in launch.ranks if rank.rank == concerned), [])
        result.log_of = log_of(launch, concerned)
    return result


def _environment_results(case: CaseFacts) -> list[CheckResult]:
    names = [
        name for name in ENVIRONMENT_CHECKS if name != "env.as-user" or case.plan.settings.environment.as_user
    ]
    return [_found(name, case) for name in names]


def judge_case(case: CaseFacts) -> CaseVerdict:
    checks = [
        _with_policy(name, case) for name, one in DECLARED.items() if one.is_asked_for(case.plan.settings)
    ]
    status = status_of([*checks, *_environment_results(case)])
    if unexercised(Installed(case)) or any(candidate.problems for candidate in case.run.candidates):
        status = "rejected"
    seconds = sum(phase.launch.seconds for phase in case.phases.values() if phase.launch)
    judged = {check.id for check in checks if check.status in ("passed", "failed")}
    passed = any(check.id == "setup.effective" and check.status == "passed" for check in checks)
    open_ones = set(unproven(case)) if passed else set()
    unchecked = [
        name
        for name, check in case.with_reported.checked_by.items()
        if check not in judged or name in open_ones
    ]
    return CaseVerdict(
        name=case.plan.name,
        status=status,
        checks=checks,
        seconds=round(seconds, 1),
        rerun=case.plan.rerun,
        unchecked=unchecked,
        scope=scope_of(case),
        judged=judged_of(case),
        loosened=loosened(case),
        comparisons=list(comparisons_of(case)),
        changed=stated_change(case, outcome("same.release", case)),
    )


def failed_checks(case: CaseFacts) -> set[str]:
    """Those of its environment too."""
    results = (*judge_case(case).checks, *_environment_results(case))
    return {result.id for result in results if result.status == "failed"}


def needs_no_new_launch(case: CaseFacts) -> bool:
    """Whether it has passed, but for any comparison whose other side is still to be run."""
    verdict = judge_case(case)
    own = [check for check in verdict.checks if check.id not in _COMPARING]
    return verdict.status != "rejected" and status_of([*own, *_environment_results(case)]) == "passed"


def judge_shared(
    cases: list[CaseFacts], candidates: list[Candidate], metapackages: list[str], *, partial_run: bool
) -> list[CheckResult]:
    """The checks of the run as a whole. Where there are several environments, the worst result stands."""
    results = [result for case in cases for result in _environment_results(case)]
    worst = [
        min(own, key=lambda result: _WORST_FIRST.index(result.status))
        for name in ENVIRONMENT_CHECKS
        if (own := [result for result in results if result.id == name])
    ]
    installed = [Installed(case) for case in cases]
    exercised = candidate_exercised(installed, candidates, metapackages, partial=partial_run)
    changes = changes_exercised(cases, partial=partial_run)
    required = [named(CHANGES_EXERCISED, changes)] if changes else []
    return [*worst, named("candidate.exercised", exercised), *required]


def conclude(
    run_ids: list[str], candidates: list[Candidate], checks: list[CheckResult], cases: list[CaseVerdict]
) -> Verdict:
    statuses = {status_of(checks), *(case.status for case in cases)}
    if not cases:
        statuses.add("inconclusive")
    return Verdict(
        format=1,
        status="rejected"
        if "rejected" in statuses
        else "inconclusive"
        if "inconclusive" in statuses
        else "passed",
        run_ids=run_ids,
        candidates=[SealedFile(filename=file.filename, sha256=file.sha256) for file in candidates],
        checks=checks,
        cases=cases,
    )


def lacking_checks(cases: list[CaseFacts]) -> list[str]:
    return [
        f"The evidence of case {case.plan.name} is from an earlier release, and lacks these newer checks: "
        f"{', '.join(case.lacking)}."
        for case in cases
        if case.lacking
    ]


def _due(run: RunRecord) -> list[Candidate]:
    """The candidates that some job must use."""
    installed = {name for environment in run.environments.values() for name in environment.wheels}
    return [
        c for c in run.candidates if c.filename in installed or not run.publish.allows_untested(c.filename)
    ]


def judge_run(evidence: Evidence) -> Verdict:
    run = evidence.run
    cases = [case_facts(evidence, plan, plan.policy) for plan in run.cases]
    publishable = wheel_publishable(unpublishable(run.candidates, run.publish), enforced=False)
    checks = [
        named("wheel.valid", wheel_valid(run.candidates)),
        named(
            "wheel.publishable",
            publishable if run.candidates else finding("not-run", "No candidate was sealed."),
        ),
        *judge_shared(cases, _due(run), run.publish.metapackages, partial_run=run.partial),
    ]
    verdict = conclude([run.run_id], run.candidates, checks, [judge_case(case) for case in cases])
    verdict.unexercised = unexercised_changes(cases)
    verdict.gate_will_refuse = run.gate_will_refuse
    verdict.trouble, verdict.notes = run.trouble, [*run.notes, *lacking_checks(cases)]
    if run.trouble and verdict.status == "passed":
        verdict.status = "inconclusive"
    return verdict
