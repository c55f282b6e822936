"""Is the evaluation loss that of the held-out rows?"""

from acceptance.checks.case_facts import CaseFacts
from acceptance.checks.declaration import check
from acceptance.checks.findings import NotRunError, exceeds, finding, severity
from acceptance.checks.gradients import ensure_known_loss, loss_gap
from acceptance.checks.reads import Read
from acceptance.contracts.verdict import CheckResult


def _trained_on(case: CaseFacts) -> CheckResult | None:
    """A row that the data repeats may have a copy on each side."""
    rows = case.each("rows", lambda facts: facts.rows)
    readings = [facts.reading for facts in rows.values() if facts.reading]
    trained = {row for facts in rows.values() for batch in facts.batches for row in batch}
    repeated = {row for facts in rows.values() for row in facts.alike}
    both = sorted({row for reading in readings for row in reading.evaluated} & trained - repeated)
    leaked = [f"row {row + 1}" for row in both]
    leaked += [name for reading in readings for name in reading.found["held_out"].first]
    unseen = [set(reading.unevaluated or ()) for reading in readings]
    if not leaked and case.expected.evaluates_holdout and (lost := sorted(set.intersection(*unseen))):
        message = f"{len(lost)} held-out row(s) were never evaluated, such as row {lost[0] + 1}."
        return finding("failed", message, observed=len(lost), limit=0, ranks=rows)
    if not leaked:
        return None
    message = f"Rows were both evaluated and trained on, such as {leaked[0]}."
    return finding("failed", message, observed=len(leaked), limit=0, ranks=rows)


def _without_evaluations(case: CaseFacts) -> CheckResult:
    first = case.ranks()[0]
    if case.expected.must_evaluate_by > len(first.steps):
        return finding("not-applicable", "The case asks for no evaluation within its steps.")
    if not (first.trainer and first.trainer.steered):
        raise NotRunError(
            "The case asks for an evaluation, and only a transformers Trainer's can be observed."
        )
    return finding("failed", "The case asks for an evaluation, and no evaluation loss was reported.")


@check(
    "eval.replay",
    "standard",
    "evaluations",
    Read("rows", when="supervision"),
    Read("rows.reading", when="supervision"),
    applies="may_evaluate objective whole_sequences",
    tolerance=(1e-4, 2e-3, 1e-2),
)
def eval_replay(case: CaseFacts) -> CheckResult:
    ensure_known_loss(case)
    runs = case.each("evaluations", lambda facts: facts.evaluations)[0]
    first = case.ranks()[0]
    if not runs:
        return _without_evaluations(case)
    if case.expected.supervision and (leak := _trained_on(case)):
        return leak
    if (weights := case.setups[0].weights) and weights.unsampled:
        # Of a large model, only the first and the last weights are kept.
        runs = [run for run in runs if run.losses or run.step in (0, len(first.steps))]
        if not runs:
            return finding(
                "not-applicable",
                "A large model's weights are not kept between its first and last step.",
            )
    limit, gaps = case.tolerance("eval.replay"), []
    for run in runs:
        if not run.losses:
            raise NotRunError("The evidence has an evaluation with no recomputed loss. Run again.")
        if run.sequences < run.due:
            message = f"At step {run.step}, {run.sequences} of {run.due} held-out sequences were evaluated."
            return finding("failed", message, observed=run.sequences, limit=run.due, ranks=case.ranks())
        gaps.append(min((loss_gap(run.reported, loss) for loss in run.losses.values()), key=severity))
        if exceeds(gaps[-1], limit):
            due = "; ".join(f"{loss:.6g} as a mean over {way}" for way, loss in run.losses.items())
            message = f"At step {run.step} the reported evaluation loss is {run.reported:.6g}, and not {due}."
            return finding("failed", message, observed=gaps[-1], limit=limit, ranks=case.ranks())
    apart = ", and none of them was trained on" if case.expected.supervision else ""
    message = f"At {len(runs)} evaluation(s), the reported loss is that of the held-out rows{apart}."
    return finding("passed", message, observed=max(gaps), limit=limit)
