"""Did every part of the adapter train, alike on all ranks, and get saved?"""

import math

from acceptance.checks.case_facts import CaseFacts
from acceptance.checks.declaration import check
from acceptance.checks.findings import NotRunError, exceeds, finding, listing
from acceptance.checks.optimizer import rule_mismatches
from acceptance.checks.reads import Read
from acceptance.checks.tolerances import UPDATE_ERROR
from acceptance.contracts.expected import Unknown
from acceptance.contracts.rank import Idle
from acceptance.contracts.verdict import CheckResult

# An unrouted expert cannot change the loss at all, beyond the noise between two identical passes.
_NOISE_FACTOR = 10
_LEAST_INFLUENCE = {"fp32": 1e-6, "fp16": 1e-4, "bf16": 1e-3}
_LEAST_UPDATE = 0.05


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
        return finding("failed", message, ranks=[0])
    place = ", ".join(saved[0].files) + (f", in {saved[0].folder}" if saved[0].folder else "")
    return finding("passed", f"All {total} trained tensors are in {place}.", observed=total)


def _judge_idle(
    case: CaseFacts, idle: dict[int, Idle], never: str, always: str, *, reached_only: bool = False
) -> CheckResult:
    """With `reached_only`, tensors on which the loss does not depend are excused like unrouted experts."""
    coverage = case.each("coverage", lambda facts: facts.coverage)
    what = "trained tensors" if case.expected.weights else "adapter tensors"
    for rank, facts in idle.items():
        concerned = [other for other in idle if idle[other].tensors == facts.tensors]
        limit = max(_NOISE_FACTOR * facts.noise, _LEAST_INFLUENCE[case.precision])
        unreached = reached_only and facts.all_disturbed and not exceeds(facts.influence, limit)
        if facts.tensors.count and (not unreached or facts.tensors.count == coverage[rank].units):
            message = (
                f"{facts.tensors.count} of {coverage[rank].units} {what} {never}: {listing(facts.tensors)}."
            )
            return finding("failed", message, observed=facts.tensors.count, limit=0, ranks=concerned)
        if facts.experts.count and exceeds(facts.influence, limit):
            message = (
                f"{facts.experts.count} expert tensor(s) {never}, though tokens are routed to them "
                f"(disturbing them changes the loss): {listing(facts.experts)}."
            )
            return finding("failed", message, observed=facts.influence, limit=limit, ranks=[rank])
    if not coverage[0].units:
        return finding("failed", "'unused' leaves no adapter tensor to judge.", observed=0, limit="above 0")
    excused = {"of unrouted experts": idle[0].experts.count, "declared unused": coverage[0].unused}
    excused["that the step did not reach"] = idle[0].tensors.count
    aside = "".join(f", but for {count} {why}" for why, count in excused.items() if count)
    return finding("passed", f"All {coverage[0].units} {what} {always}{aside}.", observed=0, limit=0)


@check("grad.coverage", "standard", "coverage")
def grad_coverage(case: CaseFacts) -> CheckResult:
    idle = case.each("coverage", lambda facts: facts.coverage.no_gradient if facts.coverage else None)
    return _judge_idle(case, idle, "never had a nonzero gradient", "had a nonzero gradient")


def _unlike_adam(case: CaseFacts) -> CheckResult | None:
    for rank, facts in case.each("coverage", lambda facts: facts.coverage).items():
        for update in facts.updates if case.run.format > 2 or case.expected.plain_adam else ():
            if exceeds(update.error, UPDATE_ERROR):
                message = (
                    f"Step {update.step} did not change {update.name} as AdamW does with its group's "
                    "learning rate, betas, epsilon and weight decay."
                )
                return finding("failed", message, observed=update.error, limit=UPDATE_ERROR, ranks=[rank])
    return None


@check(
    "adapter.moved",
    "smoke",
    "coverage",
    "steps",
    "steps.update_norm",
    Read("setup.groups", since=3),
    applies="learns",
    waivable=True,
    since=2,
    earlier_depth="standard",
)
def adapter_moved(case: CaseFacts) -> CheckResult:
    for rank, setup in case.setups.items():
        for what, observed, planned in rule_mismatches(case.told.optimizer, setup.groups or []):
            message = f"In the optimizer, {what} was {observed}, planned {planned}."
            return finding("failed", message, observed=str(observed), limit=str(planned), ranks=[rank])
    idle = case.each("coverage", lambda facts: facts.coverage.unmoved if facts.coverage else None)
    first, *later = case.ranks()[0].steps
    warms_up = case.expected.warms_up
    if not (later or first.learning_rate) and (
        first.initial_rate if isinstance(warms_up, Unknown) else warms_up
    ):
        return finding("not-applicable", "The only step is the first of a warm-up, at a learning rate of 0.")
    result = _judge_idle(case, idle, "never changed", "changed", reached_only=bool(first.learning_rate))
    if result.status != "passed":
        return result
    for rank, facts in case.ranks().items():
        peak = max(step.learning_rate for step in facts.steps)
        for step in facts.steps:
            # At the very end of a schedule, an update can be lost to rounding.
            has_gradient = (
                step.grad_norm or case.expected.task
            )  # Under some objectives, a step may have none.
            if step.learning_rate > 0.01 * peak and has_gradient and not step.update_norm:
                message = f"Step {step.number} changed nothing, at a learning rate of {step.learning_rate:g}."
                return finding("failed", message, observed=0, limit="above 0", ranks=[rank])
        first = facts.steps[0]
        # Adam's first update moves each element that has a gradient by the learning rate.
        rate = min(first.rates or [first.learning_rate])
        if case.expected.adam and (expected := rate * math.sqrt(first.nonzero_gradients)):
            share = (first.update_norm or 0) / expected
            if exceeds(_LEAST_UPDATE, share):
                message = (
                    f"The first update was {share:.2g} times the size that AdamW makes at its learning rate."
                )
                return finding("failed", message, observed=share, limit=_LEAST_UPDATE, ranks=[rank])
    return _unlike_adam(case) or result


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
