"""Did the loss go down?"""

from acceptance.checks.case_facts import CaseFacts
from acceptance.checks.declaration import check
from acceptance.checks.findings import NotRunError, exceeds, finding
from acceptance.checks.gradients import ensure_known_loss
from acceptance.checks.launches import launch_problem
from acceptance.checks.reads import Read
from acceptance.checks.tolerances import LOSS_NOISE, REQUIRED_DROP, REQUIRED_SHARE
from acceptance.contracts.plan import OVERFIT
from acceptance.contracts.rank import Losses
from acceptance.contracts.verdict import CheckResult

_TELLING_RATE = 1e-3


def _judge_drop(losses: Losses, required: float, subject: str, ranks: range) -> CheckResult:
    drop = 1 - losses.after / losses.before if losses.before else 0.0
    message = f"The loss on {subject} went from {losses.before:.5g} to {losses.after:.5g}."
    if exceeds(required, drop):
        return finding(
            "failed", f"{message} The drop is too small.", observed=drop, limit=required, ranks=ranks
        )
    return finding("passed", message, observed=drop, limit=required)


def _too_small_to_show(case: CaseFacts, losses: Losses, noise: float) -> CheckResult:
    """At a low learning rate all that can be asked is that the loss does not rise."""
    reason = f"The updates are too small for a drop to show in {case.precision}"
    planned = case.expected.optimizer
    if case.expected.adam and (planned.rate or 0) >= _TELLING_RATE and not case.expected.warms_up:
        raise NotRunError(f"{reason}, though the learning rate is {planned.rate:g}. Train for more steps.")
    message = f"{reason}. The loss did not rise: it went from {losses.before:.5g} to {losses.after:.5g}."
    return finding("passed", message, observed=losses.after, limit=losses.before * (1 + noise))


@check(
    "loss.falls",
    "standard",
    "falls",
    "steps",
    "steps.update_norm",
    applies="task learns learnable",
    adjustable=True,
)
def loss_falls(case: CaseFacts) -> CheckResult:
    ensure_known_loss(case)
    losses, ranks = case.each("falls", lambda facts: facts.falls)[0], range(case.plan.settings.ranks)
    subject = "the rows that were trained on" if case.expected.classifies else "the first step's rows"
    if "loss.falls" in case.policy.tolerances:
        return _judge_drop(losses, case.policy.tolerances["loss.falls"], subject, ranks)
    # No update can gain more than gradient · update, to first order. Small updates are asked for less.
    possible = sum(step.grad_norm * (step.update_norm or 0) for step in case.ranks()[0].steps)
    required = (
        min(REQUIRED_DROP, REQUIRED_SHARE * possible / losses.before) if losses.before else REQUIRED_DROP
    )
    noise = LOSS_NOISE[case.precision]
    result = _judge_drop(losses, max(required, noise), subject, ranks)
    if result.status == "failed" and required < noise and losses.after <= losses.before * (1 + noise):
        return _too_small_to_show(case, losses, noise)
    return result


@check(
    "loss.overfit",
    "opt-in",
    Read("overfit", OVERFIT),
    applies="given_data",
    opt_in="overfit",
    adjustable=True,
)
def loss_overfit(case: CaseFacts) -> CheckResult:
    settings = case.plan.settings.overfit
    if settings is None:
        raise NotRunError("The case has no overfit settings.")
    if problem := launch_problem(case.phase(OVERFIT)):
        return problem
    losses = case.each("overfit", lambda facts: facts.overfit, OVERFIT)
    for pattern in settings.freeze:
        if not any(facts.frozen.get(pattern) for facts in losses.values()):
            raise NotRunError(f"The freeze pattern {pattern!r} matches no adapter tensor. Correct it.")
    steps = len(case.ranks(OVERFIT)[0].steps)
    if steps != settings.steps:
        message = (
            f"The overfit launch made {steps} steps. A script must take max_steps from TRAIN_ACCEPTANCE_ARGS."
        )
        return finding("failed", message, observed=steps, limit=settings.steps)
    required = case.policy.tolerances.get("loss.overfit", settings.drop)
    return _judge_drop(losses[0], required, f"one batch, over {steps} steps,", range(len(losses)))


@check(
    "loss.holdout",
    "opt-in",
    "holdout",
    applies="given_model whole_sequences single_answers causal_head",
    opt_in="holdout",
    adjustable=True,
)
def loss_holdout(case: CaseFacts) -> CheckResult:
    losses, settings = case.each("holdout", lambda facts: facts.holdout), case.plan.settings.holdout
    first, rows = losses[0], case.plan.data.holdout_rows
    if first.rows != rows or any(other.forward_passes != first.forward_passes for other in losses.values()):
        raise NotRunError(f"The ranks did not share out the {rows} held-out rows evenly.")
    stated = case.policy.tolerances.get("loss.holdout", settings.max_loss if settings else None)
    limit = first.before * (1 + LOSS_NOISE[case.precision]) if stated is None else stated
    message = (
        f"The loss on {rows} held-out rows ({first.tokens} tokens) went from {first.before:.7g} to "
        f"{first.after:.7g}."
    )
    if exceeds(first.after, limit):
        return finding("failed", message, observed=first.after, limit=limit, ranks=losses)
    return finding("passed", message, observed=first.after, limit=limit)
