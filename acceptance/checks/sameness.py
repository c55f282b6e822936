"""Does the case train as a release does, or as an equivalent case does? That takes no formula."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from acceptance.checks.beyond_formulas import beyond_formulas
from acceptance.checks.case_facts import CaseFacts
from acceptance.checks.declaration import check
from acceptance.checks.findings import NotRunError, finding
from acceptance.checks.last_release import has_versions, mended_check, why_unfit
from acceptance.checks.pairing import TOLERANCE, Pair, UnrepeatableError, described
from acceptance.checks.parting import Gap
from acceptance.checks.traces import relative, trace_of
from acceptance.contracts.comparing import versions_of
from acceptance.contracts.verdict import CheckResult, Comparison, StatedChange

_RUN_AGAIN = "Run the case again."


def _failure(pair: Pair, gap: Gap, advice: str) -> CheckResult:
    message = f"Training parts from that of {pair.name} {described(gap)}. {advice}"
    if not gap.limit:
        return finding("failed", message)
    return finding("failed", message, observed=gap.distance, limit=gap.limit)


def _pass(pair: Pair, aside: str = "") -> CheckResult:
    measured = (gap for gap in pair.outcome.gaps if gap.limit and not gap.is_beyond)
    worst = max(measured, key=lambda gap: relative(gap.distance, gap.limit), default=None)
    message = f"{pair.agreement()}{aside}"
    if worst is None:
        return finding("passed", message)
    return finding("passed", message, observed=worst.distance, limit=worst.limit)


def _ensure_same_inputs(case: CaseFacts, reference: CaseFacts, name: str) -> None:
    models = {plan.model and plan.model.revision for plan in (case.plan, reference.plan)}
    if len(models) > 1 or case.plan.data.sha256 != reference.plan.data.sha256:
        raise NotRunError(f"The evidence of {name} is of other model files or rows. {_RUN_AGAIN}")


# With a release.


def why_no_release(case: CaseFacts) -> str | None:
    """Why the case is not to be compared with one."""
    policy = case.policy
    if policy.forbids_releases:
        return "The case has 'same-as: none'."
    if policy.names_a_release or case.plan.settings.baseline:
        return None
    if policy.same_as:
        return "The case names no release under 'same-as'."
    if not case.format.records("trace"):
        return "The release that made this evidence did not have the check."
    if not beyond_formulas(case):
        return "Formulas judge the model, the loss, the gradient and the update."
    return None


def release_pair(case: CaseFacts) -> Pair:
    release = case.baseline
    if release is None:
        raise NotRunError(f"There is no evidence of the last release from this run. {_RUN_AGAIN}")
    if versions_of(case.policy.pins) != versions_of(case.plan.policy.pins):
        raise NotRunError(f"The run compared with another release than the config names. {_RUN_AGAIN}")
    return Pair("same.release", case, release, release.releases)


def is_changed_since(release: CaseFacts, case: CaseFacts) -> bool:
    return case.policy.changed is not None and has_versions(release, case.policy.changed.since)


def line_to_paste(release: CaseFacts) -> str:
    wheels = release.run.wheels_of(release.plan.environment)
    pins = [f"{wheel.name}=={wheel.version}" for wheel in wheels]
    since = pins[0] if len(pins) == 1 else f"[{', '.join(pins)}]"
    return f'changed: {{since: {since}, reason: "WHY"}}'


def _accepted(pair: Pair, difference: str) -> CheckResult:
    assert pair.case.policy.changed
    return finding("waived", f"Changed since {pair.name}: {pair.case.policy.changed.reason} ({difference})")


def _other_dependencies(pair: Pair) -> str:
    name = pair.case.plan.name
    ours = versions_of(pair.case.run.pins_of(name))
    theirs = versions_of(pair.reference.run.pins_of(name))
    others = [f"{key} {version}" for key, version in theirs.items() if ours.get(key, version) != version]
    return f" That release needs other dependencies: {', '.join(others)}." if others else ""


def _unfit(pair: Pair) -> CheckResult | None:
    try:
        unfit = why_unfit(pair.reference)
    except NotRunError as error:
        cure = "To do without it, set 'same-as: none'."
        raise NotRunError(f"The last release could not be run: {error} {cure}") from None
    if not unfit:
        return None
    if is_changed_since(pair.reference, pair.case):
        return _accepted(pair, f"It {unfit}.")
    return finding("not-applicable", f"The last release ({pair.name}) {unfit}.")


def _without_a_release(case: CaseFacts, lack: str) -> CheckResult:
    then, now = case.plan.policy, case.policy
    is_newly_named = now.names_a_release and not (then.names_a_release or case.plan.settings.baseline)
    if is_newly_named or versions_of(now.pins) != versions_of(then.pins):
        raise NotRunError(f"The run did not look for the release that the config names. {_RUN_AGAIN}")
    return finding("not-applicable", lack)


@check("same.release", "smoke", tolerance=TOLERANCE, waivable=True)
def same_release(case: CaseFacts) -> CheckResult:
    if lack := case.plan.no_baseline:
        return _without_a_release(case, lack)
    if reason := why_no_release(case):
        return finding("not-applicable", reason)
    trace_of(case)  # A candidate that did not train has nothing to compare, whatever the release did.
    pair = release_pair(case)
    if result := _unfit(pair):
        return result
    _ensure_same_inputs(case, pair.reference, pair.name)
    if first := pair.at_first_sight.parting:
        if is_changed_since(pair.reference, case):
            return _accepted(pair, f"The two part {described(first)}.")
        if mended := mended_check(pair.reference, case, first.stage):
            message = f"The last release ({pair.name}) fails {mended}, which the candidate passes."
            return finding("not-applicable", f"{message} So the two may differ.")
    advice = f"If that is meant, add this to the case: {line_to_paste(pair.reference)}"
    if gap := pair.parting:
        return _failure(pair, gap, f"{_other_dependencies(pair)} {advice}".lstrip())
    if not pair.has_compared_a_gradient:
        cause = (
            "In 16 bits, rounding can do that to rollouts: use fp32." if pair.ours.samples else "Seed them."
        )
        raise NotRunError(f"The batches part from those of {pair.name} before any gradient. {cause} {advice}")
    return _pass(pair, _other_dependencies(pair))


def wants_release(case: CaseFacts) -> bool:
    """Whether the check would read a release's side, now that the candidates have trained."""
    if not (case.started and case.applies("same.release")) or case.plan.no_baseline or why_no_release(case):
        return False
    try:
        trace_of(case)
    except NotRunError:
        return False
    return True


def _parts_at_first_sight(pair_of: Callable[[], Pair]) -> bool:
    try:
        return pair_of().at_first_sight.parting is not None
    except NotRunError:
        return False


def release_to_repeat(case: CaseFacts) -> bool:
    """Whether the two differ, so that the release must show that it trains the same way twice."""
    if not (case.baseline and wants_release(case)) or is_changed_since(case.baseline, case):
        return False
    return _parts_at_first_sight(partial(release_pair, case))


def is_unrepeatable(case: CaseFacts) -> bool:
    """Whether the release has trained in two ways."""
    try:
        if release_to_repeat(case):
            release_pair(case).with_repeat()
    except NotRunError as error:
        return isinstance(error, UnrepeatableError)
    return False


def stated_change(case: CaseFacts, result: CheckResult) -> StatedChange | None:
    """`result` is that of same.release."""
    changed = case.policy.changed
    if changed is None:
        return None
    stated = StatedChange(since=changed.since, reason=changed.reason, effect="unused")
    if result.status == "waived":
        stated.effect = "accepted"
    elif case.baseline and case.baseline.releases and not is_changed_since(case.baseline, case):
        stated.effect = "lapsed"
    return stated


# With other cases.


def twin_pair(case: CaseFacts, name: str) -> Pair:
    twin = case.twins.get(name)
    if twin is None or not twin.started:
        why = (twin and twin.trouble) or _RUN_AGAIN
        raise NotRunError(f"Case {name} was not run beside this one. {why}")
    _ensure_same_inputs(case, twin, f"case {name}")
    if case.releases != twin.releases:
        raise NotRunError(f"Case {name} has {twin.releases}, and this one {case.releases}. Install the same.")
    return Pair("same.case", case, twin, f"case {name}")


def twins_to_repeat(case: CaseFacts) -> list[str]:
    names = case.policy.twins if case.started else ()
    return [name for name in names if _parts_at_first_sight(partial(twin_pair, case, name))]


def _draws_other_masks(pair: Pair) -> bool:
    """Whether there is dropout, which falls differently in other micro-batches."""
    sides = (pair.case, pair.reference)
    ours, theirs = ([facts.steps[0].batch_sizes for facts in side.ranks().values()] for side in sides)
    model, lora = pair.reference.plan.model, pair.reference.setups[0].lora
    has_dropout = bool(model and model.has_dropout) or bool(lora and any(lora.dropouts))
    return has_dropout and ours != theirs


def _against_twin(case: CaseFacts, name: str) -> CheckResult:
    pair = twin_pair(case, name)
    gap = pair.parting
    has_known_order = case.expected.deals_rows_in_order and pair.reference.expected.deals_rows_in_order
    has_other_rows = (
        (gap.stage == "batches" and not has_known_order) if gap else not pair.has_compared_a_gradient
    )
    if has_other_rows:
        step = gap.step if gap else pair.steps_compared + 1
        raise NotRunError(
            f"Step {step} has other rows than in {pair.name}, so the two cannot be compared. Have both take "
            "their rows from one seeded order, and with packing, let one step hold all of them."
        )
    if gap and gap.stage in ("loss", "gradient") and _draws_other_masks(pair):
        raise NotRunError(
            f"The model or the adapter has dropout, which falls differently in the micro-batches of "
            f"{pair.name}, so the two cannot be compared. Set it to 0, or split both alike."
        )
    if gap:
        return _failure(pair, gap, "The two cases' settings must not change what is trained.")
    return _pass(pair)


@check("same.case", "smoke", applies="has_twins", tolerance=TOLERANCE, waivable=True)
def same_case(case: CaseFacts) -> CheckResult:
    results = []
    open_questions = []
    for name in case.policy.twins:
        try:
            results.append(_against_twin(case, name))
        except NotRunError as error:
            open_questions.append(error)
    for result in (result for result in results if result.status == "failed"):
        return result
    if open_questions:
        raise open_questions[0]
    return results[0].model_copy(update={"message": " ".join(result.message for result in results)})


def comparisons_of(case: CaseFacts) -> Iterator[Comparison]:
    """The distances behind both checks, for the report."""
    pairs = []
    if case.started and case.baseline and not why_no_release(case):
        with suppress(NotRunError):
            pairs.append(release_pair(case))
    for name in case.policy.twins:
        with suppress(NotRunError):
            pairs.append(twin_pair(case, name))
    for pair in pairs:
        with suppress(NotRunError, ArithmeticError, LookupError, ValueError):  # The check reports it.
            gap = pair.at_first_sight.parting
            with suppress(NotRunError):
                gap = pair.parting
            yield pair.as_comparison(gap)
