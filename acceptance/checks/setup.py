"""Was training set up the way the case asked?"""

import math
from collections.abc import Iterator

from acceptance.checks.case_facts import CaseFacts
from acceptance.checks.declaration import check
from acceptance.checks.epochs import UNKNOWN
from acceptance.checks.findings import Mismatch, finding
from acceptance.checks.methods import unasked_start
from acceptance.checks.optimizer import rate_mismatches, stays_far_below
from acceptance.checks.placement import placement_mismatches
from acceptance.checks.reads import Read
from acceptance.checks.schedules import share_of_peak
from acceptance.checks.weights import other_method, weight_mismatches
from acceptance.contracts.expected import Adapter, Expected, Unknown
from acceptance.contracts.rank import Lora, RankEvidence, Setup
from acceptance.contracts.verdict import CheckResult

_CLIPPED, _UNCLIPPED = 1.05, 0.95
_READS: tuple[str | Read, ...] = (
    *("setup", "steps", Read("steps.clip", nullable=True)),
    *("setup.placement", "setup.groups", "setup.roles", "steps.rates"),
    Read("trainer.arguments", nullable=True),
    Read("setup.weights", when="weights", nullable=True),
    Read("setup.quantised_bits", when="bits", nullable=True),
)


def _lora_mismatches(planned: Adapter, lora: Lora | None, *, tiny: bool) -> Iterator[Mismatch]:
    """Judges evidence that has only the distinct values over all layers."""
    if planned.ranks or planned.alphas or planned.layers or planned.excluded or not planned.rank:
        return
    scaling, dropout = planned.scalings(planned.rank, planned.alpha or 0)[0], planned.dropout or 0
    if lora is None:
        yield "LoRA", "no LoRA layer", f"rank {planned.rank}"
        return
    # Where peft fuses an expert's gate and up projections, it doubles the rank and alpha for them.
    if planned.rank not in lora.ranks or not set(lora.ranks) <= {planned.rank, 2 * planned.rank}:
        yield "the LoRA rank", lora.ranks, planned.rank
    elif not all(math.isclose(value, scaling, rel_tol=1e-6) for value in lora.scalings):
        yield "the LoRA scaling", lora.scalings, scaling
    if not all(math.isclose(value, dropout, abs_tol=1e-9) for value in lora.dropouts):
        yield "the LoRA dropout", lora.dropouts, dropout
    targets = planned.targets
    if targets == "all-linear" and tiny:
        # In a real model "all" may leave out a vision tower. Routers are left out in any.
        targets = [name for name in lora.untargeted if name != "gate"]
    if isinstance(targets, list) and (bare := [name for name in lora.untargeted if name in targets]):
        yield "the adapter", f"absent from {', '.join(bare)}", "on each target module"


def _step_mismatches(expected: Expected, facts: RankEvidence) -> Iterator[Mismatch]:
    if not (steps := [step for step in facts.steps if step.skipped_at_scale is None]):
        return
    if not isinstance(expected.clip, Unknown) and (steps[0].clip or 0) != expected.clip:
        yield "the clipping limit", steps[0].clip, expected.clip
    # What the optimizer is handed. Tensors outside autograd may be left out of the clipping.
    seen = steps[0].rates is not None and facts.setup and not facts.setup.external_tensors
    if seen and expected.clip and (norm := max(step.grad_norm for step in steps)) > _CLIPPED * expected.clip:
        yield "the gradient's norm after clipping", f"{norm:.4g}", f"at most {expected.clip:g}"
    accumulated, planned = max(len(step.batch_sizes) for step in steps), expected.accumulation
    # Another objective may pass over a micro-batch several times, or over more than its rows.
    if (
        expected.task
        and planned
        and (accumulated > planned or (expected.full_windows and accumulated < planned))
    ):
        yield "the accumulation", accumulated, planned
    largest = (
        max((size for step in steps for size in step.batch_sizes), default=0) // expected.sequences_per_row
    )
    size = expected.batch_size if expected.task and steps[0].rates is not None else None
    if size and (largest > size or (expected.full_windows and expected.may_join_rows < largest < size)):
        yield "the batch size", largest, size


def _largest_rates(expected: Expected, facts: RankEvidence) -> Iterator[Mismatch]:
    """Judges evidence that has only the largest learning rate of each step."""
    planned, total = expected.optimizer, facts.trainer.planned_steps if facts.trainer else 0
    whole = total == len(facts.steps) and not any(step.skipped_at_scale for step in facts.steps)
    if whole and expected.adam and planned.schedule and planned.rate and not planned.rates:
        for made, step in enumerate(facts.steps):
            share = share_of_peak(planned.schedule, made, total, planned.rate)
            if share is not None and not math.isclose(step.learning_rate, planned.rate * share, rel_tol=1e-4):
                yield f"the learning rate at step {step.number}", step.learning_rate, planned.rate * share
                return


def _unasked(expected: Expected, facts: RankEvidence, setup: Setup) -> Iterator[Mismatch]:
    if expected.without_bf16_autocast and setup.autocast and setup.dtype == "bf16":
        yield "mixed precision", "on, in bf16", "off"
    if expected.without_packing and expected.task == "sft" and facts.rows:
        most = max((len(set(rows) - {UNKNOWN}) for rows in facts.rows.batches), default=0)
        sequences = max((size for step in facts.steps for size in step.batch_sizes), default=0)
        # A micro-batch of any size is one sequence if it is only free of padding.
        size = expected.batch_size or (sequences if sequences > 1 else most)
        if most > size:
            yield "packing", f"on, with {most} rows in a micro-batch of {size}", "off"
    if facts.trainer and facts.trainer.seeded is False:
        yield "torch's generator", "never seeded", "seeded by the Trainer"
    elif expected.seeds_the_adapter and facts.trainer and facts.trainer.seeded_before is False:
        yield "torch's generator", "not seeded yet as the model was made", "seeded first"


def _mismatches(case: CaseFacts, facts: RankEvidence, setup: Setup) -> Iterator[Mismatch]:
    expected = case.with_reported
    if not isinstance(expected.kt, Unknown) and expected.kt != bool(setup.kt_layers):
        yield "KT", f"in use in {setup.kt_layers} layers", "in use" if expected.kt else "not in use"
    # One rank has nothing to shard over, and trainers then skip FSDP.
    if (
        expected.sharding
        and expected.sharding != setup.sharding
        and (expected.several_ranks or expected.uses_zero)
    ):
        yield "the sharding", setup.sharding, expected.sharding
    if expected.dtypes and setup.dtype not in expected.dtypes:
        yield "the dtype", setup.dtype, " or ".join(dict.fromkeys(expected.dtypes))
    if expected.checkpointing and not setup.checkpointing:
        yield "gradient checkpointing", "off", "on"
    if (
        expected.bits
        and case.format.records("setup.quantised_bits")
        and setup.quantised_bits != expected.bits
    ):
        found = f"in {setup.quantised_bits} bits" if setup.quantised_bits else "not quantised"
        yield "the base model", found, f"in {expected.bits} bits"
    roles = case.roles(setup)
    if expected.weights:
        yield from weight_mismatches(expected.weights, setup, roles)
    elif expected.adapter and setup.placement:
        yield from placement_mismatches(expected.adapter, setup.placement, facts.rank, roles)
    elif expected.adapter:
        yield from _lora_mismatches(expected.adapter, setup.lora, tiny=case.plan.settings.tiny)
    yield from unasked_start(case.expected, setup)
    yield from _unasked(expected, facts, setup)
    yield from _step_mismatches(expected, facts)
    if setup.groups is None:
        yield from _largest_rates(expected, facts)
    else:
        total = facts.trainer.planned_steps if facts.trainer else expected.steps or len(facts.steps)
        yield from rate_mismatches(expected.optimizer, facts, setup.groups, total)


def unproven(case: CaseFacts) -> Iterator[str]:
    """Settings that this run neither bears out nor contradicts."""
    expected, first = case.with_reported, case.present().get(0) if case.started else None
    if first and first.setup and stays_far_below(expected.optimizer, first):
        yield from ("args.learning_rate", "rates")
    if first and first.crossing is None:  # No two rows were packed.
        yield "args.neat_packing"
    if first and expected.clip and all(step.grad_norm < _UNCLIPPED * expected.clip for step in first.steps):
        yield "args.max_grad_norm"
    sizes = [size for step in (first.steps if first else ()) for size in step.batch_sizes]
    if max(sizes, default=0) < (expected.batch_size or 0) * expected.sequences_per_row:
        yield "args.per_device_train_batch_size"
    if first and all(len(step.batch_sizes) < (expected.accumulation or 0) for step in first.steps):
        yield "args.gradient_accumulation_steps"


@check("setup.effective", "smoke", *_READS)
def setup_effective(case: CaseFacts) -> CheckResult:
    ranks, setups = case.ranks(), case.setups
    if others := {rank: other for rank in ranks if (other := other_method(case.expected, setups[rank]))}:
        return finding("failed", next(iter(others.values())), ranks=others)
    found = {rank: wrong for rank in ranks if (wrong := list(_mismatches(case, ranks[rank], setups[rank])))}
    for wrong in found.values():
        message = "; ".join(
            f"{what} was {observed}, planned {planned}" for what, observed, planned in wrong[:4]
        )
        _, observed, planned = wrong[0]
        return finding(
            "failed", f"In training, {message}.", observed=str(observed), limit=str(planned), ranks=found
        )
    setup = setups[0]
    kt = f", KT in {setup.kt_layers} layers ({setup.kt_variant})" if setup.kt_layers else ""
    tensors = f"{setup.adapter_tensors} adapter tensors{kt}"
    if setup.weights:
        tensors = f"{setup.adapter_tensors + setup.weights.unsampled} of the model's tensors"
        tensors += (
            f", {setup.adapter_tensors} of them followed at each step" if setup.weights.unsampled else ""
        )
    return finding(
        "passed", f"No setting that was compared differs: {setup.sharding}, {setup.dtype}, {tensors}."
    )
