"""Does a run that is stopped and resumed go on as if it had not been?"""

from dataclasses import dataclass

from acceptance.checks.case_facts import CaseFacts
from acceptance.checks.findings import NotRunError, exceeds, finding, severity
from acceptance.checks.launches import launch_problem
from acceptance.checks.tolerances import RESUMED_DISTANCE, RESUMED_LOSS_MARGIN
from acceptance.contracts.plan import INTERRUPT, RESUMES, resume_stops
from acceptance.contracts.rank import Step
from acceptance.contracts.verdict import CheckResult


@dataclass(frozen=True)
class Leg:
    """A launch that was stopped after a step, and the one that took over."""

    stop: int
    stopped: str
    resumed: str


def _legs(case: CaseFacts) -> list[Leg] | CheckResult:
    """The resumes that took place, or what kept one from taking place."""
    case.each("saved", lambda facts: facts.saved)  # The uninterrupted run must have ended.
    first = case.ranks()[0]
    stops = resume_stops(len(first.steps), first.trainer.epochs if first.trainer else case.plan.epochs)
    if not stops:
        return finding(
            "failed", "Training made one step, which leaves nothing to compare. Give it more data."
        )
    legs: list[Leg] = []
    for stop, stopped, resumed in zip(stops, (INTERRUPT, *RESUMES), RESUMES, strict=False):
        phase = case.phase(stopped)
        if problem := launch_problem(phase):
            return problem.model_copy(update={"message": f"In the {stopped} launch: {problem.message}"})
        if phase.launch and phase.launch.ending != "interrupted":
            # A resumed run that ends before its next stop is judged by the steps that it lacks.
            return legs or finding("failed", f"A second run ended by step {stop}, unlike the first.")
        if phase.launch and (phase.launch.checkpoint_problem or not phase.launch.checkpoint):
            return finding("failed", f"There was nothing to resume: {phase.launch.checkpoint_problem}.")
        legs.append(Leg(stop, stopped, resumed))
    if problem := launch_problem(case.phase(legs[-1].resumed)):
        return problem.model_copy(update={"message": f"In the {legs[-1].resumed} launch: {problem.message}"})
    return legs


def resume_state(case: CaseFacts) -> CheckResult:
    if isinstance(legs := _legs(case), CheckResult):
        return legs
    for leg in legs:
        for rank, saved in case.each("saved_state", lambda facts: facts.saved_state, leg.stopped).items():
            resumed = case.ranks(leg.resumed)[rank].resumed_state
            if resumed is None or not saved.parts:
                return finding(
                    "failed", f"Resumed from step {leg.stop}, rank {rank} made no step.", ranks=[rank]
                )
            if lost := [part for part, digest in saved.parts.items() if resumed.parts.get(part) != digest]:
                message = (
                    f"Resumed from step {leg.stop}, these differ from what was saved: {', '.join(lost)}."
                )
                observed = resumed.parts.get(lost[0], "absent")
                return finding("failed", message, observed=observed, limit=saved.parts[lost[0]], ranks=[rank])
    stops = " and ".join(str(leg.stop) for leg in legs)
    return finding(
        "passed", f"Adapter, optimizer, scheduler and counters came back bit for bit at steps {stops}."
    )


def _pairs(case: CaseFacts, phases: list[str], rank: int) -> list[tuple[Step, Step | None]]:
    """Each step of those launches, with the uninterrupted run's step of that number."""
    expected = {step.number: step for step in case.ranks()[rank].steps}
    return [(step, expected.get(step.number)) for phase in phases for step in case.ranks(phase)[rank].steps]


def _ends_elsewhere(case: CaseFacts, legs: list[Leg]) -> CheckResult | None:
    for rank, facts in case.ranks(legs[-1].resumed).items():
        expected = len(case.ranks()[rank].steps)
        made, reported = (
            legs[-1].stop + len(facts.steps),
            facts.trainer.reported_steps if facts.trainer else expected,
        )
        if (last := made if made != expected else reported) != expected:
            message = (
                f"Resumed from step {legs[-1].stop}, training ended at step {last} instead of {expected}."
            )
            return finding("failed", message, observed=last, limit=expected, ranks=[rank])
    return None


def resume_data(case: CaseFacts) -> CheckResult:
    if isinstance(legs := _legs(case), CheckResult):
        return _blocked(legs)
    for rank in case.ranks():
        if any(
            other is None or step.batches_digest != other.batches_digest
            for step, other in _pairs(case, [INTERRUPT], rank)
        ):
            return finding(
                "failed", "Two runs saw different rows before any stop. Seed the shuffle.", ranks=[rank]
            )
        for leg in legs:
            for step, other in _pairs(case, [leg.resumed], rank):
                if other and step.batches_digest != other.batches_digest:
                    message = (
                        f"Resumed from step {leg.stop}, "
                        f"step {step.number} saw other rows than without a stop."
                    )
                    return finding(
                        "failed",
                        message,
                        observed=step.batches_digest,
                        limit=other.batches_digest,
                        ranks=[rank],
                    )
    return _ends_elsewhere(case, legs) or finding(
        "passed", "After each resume, every step saw the same rows."
    )


def _blocked(problem: CheckResult) -> CheckResult:
    """resume.state reports a launch that failed. The other two only say that they had nothing to compare."""
    if problem.status != "failed":
        return problem
    return finding(
        "failed", "The resumed run gave nothing to compare; see resume.state.", ranks=problem.ranks
    )


def _loss_gaps(case: CaseFacts, phases: list[str]) -> list[tuple[float, int, int]]:
    return [
        (abs(sum(step.backward_losses) - sum(other.backward_losses)), rank, step.number)
        for rank in case.ranks()
        for step, other in _pairs(case, phases, rank)
        if other and step.backward_losses
    ]


def _identical_before_stop(case: CaseFacts) -> bool:
    """The gradient of the step after the stop counts too: it is the first to involve A."""
    for rank, facts in case.ranks(INTERRUPT).items():
        if facts.saved_state is None:
            raise NotRunError(f"Rank {rank} recorded no state at the stop.")
        gradients = [*(step.grad_digest for step in facts.steps), facts.saved_state.next_gradient]
        if gradients != [step.grad_digest for step in case.ranks()[rank].steps[: len(gradients)]]:
            return False
    return True


def resume_continuity(case: CaseFacts) -> CheckResult:
    if isinstance(legs := _legs(case), CheckResult):
        return _blocked(legs)
    if problem := _ends_elsewhere(case, legs):
        return problem
    before, after = _loss_gaps(case, [INTERRUPT]), _loss_gaps(case, [leg.resumed for leg in legs])
    if not before or not after:
        return finding("failed", "There were no losses to compare.", observed=0, limit="above 0")
    limit = 2 * max(before)[0] + case.policy.tolerances.get("resume.continuity", RESUMED_LOSS_MARGIN)
    gap, rank, number = max(after, key=lambda entry: severity(entry[0]))
    if exceeds(gap, limit):
        message = f"After resuming, the loss at step {number} strays from that of the uninterrupted run."
        return finding("failed", message, observed=gap, limit=limit, ranks=[rank])
    distances = case.each("final_distance", lambda facts: facts.final_distance, legs[-1].resumed)
    distance, allowed = max(distances.values(), key=severity), RESUMED_DISTANCE[case.precision]
    identical = _identical_before_stop(case)
    if identical and exceeds(distance, allowed):
        message = "The two runs were identical before the stop, and their final B matrices are not."
        return finding("failed", message, observed=distance, limit=allowed, ranks=distances)
    aside = "" if identical else ", not enforced since the runs differed before the stop"
    message = f"Losses follow the uninterrupted run's; the final B matrices differ by {distance:.2g}{aside}."
    return finding("passed", message, observed=gap, limit=limit)
