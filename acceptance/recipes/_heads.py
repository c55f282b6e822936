"""What a case's model predicts. It follows from the case, its script's text and the model's files alone."""

from dataclasses import replace
from typing import Literal

from acceptance.contracts.config import Head, Training
from acceptance.contracts.expected import Expected, Unknown, unless
from acceptance.probe.objectives import ON_ROLLOUTS
from acceptance.probe.preference import OBJECTIVES
from acceptance.recipes._recipe import Stated

TASK_TYPES: dict[str, Head] = {
    "CAUSAL_LM": "causal",
    "SEQ_2_SEQ_LM": "seq2seq",
    "SEQ_CLS": "sequence-classification",
    "TOKEN_CLS": "token-classification",
    "FEATURE_EXTRACTION": "other",
    "QUESTION_ANS": "other",
}
"""By peft's names."""
_NO_FORMULA = Unknown(
    "The model predicts neither next tokens nor classes, so its loss is not recomputed. "
    "If it does, state that under 'head'."
)
# transformers' Trainer averages such a head's loss in one way or another, by release and by family.
_ANY_AVERAGE = (
    "token-mean",
    "rank-mean",
    "batch-mean over full windows",
    "batch-sum",
    "batch-sum over ranks",
)


def stated_head(case: Training) -> Head | None:
    if case.objective in (
        *OBJECTIVES,
        *ON_ROLLOUTS,
        "kto",
    ):  # A reward model is judged by its score at each token.
        return case.head or "causal"
    return case.head or TASK_TYPES.get(str(case.lora.get("task_type")))


def has_classes(head: str | None) -> bool:
    return bool(head and head.endswith("classification"))


def wanted_shape(case: Training, mentions: list[str] | None) -> Literal["encoder", "encoder-decoder"] | None:
    """Returns what a tiny model should be, in a family that has several shapes."""
    head = stated_head(case)
    named = set() if head else set(mentions or ())
    if head == "seq2seq" or ("seq2seq-head" in named and "classification-head" not in named):
        return "encoder-decoder"
    return "encoder" if head not in (None, "causal") or "classification-head" in named else None


def head_of(stated: Stated) -> str:
    """Returns a value of the config's `head`, or "classification" if either kind may be meant."""
    if head := stated_head(stated.settings):
        return head
    named = set(stated.mentions or ())
    shape = stated.model.shape if stated.model else None
    classifies = "classification-head" in named
    if shape == "encoder":
        return "classification" if classifies or (stated.model and stated.model.classifies) else "other"
    if shape == "encoder-decoder":
        return "classification" if classifies and "seq2seq-head" not in named else "seq2seq"
    return "classification" if classifies and "causal-head" not in named else "causal"


def _without_formula(known: Expected) -> Expected:
    return replace(
        known,
        task=_NO_FORMULA,
        objective=_NO_FORMULA,
        supervision=_NO_FORMULA,
        resumes_data=_NO_FORMULA,
        may_evaluate=_NO_FORMULA,
    )


def with_head(stated: Stated, known: Expected) -> Expected:
    head = head_of(stated)
    if head == "causal":
        return known
    settings = stated.settings
    supervision = known.supervision and replace(
        known.supervision,
        prompts=False,
        last_answer_only=True,
        own_template=True,
        own_lead_in=True,
        template=None,
    )
    is_free = settings.script and settings.objective in (None, "custom")
    made_up = has_classes(head) and not stated.has_labels
    expected = replace(
        known,
        head=head,
        objective="batch-mean" if settings.objective in (None, "custom") else known.objective,
        other_averages=_ANY_AVERAGE if is_free else known.other_averages,
        objective_is_a_guess=settings.objective == "custom",
        supervision=supervision,
        learnable=unless(made_up, "The script makes up its own classes, which need not be learnable."),
        decodes=unless(head != "seq2seq", "The model does not predict next tokens."),
        causal_head=Unknown("Held-out rows of such a model are judged by eval.replay."),
        may_evaluate=known.may_evaluate
        and unless(settings.objective == "custom", "The objective is custom."),
        # An encoder's pooler serves a sequence's class alone.
        unreached=[*known.unreached, "pooler"]
        if head in ("other", "token-classification")
        else known.unreached,
    )
    return _without_formula(expected) if head == "other" else expected
