"""Did every part of the adapter train, alike on all ranks, and get saved?"""

import math

from acceptance.checks.case_facts import CaseFacts
from acceptance.checks.declaration import check
from acceptance.checks.findings import NotRunError, exceeds, finding, listing
from acceptance.checks.optimizer import rule_mismatches
from acceptance.checks.rollouts import ensure_advantage
from acceptance.checks.tolerances import LEAST_SHARE, SGD_DISTANCE, UPDATE_ERROR
from acceptance.contracts.expected import Unknown
from acceptance.contracts.rank import Idle
from acceptance.contracts.verdict import CheckResult
from acceptance.probe.naming import unfold

# An unrouted expert cannot change the loss at all, beyond the noise between two identical passes.
_NOISE_FACTOR = 10
_LEAST_INFLUENCE = {"fp32": 1e-6, "fp16": 1e-4, "bf16": 1e-3}
_LEAST_UPDATE = 0.05
_ALL_UPDATES = "updates of every AdamW group"


@check("adapter.saved", "smoke", "saved")
def adapter_saved(case: CaseFacts) -> CheckResult:
    saved = case.each("saved", lambda facts: facts.saved)
    for rank, facts in saved.items():
        for names, what in (
            (facts.missing, "not saved under a key that loads"),
            (facts.misshapen, "saved in another shape"),
            (facts.different, "saved with other values than they were trained to"),
        ):
            if names.count:
                files = ", ".join(facts.files) or "none"
                message = (
                    f"{names.count} trained tensor(s) were {what}: {listing(names)}. "
                    f"Files with tensors: {files}."
                )
                return finding("failed", message, observed=names.count, limit=0, ranks=[rank])
    total = sum(facts.compared for facts in saved.values())
    if not total:
        return finding(
            "failed", "The optimizer holds no adapter tensor.", observed=0, limit="above 0", ranks=saved
        )
    if case.expected.saves_peft and not saved[0].has_config:
        message = "adapter_config.json was not saved, so peft cannot load the adapter."
        if case.setups[0].weights:
            message = "config.json was not saved, so transformers cannot load the model."
        if case.plan.settings.script:
            message += " If the script saves in a form of its own, leave 'peft' out of 'offers'."
        return finding("failed", message, ranks=[0])
    place = ", ".join(saved[0].files) + (f", in {saved[0].folder}" if saved[0].folder else "")
    if not (uncompared := saved[0].uncompared):
        return finding("passed", f"All {total} trained tensors are in {place}.", observed=total)
    compared = saved[0].compared - (0 if case.setups[0].weights else uncompared)
    message = f"{compared} of {compared + uncompared} trained tensors were found by name in {place}."
    if (
        case.setups[0].weights
        and compared < LEAST_SHARE * (compared + uncompared)
        and not case.is_rearranged
        and case.expected.saves_peft
    ):
        raise NotRunError(f"Only {message}")
    return finding("passed", message, observed=total)


def _judge_idle(
    case: CaseFacts, idle: dict[int, Idle], never: str, always: str, rounded: int = 0, rounded_away: int = 0
) -> CheckResult:
    ensure_advantage(case)
    coverage = case.each("coverage", lambda facts: facts.coverage)
    what = "trained tensors" if case.expected.weights else "adapter tensors"
    for rank, facts in idle.items():
        concerned = [other for other in idle if idle[other].tensors == facts.tensors]
        limit = max(_NOISE_FACTOR * facts.noise, _LEAST_INFLUENCE[case.precision])
        if facts.tensors.count > rounded:
            message = (
                f"{facts.tensors.count} of {coverage[rank].units} {what} {never}: {listing(facts.tensors)}."
            )
            may_wait = facts.all_disturbed and not exceeds(facts.influence, limit)
            if may_wait and facts.tensors.count < coverage[rank].units:
                raise NotRunError(f"{message} This evidence cannot tell whether that is right. Run again.")
            return finding("failed", message, observed=facts.tensors.count, limit=0, ranks=concerned)
        if facts.experts.count and exceeds(facts.influence, limit):
            message = (
                f"{facts.experts.count} expert tensor(s) {never}, though tokens are routed to them "
                f"(disturbing them changes the loss): {listing(facts.experts)}."
            )
            return finding("failed", message, observed=facts.influence, limit=limit, ranks=[rank])
    if not coverage[0].units:
        raise NotRunError("'unused' leaves no adapter tensor to judge. List fewer there.")
    first = coverage[0]
    rounded += rounded_away
    routed = first.units - idle[0].experts.count - rounded
    declared = first.unused if case.plan.settings.unused else 0
    left_out = {
        "of unrouted experts": idle[0].experts.count,
        "declared unused": declared,
        "that text does not reach": first.unused - declared + (first.unreached or 0),
        "that wait for a second update": first.waiting or 0,
        "whose update is below rounding": rounded,
    }
    aside = " and ".join(f"{count} {why}" for why, count in left_out.items() if count)
    if not aside:
        return finding("passed", f"All {first.units} {what} {always}.", observed=0, limit=0)
    message = f"{routed} of {routed + sum(left_out.values())} {what} {always}: all but {aside}."
    return finding("passed", message, observed=0, limit=0)


@check("grad.coverage", "standard", "coverage")
def grad_coverage(case: CaseFacts) -> CheckResult:
    idle = case.each("coverage", lambda facts: facts.coverage.no_gradient if facts.coverage else None)
    return _judge_idle(case, idle, "never had a nonzero gradient", "had a nonzero gradient")


def _lost_to_rounding(case: CaseFacts, idle: dict[int, Idle]) -> int:
    """How many A matrices stood still because SGD's steps were too small for them.

    A's gradient is proportional to B, which starts at zero. So A moves by about the square of what B does.
    This is for evidence in which SGD's updates were not redone.
    """
    first, still, setup = case.ranks()[0], idle[0].tensors, case.setups[0]
    if first.coverage and first.coverage.rounded_away is not None:
        return 0
    roles = case.roles(setup)
    if not still.count or not all(roles.has(name, "lora-a") for name in still.first):
        return 0
    distance = sum(step.learning_rate * step.grad_norm for step in first.steps)
    if case.with_reported.optimizer.name != "sgd" or exceeds(distance, SGD_DISTANCE):
        return 0
    if not setup.placement or setup.placement.started or grad_coverage(case).status != "passed":
        return 0
    if any(other.tensors != still for other in idle.values()):
        return 0
    matrices = roles.count("lora-a", {name for group in setup.groups or () for name in unfold(group.tensors)})
    if still.count > len(still.first) or matrices - still.count < LEAST_SHARE * matrices:
        raise NotRunError(
            f"{still.count} adapter tensors never changed: {listing(still)}. SGD's updates of A matrices may "
            "be below rounding at this learning rate. Raise 'learning_rate'."
        )
    return still.count


def _rounded_away(case: CaseFacts) -> int:
    """Returns how many tensors stood still, as their optimizer's formula says that they must."""
    coverage = case.each("coverage", lambda facts: facts.coverage)[0]
    count = coverage.rounded_away or 0
    if count > LEAST_SHARE * coverage.units:
        raise NotRunError(f"The updates of {count} tensors are below rounding. Raise 'learning_rate'.")
    return count


def _ensure_updates_redone(case: CaseFacts) -> None:
    """A case that plans AdamW in fp32 gets its updates redone, whatever the wheel makes of it."""
    if not case.format.records(_ALL_UPDATES) or not case.expected.adam or case.precision != "fp32":
        return
    first = case.ranks()[0]
    in_tree = first.setup and first.setup.adapter_tensors > first.setup.external_tensors
    if in_tree and first.coverage and not first.coverage.updates:
        raise NotRunError(
            "No update could be redone: the case plans AdamW on fp32 tensors, and the optimizer has no such "
            "group."
        )


def _unlike_its_formula(case: CaseFacts) -> CheckResult | None:
    _ensure_updates_redone(case)
    for rank, facts in case.each("coverage", lambda facts: facts.coverage).items():
        for update in (
            facts.updates if case.format.records(_ALL_UPDATES) or case.expected.is_usual_adam else ()
        ):
            if exceeds(update.error, UPDATE_ERROR):
                message = (
                    f"Step {update.step} did not change {update.name} as {update.rule or 'AdamW'} does "
                    "with its group's learning rate and other settings."
                )
                return finding("failed", message, observed=update.error, limit=UPDATE_ERROR, ranks=[rank])
    return None


def _too_small_update(case: CaseFacts) -> CheckResult | None:
    for rank, facts in case.ranks().items():
        peak = max(step.learning_rate for step in facts.steps)
        for step in facts.steps:
            # Under some objectives a step may have no gradient.
            has_gradient = step.grad_norm or case.expected.has_positive_loss
            # At the very end of a schedule, an update can be lost to rounding.
            if step.learning_rate > 0.01 * peak and has_gradient and not step.update_norm:
                message = f"Step {step.number} changed nothing, at a learning rate of {step.learning_rate:g}."
                return finding("failed", message, observed=0, limit="above 0", ranks=[rank])
        first = facts.steps[0]
        # Adam's first update moves each element that has a gradient by the learning rate.
        due = min(first.rates or [first.learning_rate]) * math.sqrt(first.nonzero_gradients)
        if case.expected.adam and due:
            share = (first.update_norm or 0) / due
            if exceeds(_LEAST_UPDATE, share):
                message = (
                    f"The first update was {share:.2g} times the size that AdamW makes at its learning rate."
                )
                return finding("failed", message, observed=share, limit=_LEAST_UPDATE, ranks=[rank])
    return None


@check(
    "adapter.moved",
    "smoke",
    "coverage",
    "steps",
    "steps.update_norm",
    "setup.groups",
    applies="learns",
    waivable=True,
)
def adapter_moved(case: CaseFacts) -> CheckResult:
    for rank, setup in case.setups.items():
        for what, observed, planned in rule_mismatches(
            case.with_reported.optimizer, setup.groups or [], case.roles(setup)
        ):
            message = f"In the optimizer, {what} was {observed}, planned {planned}."
            return finding("failed", message, observed=str(observed), limit=str(planned), ranks=[rank])
    idle = case.each("coverage", lambda facts: facts.coverage.unmoved if facts.coverage else None)
    first, *later = case.ranks()[0].steps
    warms_up = case.expected.warms_up
    if not (later or first.learning_rate):
        reason = "The only step is the first of a warm-up, at a learning rate of 0."
        if warms_up:
            return finding("not-applicable", reason)
        if isinstance(warms_up, Unknown) and first.initial_rate:
            # The case does not say so, so all that such a step can show is still asked of it.
            result = grad_coverage(case)
            return result.model_copy(update={"message": f"{reason} {result.message}"})
    result = _judge_idle(
        case, idle, "never changed", "changed", _lost_to_rounding(case, idle), _rounded_away(case)
    )
    if result.status != "passed":
        return result
    return _too_small_update(case) or _unlike_its_formula(case) or result


@check("ranks.in-sync", "standard", "sync", "base", "steps.replicated_digest", applies="several_ranks")
def ranks_in_sync(case: CaseFacts) -> CheckResult:
    ranks, final = case.ranks(), case.each("sync", lambda facts: facts.sync)
    for rank, facts in ranks.items():
        if not final[rank].layers:
            raise NotRunError(f"Rank {rank}'s evidence has no digest of the adapter. Run again.")
        layers = [
            layer for layer, digest in final[0].layers.items() if final[rank].layers.get(layer) != digest
        ]
        pairs = zip(ranks[0].steps, facts.steps, strict=False)
        parted = next((a.number for a, b in pairs if a.replicated_digest != b.replicated_digest), None)
        if parted or layers:
            when = f"after step {parted}" if parted else "at the end"
            where = f" At the end {len(layers)} layer(s) differ, such as {layers[0]}." if layers else ""
            what = "weights" if case.expected.weights else "adapters"
            message = f"Ranks 0 and {rank} held different {what} {when}.{where}"
            return finding("failed", message, observed="different", limit="identical", ranks=[0, rank])
    bases = case.each("base", lambda facts: facts.base)
    if others := [rank for rank, base in bases.items() if base.digest != bases[0].digest]:
        message = f"Ranks 0 and {others[0]} hold different frozen weights."
        return finding("failed", message, observed="different", limit="identical", ranks=[0, *others])
    return finding("passed", f"Replicated tensors were identical on all {len(ranks)} ranks after every step.")
