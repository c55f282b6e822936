"""Were the model's inputs and labels those of the rows?"""

import functools

from acceptance.checks.case_facts import CaseFacts
from acceptance.checks.declaration import Judge, check
from acceptance.checks.findings import NotRunError, finding, listing
from acceptance.checks.reads import Read
from acceptance.contracts.expected import Supervision
from acceptance.contracts.rank import Names, Rows
from acceptance.contracts.verdict import CheckResult

_FINDINGS = {
    "misaligned": "Labels are not the tokens that stand in their place",
    "supervised_padding": "Padding is supervised",
    "unsupervised": "Sequences reach the model with nothing supervised",
    "doubled": "A special token stands twice in a row",
    "altered": "Text is lost or altered",
    "supervised_prompts": "Prompts are supervised",
    "supervised_lead_ins": "The end of the prompt is supervised",
    "supervised_history": "Answers before the last are supervised",
    "supervised_unweighted": "Answers of weight 0 are supervised",
    "unterminated": "Answers lack the token that ends them",
    "unsupervised_last_answers": "Answers are not supervised in full",
    "unsupervised_answers": "Answers are not supervised in full",
    "unsupervised_prompts": "Prompts are not supervised, though all is to be",
    "unsupervised_text": "Some of the text is not supervised",
    "unsupervised_endings": "The token that ends an answer is not supervised",
    "hidden_text": "The attention mask hides text",
    "attended_padding": "The attention mask does not hide the padding from the text",
    "misnumbered": "Position ids do not count up through an answer",
    "truncated": "Short rows were cut or altered",
    "overlong": "Sequences are longer than the limit",
    "misrendered": "The tokens are not those of the template",
    "unrecognised": "Sequences hold no row of the data",
    "mislabelled": "Rows reach the model with other classes than they have",
    "unpaired": "Chosen and rejected answers are not those of the same row",
}
_HINTS = {"supervised_prompts": " If that is meant, set 'supervise: all'."}
_SUPERVISED = {"answers": "the answers alone are", "last-answer": "the last answer alone is", "all": "all is"}


def _excused(case: CaseFacts, planned: Supervision, facts: Rows) -> dict[str, bool]:
    cuts_anywhere = planned.splits or (planned.may_cut and not (facts.reading and facts.reading.limit))
    return {
        "supervised_prompts": planned.prompts,
        "supervised_lead_ins": planned.prompts or planned.own_lead_in,
        "supervised_history": not planned.last_answer_only,
        "supervised_unweighted": planned.prompts,
        "unsupervised_answers": planned.last_answer_only,
        "unsupervised_prompts": not planned.prompts,
        "unsupervised_text": not planned.splits,  # Whole rows have findings of their own for it.
        "unterminated": planned.own_template or cuts_anywhere,
        "truncated": cuts_anywhere,
        "overlong": not case.expected.limit,  # A script may prepare its rows without its Trainer.
        **dict.fromkeys(("unsupervised", "altered", "unrecognised"), planned.splits),
    }


def _found(facts: Rows, kind: str) -> Names:
    if kind in ("unpaired", "mislabelled"):
        return getattr(facts.reading, kind, None) or Names()
    if kind == "unsupervised_text":
        return facts.unsupervised_text or Names()
    own: Names | None = getattr(facts, kind, None)
    return own or (facts.reading.found[kind] if facts.reading else Names())


def unless_packed_in_an_unknown_way(judge: Judge) -> Judge:
    """Rows are held to be whole. If they are not, an unknown packing strategy may have split them rightly."""

    @functools.wraps(judge)
    def guarded(case: CaseFacts) -> CheckResult:
        result, supervision = judge(case), case.with_reported.supervision
        if result.status == "failed" and supervision and supervision.unknown_packing:
            raise NotRunError(
                f"{result.message} The packing strategy was {supervision.unknown_packing!r}, which is not "
                "known or not asked for. If it splits rows, state a known one as args.packing_strategy."
            )
        return result

    return guarded


@check(
    "data.labels",
    "standard",
    "rows",
    "rows.reading",
    Read("rows.reading.unpaired", when="preference"),
    Read("rows.reading.mislabelled", when="classifies"),
    applies="supervision",
)
@unless_packed_in_an_unknown_way
def data_labels(case: CaseFacts) -> CheckResult:
    planned, rows = (
        case.with_reported.supervision or Supervision(),
        case.each("rows", lambda facts: facts.rows),
    )
    for kind, what in _FINDINGS.items():
        due = {rank: facts for rank, facts in rows.items() if not _excused(case, planned, facts).get(kind)}
        if wrong := {rank: names for rank, facts in due.items() if (names := _found(facts, kind)).count}:
            names = next(iter(wrong.values()))
            message = f"{what}: {listing(names)}.{_HINTS.get(kind, '')}"
            return finding("failed", message, observed=names.count, limit=0, ranks=wrong)
    sequences = sum(facts.sequences for facts in rows.values())
    if not sequences or any(facts.unlabelled for facts in rows.values()):
        raise NotRunError(
            "No labels were seen: pass them to the model, or compute the loss with F.cross_entropy."
        )
    rendered = any(facts.reading and facts.reading.rendered for facts in rows.values())
    template = " Their tokens are the template's." if rendered else ""
    if case.expected.preference:
        holds = "each pair is one of the data"
    elif case.expected.classifies:
        holds = "each text is one of the data" + (", with its classes" if case.plan.data.labelled else "")
    else:
        holds = f"{_SUPERVISED[planned.name]} supervised"
    cut = max(facts.truncated.count for facts in rows.values())
    aside = f" {cut} of {case.plan.data.rows} rows were cut, at a length that is not stated." if cut else ""
    message = f"In {sequences} sequences, {holds}.{template}{'' if planned.splits else aside}"
    return finding("passed", message, observed=0, limit=0)
