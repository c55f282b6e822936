"""Were all losses and gradients finite?"""

import math

from acceptance.checks.case_facts import CaseFacts
from acceptance.checks.declaration import check
from acceptance.checks.findings import NotRunError, exceeds, finding, listing
from acceptance.checks.rollouts import ensure_advantage
from acceptance.contracts.rank import NonFinite, Step
from acceptance.contracts.verdict import CheckResult


def _events(case: CaseFacts, where: str) -> dict[int, NonFinite]:
    events = {rank: facts.non_finite for rank, facts in case.present().items() if facts.non_finite}
    # A loss that is not finite on one rank spoils every rank's gradients, and is the cause to name.
    cause = "loss" if any(event.where == "loss" for event in events.values()) else "gradient"
    return {rank: event for rank, event in events.items() if event.where == where == cause}


def _report(events: dict[int, NonFinite]) -> CheckResult:
    # A reduction spreads a bad gradient, so only the rank where it arose can name a module.
    arose = {rank: event for rank, event in events.items() if event.module} or events
    rank, event = next(iter(arose.items()))
    source = "It arose outside any module."
    if event.module:
        source = f"The first module to produce one was {event.module} ({event.direction})."
    tensors = f" It reached {listing(event.tensors)}." if event.tensors.count else ""
    message = f"The {event.where} was {event.value} on rank {rank} at step {event.step}. {source}{tensors}"
    return finding("failed", message, observed=event.value, limit="finite", ranks=arose)


def _finished_steps(case: CaseFacts) -> dict[int, list[Step]]:
    ranks = case.ranks()
    if any(facts.state not in ("trained", "finished") or not facts.steps for facts in ranks.values()):
        raise NotRunError("Training did not finish.")
    return {rank: facts.steps for rank, facts in ranks.items()}


@check("loss.finite", "smoke", "steps", adjustable=True)
def loss_finite(case: CaseFacts) -> CheckResult:
    if events := _events(case, "loss"):
        return _report(events)
    ceiling, firsts = case.policy.tolerances.get("loss.finite", math.inf), []
    for rank, steps in _finished_steps(case).items():
        for step in steps:
            for loss in (*step.model_losses, *step.backward_losses, step.logged_loss or 0):
                if not math.isfinite(loss):
                    message = f"The loss was {loss} on rank {rank} at step {step.number}."
                    return finding("failed", message, observed=loss, limit="finite", ranks=[rank])
        if not (losses := steps[0].backward_losses or steps[0].model_losses):
            raise NotRunError(f"No loss was seen on rank {rank}.")
        firsts.append(sum(losses))
        # With rows sliced over ranks, one rank's slice may hold no answer.
        if firsts[-1] <= 0 and case.expected.has_positive_loss and case.plan.settings.sequence_parallel == 1:
            message = f"The first loss was {firsts[-1]:g} on rank {rank}: nothing was supervised."
            return finding("failed", message, observed=firsts[-1], limit="above 0", ranks=[rank])
    first = sum(firsts) / len(firsts)
    if (first <= 0 and case.expected.has_positive_loss) or exceeds(first, ceiling):
        limit = ceiling if first > 0 else "above 0"
        return finding(
            "failed", f"The first loss was {first:.4g}.", observed=first, limit=limit, ranks=case.ranks()
        )
    return finding("passed", f"Every loss was finite; the first was {first:.4g}.", observed=first)


@check("grad.finite", "smoke", "steps")
def grad_finite(case: CaseFacts) -> CheckResult:
    if events := _events(case, "gradient"):
        return _report(events)
    norms = [
        (step.grad_norm, rank, step.number) for rank, steps in _finished_steps(case).items() for step in steps
    ]
    for norm, rank, number in norms:
        if not math.isfinite(norm):
            message = f"The gradient's norm was {norm} on rank {rank} at step {number}."
            return finding("failed", message, observed=norm, limit="finite", ranks=[rank])
    largest = max(norm for norm, _, _ in norms)
    if not largest:
        ensure_advantage(case)
        message = "Every gradient was zero or absent."
        return finding("failed", message, observed=0, limit="above 0", ranks=case.ranks())
    return finding(
        "passed", f"Every gradient was finite; the largest norm was {largest:.3g}.", observed=largest
    )
