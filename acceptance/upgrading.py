"""Evidence of earlier formats. This is the only module that knows how they differ from the present one."""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from acceptance.contracts.catalog import Depth
from acceptance.contracts.expected import Expected, Unknown, unless
from acceptance.contracts.performance import Budgets
from acceptance.contracts.plan import TRAIN, CasePlan
from acceptance.contracts.rank import RankEvidence, RowSet, Trace, TracedStep, Unit
from acceptance.probe.subject.roles import add_roles
from acceptance.recipes import expect
from acceptance.recipes._hugging_face import CUSTOM
from acceptance.recipes._recipe import Arguments

_FIRST_FORMAT_OF_FACT = {
    "crossing": 3,
    "rows.reading": 3,
    "saved_state.next_sketch": 3,
    "setup.groups": 3,
    "setup.placement": 3,
    "setup.quantised_bits": 3,
    "steps.rates": 3,
    "trainer.arguments": 3,
    "updates of every AdamW group": 3,
    "field_count": 4,
    "rows.documents": 5,
    "trace": 5,
}
_FIRST_FORMAT_OF_CHECK = {"eval.replay": 3, "grad.layers": 3, "model.layers": 3}
_FIRST_FORMAT_AT_SMOKE = {"adapter.moved": 3}
_COARSE_LOSS_DRIFT = 0.05
_COARSE_GRADIENT_DRIFT = 0.25
_LATE_IN_FORMAT_1 = frozenset({"hidden_text", "attended_padding", "misnumbered", "updates", "randomness"})
"""Its earliest evidence has none of them."""


def _coarse_trace(facts: RankEvidence) -> Trace:
    """Before format 5, a step had only its gradient's norm and a digest of its batches."""
    steps = [
        TracedStep(
            number=step.number,
            rows=RowSet(
                count=sum(step.batch_sizes), tokens=zlib.crc32(step.batches_digest.encode()), targets=0
            ),
            gradient=[[step.grad_norm]],
            update=[],
        )
        for step in facts.steps
        if step.skipped_at_scale is None
    ]
    whole = Unit(name="all tensors", layer="all layers", size=1, rounding=0)
    return Trace(units=[whole], start=[], steps=steps, saved={}, routes=False, samples=False)


def upgrade_rank(facts: RankEvidence) -> RankEvidence:
    """Adds what follows from the file's own facts."""
    if facts.setup and facts.setup.roles is None:
        add_roles(facts.setup)
    if facts.trainer and facts.trainer.steered is None:
        facts.trainer.steered = True  # Only transformers' Trainer was reported on.
    if facts.phase == TRAIN and facts.state == "finished" and not Format(facts.format).records("trace"):
        facts.trace = _coarse_trace(facts)
    return facts


def _before_format_4(expected: Expected) -> Expected:
    """Its runs resumed a script only on its offer, and its probe did not read lead-ins off the template."""
    supervision = expected.supervision
    return replace(
        expected,
        may_train_everything=False,
        checked_by={key: check for key, check in expected.checked_by.items() if key != "head"},
        checkpoints=expected.checkpoints and expected.offers_resume,
        supervision=supervision and replace(supervision, own_lead_in=supervision.own_template),
    )


def _before_format_3(plan: CasePlan, expected: Expected) -> Expected:
    """Its probe knew of plain cross-entropy alone, of no rows set aside, and of no rewritten base."""
    has_other_terms = expected.label_smoothing or expected.neftune_alpha or expected.auxiliary_loss_weight
    sets_rows_aside = unless(expected.held_out or expected.rows_used, "Some rows are set aside.")
    if expected.preference:
        unknown = Unknown("The release that made this evidence did not judge preference pairs.")
        expected = replace(expected, task=unknown, objective=unknown, supervision=unknown, preference=unknown)
    return replace(
        expected,
        objective=CUSTOM if has_other_terms and not plan.settings.objective else expected.objective,
        every_row=expected.every_row and sets_rows_aside,
        base_as_stored=expected.keeps_the_base,
        checked_by={},
    )


@dataclass(frozen=True)
class Format:
    """What the release that made some evidence recorded, and what its runs can be held to."""

    number: int

    @property
    def rejected_only_the_wheel(self) -> bool:
        """Before, a run was also rejected for what is now known to be the host's fault."""
        return self.number >= 4

    def records(self, fact: str) -> bool:
        return self.number >= _FIRST_FORMAT_OF_FACT.get(fact, 1)

    def lacks_check(self, check: str, depth: Depth) -> bool:
        at_this_depth = _FIRST_FORMAT_AT_SMOKE if depth == "smoke" else {}
        return self.number < (_FIRST_FORMAT_OF_CHECK | at_this_depth).get(check, 1)

    def drift_limits(self, budgets: Budgets) -> tuple[float, float]:
        """The least that the loss and the gradient may differ by from a release's.

        With a coarse trace there is no telling how far rounding has taken two runs apart.
        """
        usual = (0.0, 0.0) if self.records("trace") else (_COARSE_LOSS_DRIFT, _COARSE_GRADIENT_DRIFT)
        loss = usual[0] if budgets.max_loss_drift is None else budgets.max_loss_drift
        gradient = usual[1] if budgets.max_gradient_drift is None else budgets.max_gradient_drift
        return loss, gradient

    def widens_the_comparison(self, budgets: Budgets) -> bool:
        pairs = zip(self.drift_limits(budgets), self.drift_limits(Budgets()), strict=True)
        return any(stated > usual for stated, usual in pairs)

    def optional_fields(self, ranks: Iterable[RankEvidence]) -> frozenset[str]:
        """Returns the fields that these rank files need not state."""
        if self.number > 1:
            return frozenset()
        parts: list[Any] = [part for facts in ranks for part in (facts.rows, facts.coverage) if part]
        has_them = any(_LATE_IN_FORMAT_1 & part.model_fields_set for part in parts)
        return frozenset() if has_them else _LATE_IN_FORMAT_1

    def expect(self, plan: CasePlan, reported: Arguments | None = None) -> Expected:
        if self.number >= 4:
            return expect(plan, reported)
        as_causal = plan.model_copy(update={"settings": plan.settings.model_copy(update={"head": "causal"})})
        expected = _before_format_4(expect(as_causal, reported))
        return expected if self.number >= 3 else _before_format_3(plan, expected)
