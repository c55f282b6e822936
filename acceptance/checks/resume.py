"""Does a run that is stopped and resumed go on as if it had not been?"""

import math
from dataclasses import dataclass

from acceptance.checks.case_facts import CaseFacts
from acceptance.checks.declaration import check
from acceptance.checks.findings import NotRunError, exceeds, finding, severity
from acceptance.checks.launches import launch_problem
from acceptance.checks.reads import Read
from acceptance.checks.rollouts import rollouts_of
from acceptance.checks.tolerances import (
    HANDOVER_DISTANCE,
    RESUMED_DISTANCE,
    RESUMED_LOSS_MARGIN,
    RESUMED_LOSS_SHARE,
)
from acceptance.contracts.evidence import Phase
from acceptance.contracts.expected import Expected, Unknown
from acceptance.contracts.plan import INTERRUPT, RESUMES, TRAIN, resume_stops
from acceptance.contracts.rank import RankEvidence, Step, TrainingState
from acceptance.contracts.verdict import CheckResult

_READS = (
    "saved",
    "steps",
    Read("steps", INTERRUPT),
    Read("steps", "resume"),
    Read("trainer", "resume", nullable=True),
)
_HANDOVER = "saved_state.next_sketch"
_GOES_ON = "checkpoints resumes resumes_data"
_ALWAYS_DIGESTED = {"adapter", "learning rate", "scheduler"}


class NoControlError(NotRunError):
    """The runs differ, and it takes a second start to tell whether any two would."""


@dataclass(frozen=True)
class Resume:
    """A launch that saved after a step, and the one that took over."""

    stop: int
    stopped: str
    resumed: str


def first_saver(train: Phase, stops: list[int]) -> str:
    """The uninterrupted run, if its checkpoint is still there and a later launch will get the SIGTERM."""
    return TRAIN if train.launch and train.launch.checkpoint and len(stops) > 1 else INTERRUPT


def why_not_resumed(expected: Expected, first: RankEvidence) -> str | None:
    """For a script that does not offer to resume. Its Trainer, if it has one, is resumed all the same."""
    if not isinstance(expected.offers_resume, Unknown):
        return None
    if not (first.trainer and first.trainer.steered) or len(first.steps) < 2:
        return expected.offers_resume.reason
    arguments = first.trainer.arguments or {}
    skips = [name for name in sorted(expected.may_skip_state) if arguments.get(name)]
    return f"{expected.offers_resume.reason} It sets {skips[0]}." if skips else None


def _other_rollouts(case: CaseFacts, resumes: list[Resume]) -> CheckResult | None:
    """Says why a resumed run may rightly have sampled other completions, if it did."""
    if not case.plan.settings.trains_on_rollouts:
        return None
    resumed = [resume.resumed for resume in resumes]
    pairs = (pair for rank in case.ranks() for pair in _pairs(case, resumed, rank))
    if all(step.batches_digest == other.batches_digest for step, other in pairs if other):
        return None
    rollouts = rollouts_of(case)[0]
    if any(resume.stop + 1 not in rollouts.round_starts for resume in resumes):
        raise NotRunError(
            "A round of sampling spans steps, and a checkpoint holds no rollouts. If that is meant, state "
            "steps_per_generation and num_iterations under 'args'."
        )
    if not rollouts.saw_sampling:
        return finding("not-applicable", "The rollouts come from a sampler that is not in the checkpoint.")
    if _control(case) and not _is_repeatable(case, resumes):
        return finding(
            "not-applicable", "Two runs round differently here, and then sample other completions."
        )
    return None


def _unseeded(case: CaseFacts) -> CheckResult | None:
    """Rows come in another order at each start. Only a script that offers to resume is held to one order."""
    for rank in case.ranks():
        pairs = _pairs(case, _control(case), rank)
        if all(other and step.batches_digest == other.batches_digest for step, other in pairs):
            continue
        message = "Two runs saw different rows before any stop. Seed the shuffle."
        if isinstance(case.expected.offers_resume, Unknown):
            return finding("not-applicable", f"{case.expected.offers_resume.reason} {message}")
        return finding("failed", message, ranks=[rank])
    return None


def _resumes(case: CaseFacts) -> list[Resume] | CheckResult:
    """The resumes that took place, or what kept one from taking place."""
    case.each("saved", lambda facts: facts.saved)  # The uninterrupted run must have ended.
    first = case.ranks()[0]
    if reason := why_not_resumed(case.expected, first):
        return finding("not-applicable", reason)
    stops = resume_stops(len(first.steps), first.trainer.epochs if first.trainer else case.expected.epochs)
    if not stops:
        raise NotRunError("Training made one step, which leaves nothing to compare. Give it more data.")
    resumes: list[Resume] = []
    if INTERRUPT in case.phases and (problem := launch_problem(case.phase(INTERRUPT))):
        return problem.model_copy(update={"message": f"In the {INTERRUPT} launch: {problem.message}"})
    for stop, stopped, resumed in zip(
        stops, (first_saver(case.phase(), stops), *RESUMES), RESUMES, strict=False
    ):
        phase = case.phase(stopped)
        if problem := launch_problem(phase):
            return problem.model_copy(update={"message": f"In the {stopped} launch: {problem.message}"})
        if phase.launch and phase.launch.ending != "interrupted" and stopped != TRAIN:
            # A resumed run that ends before its next stop is judged by the steps that it lacks.
            return resumes or finding("failed", f"A second run ended by step {stop}, unlike the first.")
        if phase.launch and (phase.launch.checkpoint_problem or not phase.launch.checkpoint):
            return finding("failed", f"There was nothing to resume: {phase.launch.checkpoint_problem}.")
        resumes.append(Resume(stop, stopped, resumed))
    if problem := launch_problem(case.phase(resumes[-1].resumed)):
        return problem.model_copy(
            update={"message": f"In the {resumes[-1].resumed} launch: {problem.message}"}
        )
    return resumes


@check("resume.state", "full", *_READS, applies="checkpoints resumes")
def resume_state(case: CaseFacts) -> CheckResult:
    if isinstance(resumes := _resumes(case), CheckResult):
        return resumes
    for resume in resumes:
        for rank, saved in case.each("saved_state", lambda facts: facts.saved_state, resume.stopped).items():
            resumed = case.ranks(resume.resumed)[rank].resumed_state
            if not case.ranks(resume.resumed)[rank].steps and resumed is None:
                return finding(
                    "failed", f"Resumed from step {resume.stop}, rank {rank} made no step.", ranks=[rank]
                )
            if resumed is None or not saved.parts.keys() >= {*resumed.parts, *_ALWAYS_DIGESTED}:
                raise NotRunError(
                    f"Rank {rank}'s state at step {resume.stop} is not all in the evidence. Run again."
                )
            if lost := [part for part, digest in saved.parts.items() if resumed.parts.get(part) != digest]:
                message = (
                    f"Resumed from step {resume.stop}, these differ from what was saved: {', '.join(lost)}."
                )
                return finding("failed", message, observed=len(lost), limit=0, ranks=[rank])
    stops = " and ".join(str(resume.stop) for resume in resumes)
    return finding(
        "passed", f"Adapter, optimizer, scheduler and counters came back bit for bit at steps {stops}."
    )


def _pairs(case: CaseFacts, phases: list[str], rank: int) -> list[tuple[Step, Step | None]]:
    """Each step of those launches, with the uninterrupted run's step of that number."""
    expected = {step.number: step for step in case.ranks()[rank].steps}
    return [(step, expected.get(step.number)) for phase in phases for step in case.ranks(phase)[rank].steps]


def _control(case: CaseFacts) -> list[str]:
    """The launch that started afresh a second time, if there was one."""
    return [INTERRUPT] if INTERRUPT in case.phases else []


def _ends_elsewhere(case: CaseFacts, resumes: list[Resume]) -> CheckResult | None:
    for rank, facts in case.ranks(resumes[-1].resumed).items():
        expected = len(case.ranks()[rank].steps)
        made, reported = (
            resumes[-1].stop + len(facts.steps),
            facts.trainer.reported_steps if facts.trainer else expected,
        )
        if (last := made if made != expected else reported) != expected:
            message = (
                f"Resumed from step {resumes[-1].stop}, training ended at step {last} instead of {expected}."
            )
            return finding("failed", message, observed=last, limit=expected, ranks=[rank])
    return None


@check("resume.data", "full", *_READS, applies=_GOES_ON)
def resume_data(case: CaseFacts) -> CheckResult:
    if isinstance(resumes := _resumes(case), CheckResult):
        return _blocked(resumes)
    if unseeded := _other_rollouts(case, resumes) or _unseeded(case):
        return unseeded
    for rank in case.ranks():
        for resume in resumes:
            for step, other in _pairs(case, [resume.resumed], rank):
                if other and step.batches_digest != other.batches_digest:
                    message = (
                        f"Resumed from step {resume.stop}, "
                        f"step {step.number} saw other rows than without a stop."
                    )
                    return finding("failed", message, ranks=[rank])
    return _ends_elsewhere(case, resumes) or finding(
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


def _handovers(
    case: CaseFacts, resumes: list[Resume]
) -> list[tuple[Resume, int, TrainingState, TrainingState]]:
    """A stopped launch goes on to the next gradient, and so does the one that resumes its checkpoint."""
    return [
        (resume, rank, saved, resumed)
        for resume in resumes
        for rank, saved in case.each("saved_state", lambda facts: facts.saved_state, resume.stopped).items()
        if (resumed := case.ranks(resume.resumed)[rank].resumed_state)
    ]


def _handover_distance(saved: TrainingState, resumed: TrainingState) -> float:
    if not (saved.next_sketch and resumed.next_sketch):
        raise NotRunError("The gradient at a resume was not recorded. Run again.")
    gap = math.dist(saved.next_sketch, resumed.next_sketch)
    return gap and gap / max(math.hypot(*saved.next_sketch), math.hypot(*resumed.next_sketch))


def _lost_state(case: CaseFacts, resumes: list[Resume]) -> CheckResult | None:
    """What rounding cannot explain, however it has grown by then: one pass from one state, and the rates."""
    limit = HANDOVER_DISTANCE[case.precision]
    for resume, rank, saved, resumed in _handovers(case, resumes) if case.format.records(_HANDOVER) else ():
        if exceeds(distance := _handover_distance(saved, resumed), limit):
            message = (
                f"Resumed from step {resume.stop}, the next gradient is not the one that the stopped "
                "launch got."
            )
            return finding("failed", message, observed=distance, limit=limit, ranks=[rank])
    for rank in case.ranks():
        pairs = _pairs(case, [resume.resumed for resume in resumes], rank)
        # A schedule stands still on a step that an fp16 scaler skips, and rounding decides which it does.
        if any(step.skipped_at_scale for step in (*case.ranks()[rank].steps, *(step for step, _ in pairs))):
            continue
        for step, other in pairs:
            if other and not math.isclose(step.learning_rate, other.learning_rate, rel_tol=1e-6):
                message = f"After resuming, step {step.number} has another learning rate than without a stop."
                return finding(
                    "failed", message, observed=step.learning_rate, limit=other.learning_rate, ranks=[rank]
                )
    return None


def _draws_anew(case: CaseFacts, resumes: list[Resume]) -> bool:
    """Whether the runs part at a new epoch, by their dropout.

    A data loader draws a seed as it starts, on a CPU from dropout's generator. One that keeps its workers
    does so once, and a resumed run has made a new one.
    """
    first, lora = case.ranks()[0], case.setups[0].lora
    if not (lora and any(lora.dropouts) and first.trainer and case.plan.settings.device == "cpu"):
        return False
    pairs = _pairs(case, [resume.resumed for resume in resumes], 0)
    parted = next((one.number for one, other in pairs if other and one.grad_digest != other.grad_digest), 0)
    per_epoch = max(round(len(first.steps) / max(first.trainer.epochs, 1)), 1)
    return (
        parted > 0 and (parted - 1) % per_epoch == 0 and all(parted != resume.stop + 1 for resume in resumes)
    )


def _is_repeatable(case: CaseFacts, resumes: list[Resume]) -> bool:
    """Whether all that was computed twice came out bit-equal. The gradient after a stop is the first of A."""
    states = case.each("saved_state", lambda facts: facts.saved_state, INTERRUPT) if _control(case) else {}
    for rank, saved in states.items():
        again, first = case.ranks(INTERRUPT)[rank].steps, case.ranks()[rank].steps
        gradients = [*(step.grad_digest for step in again), saved.next_gradient]
        if gradients != [step.grad_digest for step in first[: len(gradients)]]:
            return False
        if any(
            one.update_norm != other.update_norm
            for one, other in zip(again, first, strict=False)
            if one.update_norm
        ):
            return False
    # In 16 bits, the changed order of a sum after a restart is enough to part two runs.
    exact = case.precision == "fp32" or not case.format.records(_HANDOVER)
    return exact or all(
        saved.next_gradient == resumed.next_gradient for *_, saved, resumed in _handovers(case, resumes)
    )


def _strays(case: CaseFacts, failure: CheckResult) -> CheckResult:
    """Without a control the limits are at their tightest, so a pass stands, and a failure does not."""
    if not _control(case):
        raise NoControlError(f"The resumed run differs, and the {INTERRUPT} launch did not take place.")
    return failure


@check("resume.continuity", "full", *_READS, "final_distance", applies=_GOES_ON, adjustable=True)
def resume_continuity(case: CaseFacts) -> CheckResult:
    if isinstance(resumes := _resumes(case), CheckResult):
        return _blocked(resumes)
    unseeded = _other_rollouts(case, resumes) or _unseeded(case)
    if unseeded and unseeded.status == "not-applicable":
        return unseeded
    if not _control(case) and not case.expected.offers_resume and resume_data(case).status == "failed":
        raise NoControlError(
            f"The resumed run saw other rows, and the {INTERRUPT} launch did not take place."
        )
    if problem := _ends_elsewhere(case, resumes) or _lost_state(case, resumes):
        return problem
    before, after = _loss_gaps(case, _control(case)), _loss_gaps(case, [resume.resumed for resume in resumes])
    if not after or (_control(case) and not before):
        return finding("failed", "There were no losses to compare.", observed=0, limit="above 0")
    repeatable, margin = _is_repeatable(case, resumes) and not _draws_anew(case, resumes), RESUMED_LOSS_MARGIN
    if not repeatable:
        largest = max(
            abs(sum(step.backward_losses)) for facts in case.ranks().values() for step in facts.steps
        )
        margin = max(margin, RESUMED_LOSS_SHARE * largest)
    limit = 2 * max(before, default=[0.0])[0] + case.policy.tolerances.get("resume.continuity", margin)
    gap, rank, number = max(after, key=lambda entry: severity(entry[0]))
    if exceeds(gap, limit):
        message = f"After resuming, the loss at step {number} strays from that of the uninterrupted run."
        return _strays(case, finding("failed", message, observed=gap, limit=limit, ranks=[rank]))
    distances = case.each("final_distance", lambda facts: facts.final_distance, resumes[-1].resumed)
    distance, allowed = max(distances.values(), key=severity), RESUMED_DISTANCE[case.precision]
    if repeatable and exceeds(distance, allowed):
        message = "The two runs were identical before the stop, and their final B matrices are not."
        return _strays(case, finding("failed", message, observed=distance, limit=allowed, ranks=distances))
    aside = "" if repeatable else ", not enforced since the runs are not bit-equal"
    message = f"Losses follow the uninterrupted run's; the final B matrices differ by {distance:.2g}{aside}."
    return finding("passed", message, observed=gap, limit=limit)


def needs_control(case: CaseFacts) -> bool:
    """Whether a second start could explain how the resumed run differs."""
    if _control(case) or not case.applies("resume.continuity"):
        return False
    try:
        resume_continuity(case)
        return not isinstance(_resumes(case), CheckResult) and resume_data(case).status == "failed"
    except NotRunError as error:
        return isinstance(error, NoControlError)
