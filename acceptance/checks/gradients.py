"""Are the loss and the gradient those of the case's objective?"""

import functools
import math
from collections.abc import Iterator
from typing import get_args

from acceptance.checks.case_facts import CaseFacts
from acceptance.checks.declaration import Judge, check
from acceptance.checks.findings import NotRunError, exceeds, finding, severity
from acceptance.checks.outcomes import attempt
from acceptance.checks.reads import Read
from acceptance.checks.tolerances import LEAST_SHARE, SINGLE_TENSOR_FACTOR
from acceptance.contracts.config import Objective
from acceptance.contracts.expected import Unknown
from acceptance.contracts.rank import Replay, Slope, Step
from acceptance.contracts.verdict import CheckResult

_LOG_ROUNDING = 1e-4  # Trainer rounds the logged loss to four decimals.
_SMALL_LOSS = 0.1  # Below it an error is absolute: rounding in the logits does not shrink with the loss.
_LOGGED, _NORM = Read("steps.logged_loss", when="logs_losses"), Read("steps.reported_norm", nullable=True)
_AGREEING_SIZES = 3
_AGREEMENT = 0.3


def ensure_known_loss(case: CaseFacts) -> None:
    """A script or a wheel may give a Trainer a form of the loss that the case does not state."""
    objective = case.with_reported.objective
    if case.with_reported.unknown_setting and isinstance(objective, Unknown):
        raise NotRunError(
            f"{objective.reason} The case does not ask for that. If it is meant, state it under "
            "'args', or set 'objective: custom'."
        )


def unless_a_wrong_guess(judge: Judge) -> Judge:
    """A custom objective on a known head is often that head's usual loss. If it is not, that is no fault."""

    @functools.wraps(judge)
    def guarded(case: CaseFacts) -> CheckResult:
        if not case.expected.objective_is_a_guess:
            return judge(case)
        if attempt("loss.replay", lambda: _judge_loss(case)).status == "passed":
            return judge(case)
        message = "The case's objective is custom, and the loss is not the head's usual cross-entropy."
        return finding("not-applicable", message)

    return guarded


def _replayed(case: CaseFacts) -> Iterator[tuple[int, Replay, list[Step]]]:
    """Each rank's replayed steps, with that step as every rank recorded it."""
    if case.expected.task in ("pairs", "kto") and case.expected.supervision:
        case.each("rows", lambda facts: facts.rows)  # They tell the replay which sequences are desirable.
    steps = [{step.number: step for step in facts.steps} for facts in case.ranks().values()]
    for rank, replays in case.each("replay", lambda facts: facts.replay or None).items():
        for replay in replays:
            if not all(replay.step in recorded for recorded in steps):
                raise NotRunError(f"Not every rank made step {replay.step}.")
            yield rank, replay, [recorded[replay.step] for recorded in steps]


def _share_replayed(case: CaseFacts, undecided: set[int]) -> str:
    first = case.ranks()[0]
    return f"{len(first.replay or ()) - len(undecided)} of {len(first.steps)} steps"


def loss_gap(found: float, expected: float, slack: float = 0, size: float = 0) -> float:
    """`size` is what the loss would be if its terms did not cancel."""
    gap = abs(found - expected)
    return (0 if gap <= slack else gap) / max(abs(expected), size, _SMALL_LOSS)


def _uncertainty(replay: Replay) -> float:
    return replay.margins.uncertainty if replay.margins else 0.0


def _undecided(errors: list[tuple[Replay, float]], limit: float) -> set[int]:
    """Returns the steps whose error is beyond the limit by no more than rounding in their ratios explains."""
    beyond = [(replay, error) for replay, error in errors if exceeds(error, limit)]
    wrong = {replay.step for replay, error in beyond if exceeds(error, limit + _uncertainty(replay))}
    undecided = {replay.step for replay, _ in beyond} - wrong
    if not wrong and len(undecided) > (1 - LEAST_SHARE) * len({replay.step for replay, _ in errors}):
        raise NotRunError(
            f"At {len(undecided)} step(s), rounding in the policy's ratios is too large to tell right from "
            "wrong. Train in a higher precision, or with shorter completions."
        )
    return undecided


def _loss_words(case: CaseFacts, objective: str) -> tuple[str, str]:
    """Returns what the loss and its terms are called."""
    expected = case.expected
    by_task = {
        "pairs": (f"{objective} loss", "pairs"),
        "kto": ("kto loss", "answers"),
        "grpo": ("grpo loss", "completions"),
        "rloo": ("rloo loss", "completions"),
        "reference_loss": (f"{objective} of {case.plan.settings.reference_loss}", "terms"),
    }
    usual = (f"{objective} cross-entropy", "labels" if expected.classifies else "tokens")
    return by_task.get(str(expected.task), usual)


def _objective(case: CaseFacts) -> str:
    """Returns the planned one, or another way of averaging if the case allows the one that the probe took."""
    taken = case.each("replay", lambda facts: facts.replay or None)[0][0].objective
    return str(taken if taken in case.expected.other_averages else case.expected.objective)


def _judge_loss(case: CaseFacts) -> CheckResult:
    ensure_known_loss(case)
    limit = case.tolerance("loss.replay")
    objective = _objective(case)
    gaps = []
    for rank, replay, steps in _replayed(case):
        if not any(step.backward_losses for step in steps):
            raise NotRunError(f"No backward pass of step {replay.step} began at a loss that is one number.")
        expected = replay.losses[objective]
        total = sum(sum(step.backward_losses) for step in steps)
        # Gradients are averaged over ranks. A script may sum them instead, which grad.replay verifies.
        readings = [total / len(steps), *([total] if case.expected.may_sum_over_ranks else [])]
        trained = min(readings, key=lambda reading: severity(loss_gap(reading, expected)))
        size = replay.margins.size if replay.margins else 0
        if replay.margins and replay.margins.reinforce is not None:
            expected = min(expected, replay.margins.reinforce, key=lambda form: abs(form - trained))
        gaps.append((loss_gap(trained, expected, size=size), "trained on", trained, expected, replay))
        if (logged := steps[rank].logged_loss) is not None:
            gaps.append((loss_gap(logged, expected, _LOG_ROUNDING, size), "logged", logged, expected, replay))
    undecided = _undecided([(entry[-1], entry[0]) for entry in gaps], limit)
    gaps = [entry for entry in gaps if entry[-1].step not in undecided]
    gap, what, found, expected, replay = max(gaps, key=lambda entry: severity(entry[0]))
    terms = " and ".join(f"{term} of {size:.3g}" for term, size in (replay.terms or {}).items() if size)
    beside = f", with {terms}," if terms else ""
    name, units = _loss_words(case, objective)
    if not exceeds(gap, limit):
        message = f"At {_share_replayed(case, undecided)}, the loss is the {name}{beside.removesuffix(',')}."
        return finding("passed", message, observed=gap, limit=limit)
    other = next((way for way, loss in replay.losses.items() if loss_gap(found, loss) <= limit), None)
    hint = f" That is the {other}." if other else ""
    if other in get_args(Objective):
        hint = f" That is the {other}; if it is meant, set 'objective: {other}'."
    steps = [step for facts in case.ranks().values() for step in facts.steps if step.number == replay.step]
    sequences = sum(size for step in steps for size in step.batch_sizes)
    if not other and loss_gap(found, expected * replay.tokens / (replay.tokens + sequences)) <= limit:
        hint = f" It also counts the first label of each of {sequences} sequences, which nothing predicts."
    mistakes = (way for way, loss in (replay.mistakes or {}).items() if loss_gap(found, loss) <= limit)
    hint = next((f" That is the loss with {way}." for way in mistakes), hint)
    message = (
        f"At step {replay.step} the loss that was {what} is {found:.6g}, and the "
        f"{name} over {replay.tokens} {units}{beside} is {expected:.6g}.{hint}"
    )
    return finding("failed", message, observed=gap, limit=limit, ranks=case.ranks())


@check("loss.replay", "standard", "replay", _LOGGED, applies="objective", tolerance=(1e-4, 2e-3, 1e-2))
@unless_a_wrong_guess
def loss_replay(case: CaseFacts) -> CheckResult:
    return _judge_loss(case)


def _hint(replay: Replay) -> str:
    """The opposite of a gradient is twice its length away from it."""
    return " It points the opposite way." if math.isclose(replay.grad_error, 2, rel_tol=1e-2) else ""


@check("grad.replay", "standard", "replay", _NORM, applies="objective", tolerance=(1e-3, 2e-2, 1e-1))
@unless_a_wrong_guess
def grad_replay(case: CaseFacts) -> CheckResult:
    ensure_known_loss(case)
    limit = case.tolerance("grad.replay")
    every = list(_replayed(case))
    undecided = _undecided([(replay, replay.grad_error) for _, replay, _ in every], limit)
    replays = [entry for entry in every if entry[1].step not in undecided]
    _, worst, _ = max(replays, key=lambda entry: severity(entry[1].grad_error))
    if exceeds(worst.grad_error, limit):
        tensors = ", ".join(f"{tensor.name} ({tensor.error:.2g})" for tensor in worst.worst[:2])
        message = f"At step {worst.step} the gradient is not that of the objective. Worst tensors: {tensors}."
        message += _hint(worst)
        wrong = (rank for rank, replay, _ in replays if exceeds(replay.grad_error, limit))
        return finding("failed", message, observed=worst.grad_error, limit=limit, ranks=wrong)
    for rank, replay, steps in replays:
        for tensor in replay.worst[:1]:
            if exceeds(tensor.error, SINGLE_TENSOR_FACTOR * limit):
                message = f"At step {replay.step} the gradient of {tensor.name} is not that of the objective."
                return finding(
                    "failed", message, observed=tensor.error, limit=SINGLE_TENSOR_FACTOR * limit, ranks=[rank]
                )
        reported = steps[rank].reported_norm
        if reported is None:  # Clipping would hide a gradient of the wrong size.
            reported = steps[rank].norm_before_clipping
        if steps[rank].clip and reported is not None and replay.grad_norm:
            gap = abs(reported / replay.grad_norm - 1)
            if exceeds(gap, limit):
                message = (
                    f"At step {replay.step} the reported norm is {reported:.6g}, not {replay.grad_norm:.6g}."
                )
                return finding("failed", message, observed=gap, limit=limit, ranks=[rank])
    external, aside = max(setup.external_tensors for setup in case.setups.values()), ""
    if compared := max(replay.external for _, replay, _ in replays):
        aside = f" That includes the {compared} tensors of KT's experts."
    elif external:
        aside = f" This covers the autograd tensors only, not the {external} external ones."
    message = f"The gradient is that of the objective at {_share_replayed(case, undecided)}.{aside}"
    return finding("passed", message, observed=worst.grad_error, limit=limit)


def _refutation(slope: Slope, limit: float) -> float | None:
    """The error that neighbouring step sizes agree on, if no size confirms the gradient."""
    if any(abs(error) <= limit for error in slope.errors):
        return None
    for start in range(len(slope.errors) - _AGREEING_SIZES + 1):
        low, middle, high = sorted(slope.errors[start : start + _AGREEING_SIZES])
        if math.isfinite(low + middle + high) and high - low <= _AGREEMENT * abs(middle):
            return middle
    return None


@check(
    "grad.slope", "standard", "replay", "slope", applies="objective true_gradient", tolerance=(2e-2, 0.2, 0.3)
)
@unless_a_wrong_guess
def grad_slope(case: CaseFacts) -> CheckResult:
    ensure_known_loss(case)
    limit, slopes = case.tolerance("grad.slope"), case.each("slope", lambda facts: facts.slope or None)[0]
    refuted = [(abs(error), slope) for slope in slopes if (error := _refutation(slope, limit)) is not None]
    if refuted:
        error, slope = max(refuted, key=lambda entry: entry[0])
        if error <= limit + min(_uncertainty(replay) for _, replay, _ in _replayed(case)):
            raise NotRunError("Rounding in the policy's ratios is too large. Train in a higher precision.")
        message = (
            f"In {slope.layer}, a step in the {slope.direction} direction changes the loss by "
            f"{error:.0%} more or "
            "less than the gradient predicts, "
            f"at several step sizes ({len(refuted)} of {len(slopes)} probes)."
        )
        return finding("failed", message, observed=error, limit=limit, ranks=case.ranks())
    best = [min(map(abs, slope.errors), key=severity) for slope in slopes if slope.errors]
    confirmed = [error for error in best if error <= limit]
    if len(confirmed) < LEAST_SHARE * len(slopes):
        raise NotRunError(
            f"Only {len(confirmed)} of {len(slopes)} probes confirm the gradient. The others' step sizes "
            "disagree, as they can in low precision. Train in a higher one, or waive the check."
        )
    message = f"{len(confirmed)} of {len(slopes)} probes confirm the gradient, and none contradicts it."
    return finding("passed", message, observed=max(confirmed), limit=limit)
