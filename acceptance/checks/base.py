"""Is the frozen model the one in the files, before and after?"""

from acceptance.checks.case_facts import CaseFacts
from acceptance.checks.declaration import check
from acceptance.checks.findings import NotRunError, exceeds, finding, listing
from acceptance.checks.reads import Read
from acceptance.checks.tolerances import LEAST_SHARE
from acceptance.contracts.verdict import CheckResult
from acceptance.probe.naming import unfold


@check("base.loaded", "standard", "base", applies="given_model unquantised base_as_stored")
def base_loaded(case: CaseFacts) -> CheckResult:
    bases = case.each("base", lambda facts: facts.base)
    what = "tensor" if case.setups[0].weights else "frozen tensor"
    wrong = {rank: base.different for rank, base in bases.items() if base.different.count}
    for names in wrong.values():
        message = f"{names.count} {what}(s) differ from the model's files: {listing(names)}."
        return finding("failed", message, observed=names.count, limit=0, ranks=wrong)
    base = bases[0]
    comparable = base.tensors - (base.incomparable or 0) - base.changed.count
    if not base.compared or (base.compared < LEAST_SHARE * comparable and not case.is_rearranged):
        raise NotRunError(
            f"Only {base.compared} of {base.tensors} {what}s could be found in the model's files by their "
            f"names. Among the others: {listing(base.unmatched)}."
        )
    sampled = ", in samples" if base.sampled else ""
    aside = f" Not in the files by name: {listing(base.unmatched)}." if base.unmatched.count else ""
    aside += f" {base.rewritten} do so with the initial adapter added." if base.rewritten else ""
    message = f"{base.compared} of {base.tensors} {what}s match the model's files{sampled}.{aside}"
    return finding("passed", message, observed=0, limit=0)


@check("base.frozen", "standard", "base")
def base_frozen(case: CaseFacts) -> CheckResult:
    bases = case.each("base", lambda facts: facts.base)
    wrong = {rank: base for rank, base in bases.items() if base.changed.count or base.trained.count}
    for base in wrong.values():
        names, what = (base.trained, "were trained") if base.trained.count else (base.changed, "changed")
        message = f"{names.count} tensor(s) of the base model {what}: {listing(names)}."
        return finding("failed", message, observed=names.count, limit=0, ranks=wrong)
    weights = case.setups[0].weights
    if weights and not weights.frozen and (case.expected.weights or case.expected.may_train_everything):
        return finding("not-applicable", "The case trains all of the model's weights.")
    if not bases[0].tensors:
        return finding("failed", "The model has no frozen tensor.", observed=0, limit="above 0", ranks=bases)
    count = len(list(unfold(weights.frozen))) if weights else bases[0].tensors
    return finding("passed", f"None of {count} frozen tensors changed.", observed=0, limit=0)


def _crossing(case: CaseFacts, limit: float) -> CheckResult | None:
    isolates = case.with_reported.supervision and case.with_reported.supervision.isolates
    for rank, facts in case.ranks().items() if isolates else ():
        if {*facts.errors, *facts.unmeasured} & {"rows", "crossing"}:
            case.each("crossing" if facts.rows else "rows", lambda _facts: None)
        rows = facts.rows if case.format.records("crossing") and case.expected.whole_sequences else None
        if facts.crossing is None and rows and sum(map(len, rows.batches)) > rows.sequences:
            raise NotRunError("Rows were packed, and no border between two of them could be found.")
        if facts.crossing is not None and exceeds(facts.crossing, limit):
            message = "Changing one packed row changed the logits of the next: rows can see each other."
            return finding("failed", message, observed=facts.crossing, limit=limit, ranks=[rank])
    return None


_PACKED = (Read("rows", when="supervision"), Read("crossing", when="supervision", nullable=True))


@check(
    "model.causal",
    "standard",
    "causal_error",
    *_PACKED,
    applies="decodes",
    tolerance=(1e-4, 5e-3, 3e-2),
)
def model_causal(case: CaseFacts) -> CheckResult:
    limit, group = case.tolerance("model.causal"), case.plan.settings.sequence_parallel
    # In a sequence-parallel group, later ranks rightly see the tokens that earlier ones hold.
    errors = {
        r: e for r, e in case.each("causal_error", lambda facts: facts.causal_error).items() if r % group == 0
    }
    wrong = {rank: error for rank, error in errors.items() if exceeds(error, limit)}
    for error in wrong.values():
        message = "Changing later tokens changed earlier logits: the model can see the answer."
        if not case.expected.given_model:
            message += " If it is not meant to predict next tokens, state what it predicts under 'head'."
        return finding("failed", message, observed=error, limit=limit, ranks=wrong)
    return _crossing(case, limit) or finding(
        "passed", "Later tokens do not affect earlier logits.", observed=max(errors.values()), limit=limit
    )
