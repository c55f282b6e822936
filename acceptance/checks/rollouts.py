"""Was the policy trained on its own completions, in whole groups, and on nothing else?"""

from acceptance.checks.case_facts import CaseFacts
from acceptance.checks.declaration import check
from acceptance.checks.findings import NotRunError, exceeds, finding, listing, severity
from acceptance.contracts.rank import Rollouts
from acceptance.contracts.verdict import CheckResult

_FINDINGS = {
    "not_sampled": "The tokens that were trained on are not a prompt with the completion sampled for it",
    "unrecognised": "Prompts hold no row of the data",
    "misrendered": "Prompts are not the template's, with its generation prompt",
    "learnt_prompts": "Prompt tokens are learnt",
    "wrong_groups": "Prompts do not have their number of completions",
    "wrong_lengths": "Completions are not cut off at max_completion_length",
    "learnt_beyond_the_end": "Tokens after a completion's end are learnt",
    "learnt_truncated": "Truncated completions are learnt, though they are to be masked",
    "hidden_text": "The attention mask hides text",
    "attended_padding": "The attention mask does not hide the padding from the text",
    "wrong_repeats": "Completions are not trained on once for each iteration",
    "repeated_prompts": "Prompts came round again before the others had been used",
}
_NO_ADVANTAGE = (
    "All advantages were zero, so the run proves nothing: in each group the completions got the same reward, "
    "or were masked. Use a reward that tells this model's completions apart, such as the built-in one."
)


def rollouts_of(case: CaseFacts) -> dict[int, Rollouts]:
    return case.each("rollouts", lambda facts: facts.rollouts)


def ensure_advantage(case: CaseFacts) -> None:
    """Without one, a healthy trainer has no gradient either."""
    if case.plan.settings.trains_on_rollouts and not rollouts_of(case)[0].steps_with_advantage:
        raise NotRunError(_NO_ADVANTAGE)


@check("data.rollouts", "smoke", "rollouts", tolerance=(5e-3, 5e-2, 0.1), waivable=True, for_rollouts=True)
def data_rollouts(case: CaseFacts) -> CheckResult:
    rollouts = rollouts_of(case)
    for kind, what in _FINDINGS.items():
        wrong = {rank: facts.found[kind] for rank, facts in rollouts.items() if facts.found[kind].count}
        for names in wrong.values():
            return finding("failed", f"{what}: {listing(names)}.", observed=names.count, limit=0, ranks=wrong)
    limit = case.tolerance("data.rollouts")
    errors = {rank: one.sampling_error for rank, one in rollouts.items() if one.sampling_error is not None}
    worst = max(errors.values(), key=severity, default=None)
    if worst is not None and exceeds(worst, limit):
        message = (
            "Completions were sampled with other probabilities than the policy gives them at the case's "
            "temperature. If the script samples at another, state it as args.temperature."
        )
        ranks = (rank for rank, error in errors.items() if exceeds(error, limit))
        return finding("failed", message, observed=worst, limit=limit, ranks=ranks)
    first = rollouts[0]
    if not first.groups:
        raise NotRunError("No round of sampling was trained on whole. Train for more steps.")
    ensure_advantage(case)
    source = "the sampled ones" if first.saw_sampling else "from a sampler that was not seen"
    message = (
        f"{first.completions} completions in {first.groups} group(s) are {source}, and no prompt is learnt."
    )
    return finding("passed", message, observed=worst, limit=None if worst is None else limit)
