"""Compares a case with a reference, and tells a real difference from chance by a repeat of the reference."""

from dataclasses import dataclass
from functools import cached_property
from typing import get_args

from acceptance.checks.allowances import EXACT, Limits
from acceptance.checks.case_facts import CaseFacts
from acceptance.checks.findings import NotRunError
from acceptance.checks.parting import SHARP, Gap, Outcome, compare, distances_by_layer, unsaved_tensor
from acceptance.checks.tolerances import Precision
from acceptance.checks.traces import RunTrace, norms, total, trace_of
from acceptance.contracts.plan import REPEAT
from acceptance.contracts.verdict import Comparison, Parting

TOLERANCE = (1e-3, 2e-2, 1e-1)
"""Of the gradient, in fp32, fp16 and bf16."""

_PLACES = {
    "start": "the trained tensors at the start",
    "batches": "the batches",
    "loss": "the loss",
    "gradient": "the gradient",
    "update": "the update",
    "saved": "the saved files",
}
_SEED_IT = (
    "Seed the script before it makes the model or shuffles the rows: the case's seed is in its arguments. "
    "Or set 'same-as: none'."
)


class UnrepeatableError(NotRunError):
    """The reference does not train as it did itself."""


def _precision(case: CaseFacts) -> Precision:
    """Quantised layers compute in 16 bits, whatever is around them."""
    is_quantised = any(setup.quantised_bits for setup in case.setups.values())
    return "bf16" if is_quantised else case.precision


def described(gap: Gap) -> str:
    when = f" at step {gap.step}" if gap.step else ""
    return f"in {_PLACES[gap.stage]}{when}: {gap.how}"


@dataclass(frozen=True)
class Pair:
    check: str
    case: CaseFacts
    reference: CaseFacts
    name: str
    """Of the reference, as messages have it."""

    @property
    def _has_same_settings(self) -> bool:
        return self.check == "same.release"

    @cached_property
    def precision(self) -> Precision:
        """A candidate cannot widen its limits by computing more coarsely than its last release did."""
        sides = [self.reference] if self._has_same_settings else [self.reference, self.case]
        return max(map(_precision, sides), key=get_args(Precision).index)

    @cached_property
    def limits(self) -> Limits:
        default = TOLERANCE[get_args(Precision).index(self.precision)]
        stated = self.case.policy.tolerances.get(self.check)
        loss_drift = gradient_drift = 0.0
        if self._has_same_settings:
            loss_drift, gradient_drift = self.case.format.drift_limits(self.case.policy.budgets)
        gradient = max(default if stated is None else stated, gradient_drift)
        return Limits(
            gradient=gradient,
            loss=max(gradient / 10, loss_drift),
            exact=max(EXACT if stated is None else stated, gradient_drift),
            in_16_bits=self.precision != "fp32",
            same_settings=self._has_same_settings,
            loss_alone=(self._has_same_settings and self.precision == "fp32") or self._is_coarse,
        )

    @property
    def _is_coarse(self) -> bool:
        return not self.case.format.records("trace")

    @cached_property
    def ours(self) -> RunTrace:
        return trace_of(self.case)

    @cached_property
    def theirs(self) -> RunTrace:
        return self._trace_of_reference()

    def _trace_of_reference(self, *phase: str) -> RunTrace:
        try:
            return trace_of(self.reference, *phase)
        except NotRunError as error:
            raise NotRunError(f"Of {self.name}: {error}") from None

    @cached_property
    def at_first_sight(self) -> Outcome:
        """Without a repeat."""
        return compare(self.ours, self.theirs, self.limits)

    def _unrepeatable(self, what: str) -> UnrepeatableError:
        return UnrepeatableError(
            f"Two runs of {self.name} {what}, so the case does not seed itself, and nothing can be compared. "
            f"{_SEED_IT}"
        )

    @cached_property
    def _repeat(self) -> RunTrace:
        repeat = self._trace_of_reference(REPEAT)
        if compare(repeat, self.theirs, self.limits, most_steps=0).parting:
            raise self._unrepeatable("start from different tensors")
        if repeat.steps[0].rows != self.theirs.steps[0].rows:
            raise self._unrepeatable("train on different rows from the first step on")
        return repeat

    @cached_property
    def _repeatable_steps(self) -> int | None:
        """How many steps the repeat shares the rows of. None if all."""
        both = zip(self._repeat.steps, self.theirs.steps, strict=False)
        alike = [(again.number, again.rows) == (step.number, step.rows) for again, step in both]
        if all(alike) and len(self._repeat.steps) == len(self.theirs.steps):
            return None
        return [*alike, False].index(False)

    @property
    def _has_other_row_counts(self) -> bool:
        """Where the reference's own vary, they may depend on what was sampled."""
        ours, theirs = ([step.rows.count for step in run.steps] for run in (self.ours, self.theirs))
        return len(ours) != len(theirs) or (ours != theirs and len(set(theirs)) == 1)

    def _may_be_chance(self, outcome: Outcome, gap: Gap) -> bool:
        """Whether rounding can have tipped a sampled token. From the same weights, that takes 16 bits."""
        if gap.stage != "batches":
            return False
        is_sampled = self.ours.samples and self.theirs.samples
        # Only a gradient shows whether the two round alike.
        may_tip = not outcome.was_identical if outcome.first_gradient else self.precision != "fp32"
        return self._is_coarse or (is_sampled and may_tip and not self._has_other_row_counts)

    def _against_theirs(self, run: RunTrace) -> Outcome:
        return compare(run, self.theirs, self.limits, self._repeat, self._repeatable_steps)

    def with_repeat(self) -> Outcome:
        """Raises UnrepeatableError if the repeat leaves nothing to compare."""
        first = self._against_theirs(self._repeat).first_gradient
        if first and first.limit > max(SHARP, self.limits.gradient):
            raise self._unrepeatable("get different gradients from the same tensors and rows")
        return self._against_theirs(self.ours)

    @cached_property
    def outcome(self) -> Outcome:
        is_settled = not self.at_first_sight.parting or self._is_coarse
        return self.at_first_sight if is_settled else self.with_repeat()

    @property
    def parting(self) -> Gap | None:
        """A difference that chance does not explain."""
        gap = self.outcome.parting
        if gap and not self._may_be_chance(self.outcome, gap):
            return gap
        # Whatever was sampled, the files have the same keys.
        return unsaved_tensor(self.ours, self.theirs) if self._has_same_settings else None

    @property
    def steps_compared(self) -> int:
        return sum(gap.stage == "gradient" for gap in self.outcome.gaps)

    @property
    def has_compared_a_gradient(self) -> bool:
        """A step whose rewards are all equal has none."""
        steps = self.theirs.steps[: self.steps_compared]
        return any(total(norms(step.gradient)) for step in steps) or steps == self.theirs.steps

    @property
    def has_compared_the_files(self) -> bool:
        return any(gap.stage == "saved" for gap in self.outcome.gaps)

    def _reach(self) -> str:
        count, planned = self.steps_compared, len(self.theirs.steps)
        if count == planned:
            saved = " and in the saved files" if self.has_compared_the_files else ""
            return f"at all {count} step(s){saved}."
        rows = "rollouts" if self.theirs.samples else "batches"
        return f"at the first {count} of {planned} steps, after which the {rows} part by chance."

    def agreement(self) -> str:
        """In words, for a pair that does not part."""
        files_differ = any(gap.stage == "saved" and gap.distance for gap in self.outcome.gaps)
        is_exact = self.outcome.was_identical and not files_differ and not self._is_coarse
        how = "bit for bit" if is_exact else "within rounding"
        sentences = [f"Training equals that of {self.name}, {how}, {self._reach()}"]
        blunt = (gap for gap in self.outcome.gaps if gap.step and gap.stage != "loss" and gap.limit > SHARP)
        if (first := next(blunt, None)) and not self.outcome.was_identical:
            place = f"{_PLACES[first.stage]} at step {first.step}"
            sentences.append(f"From {place} on, rounding hides all but a gross difference.")
        if unsaved_tensor(self.ours, self.theirs):
            sentences.append("Their files have other keys, and are not compared.")
        if self.outcome is not self.at_first_sight and self._repeat != self.theirs:
            sentences.append("The limits are widened by what two runs of it differ by.")
        if self._is_coarse:
            sentences.append("This evidence has only losses and norms.")
        return " ".join(sentences)

    def as_comparison(self, gap: Gap | None) -> Comparison:
        return Comparison(
            check=self.check,
            against=self.name,
            parting=Parting(stage=gap.stage, step=gap.step, tensor=gap.tensor) if gap else None,
            distances=list(distances_by_layer(self.ours, self.theirs)),
        )
