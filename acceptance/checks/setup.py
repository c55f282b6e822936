"""Was training set up the way the case asked?"""

import math
from collections.abc import Callable, Iterator

from acceptance.checks.case_facts import CaseFacts
from acceptance.checks.declaration import check
from acceptance.checks.findings import finding
from acceptance.checks.reads import Read
from acceptance.contracts.expected import Adapter, Expected, Unknown
from acceptance.contracts.rank import Lora, RankEvidence, Setup
from acceptance.contracts.verdict import CheckResult

Mismatch = tuple[str, object, object]
"""What, as observed, as planned."""

_SHAPES: dict[str, Callable[[float], float]] = {
    "constant": lambda _done: 1,
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
}


def _lora_mismatches(planned: Adapter, lora: Lora | None, *, tiny: bool) -> Iterator[Mismatch]:
    if lora is None:
        yield "LoRA", "no LoRA layer", f"rank {planned.rank}"
        return
    # Where peft fuses an expert's gate and up projections, it doubles the rank and alpha for them.
    if planned.rank not in lora.ranks or not set(lora.ranks) <= {planned.rank, 2 * planned.rank}:
        yield "the LoRA rank", lora.ranks, planned.rank
    elif not all(math.isclose(value, planned.scaling, rel_tol=1e-6) for value in lora.scalings):
        yield "the LoRA scaling", lora.scalings, planned.scaling
    if not all(math.isclose(value, planned.dropout, abs_tol=1e-9) for value in lora.dropouts):
        yield "the LoRA dropout", lora.dropouts, planned.dropout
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
    accumulated, planned = max(len(step.batch_sizes) for step in steps), expected.accumulation
    if planned and (accumulated > planned or (expected.full_windows and accumulated < planned)):
        yield "the accumulation", accumulated, planned
    shape, peak = expected.schedule or ("", 0)
    # The schedule stands still on a skipped step, and runs out after surplus ones: steps.completed's matters.
    if shape in _SHAPES and facts.trainer and len(steps) == len(facts.steps) == facts.trainer.planned_steps:
        for step in steps:
            rate = peak * _SHAPES[shape]((step.number - 1) / len(steps))
            if not math.isclose(step.learning_rate, rate, rel_tol=1e-4):
                yield f"the learning rate at step {step.number}", step.learning_rate, rate
                return


def _mismatches(case: CaseFacts, facts: RankEvidence, setup: Setup) -> Iterator[Mismatch]:
    expected = case.expected
    if not isinstance(expected.kt, Unknown) and expected.kt != bool(setup.kt_layers):
        yield "KT", f"in use in {setup.kt_layers} layers", "in use" if expected.kt else "not in use"
    # One rank has nothing to shard over, and trainers then skip FSDP.
    if expected.sharding and expected.sharding != setup.sharding and expected.several_ranks:
        yield "the sharding", setup.sharding, expected.sharding
    if expected.dtypes and setup.dtype not in expected.dtypes:
        yield "the dtype", setup.dtype, " or ".join(dict.fromkeys(expected.dtypes))
    if expected.checkpointing and not setup.checkpointing:
        yield "gradient checkpointing", "off", "on"
    if expected.adapter:
        yield from _lora_mismatches(expected.adapter, setup.lora, tiny=case.plan.settings.tiny)
    yield from _step_mismatches(expected, facts)


@check("setup.effective", "smoke", "setup", "steps", Read("steps.clip", nullable=True))
def setup_effective(case: CaseFacts) -> CheckResult:
    ranks, setups = case.ranks(), case.setups
    found = {rank: wrong for rank in ranks if (wrong := list(_mismatches(case, ranks[rank], setups[rank])))}
    for wrong in found.values():
        message = "; ".join(f"{what} was {observed}, planned {planned}" for what, observed, planned in wrong)
        _, observed, planned = wrong[0]
        return finding(
            "failed", f"In training, {message}.", observed=str(observed), limit=str(planned), ranks=found
        )
    setup = setups[0]
    kt = f", KT in {setup.kt_layers} layers ({setup.kt_variant})" if setup.kt_layers else ""
    return finding(
        "passed", f"As planned: {setup.sharding}, {setup.dtype}, {setup.adapter_tensors} adapter tensors{kt}."
    )
