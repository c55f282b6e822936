"""Was training set up the way the case asked?"""

import math
from collections.abc import Iterator
from typing import Any

from acceptance.checks.case_facts import CaseFacts
from acceptance.checks.findings import finding
from acceptance.contracts.plan import CasePlan
from acceptance.contracts.rank import RankEvidence, Setup
from acceptance.contracts.verdict import CheckResult

Mismatch = tuple[str, object, object]
"""What, as observed, as planned."""

# With any of these, layers differ from each other on purpose.
_UNEVEN = ("rank_pattern", "alpha_pattern", "layers_to_transform", "exclude_modules", "use_llama_pro")


def _planned_lora(plan: CasePlan) -> dict[str, Any]:
    if plan.settings.recipe != "llamafactory":
        return dict(plan.lora)
    args: dict[str, Any] = dict(plan.args)
    if args.get("adapter_name_or_path"):
        return {}
    targets = args["lora_target"]
    names = [name.strip() for name in targets.split(",")] if isinstance(targets, str) else targets
    return args | {
        "r": args["lora_rank"],
        "lora_alpha": args["lora_alpha"] or 2 * args["lora_rank"],
        "target_modules": "all-linear" if names == ["all"] else names,
    }


def _lora_mismatches(plan: CasePlan, setup: Setup) -> Iterator[Mismatch]:
    planned, lora = _planned_lora(plan), setup.lora
    if not planned or any(planned.get(key) for key in _UNEVEN):
        return
    if lora is None:
        yield "LoRA", "no LoRA layer", f"rank {planned['r']}"
        return
    rank = planned["r"]
    scaling = (planned["lora_alpha"] or 0) / (math.sqrt(rank) if planned.get("use_rslora") else rank)
    # Where peft fuses an expert's gate and up projections, it doubles the rank and alpha for them.
    if rank not in lora.ranks or not set(lora.ranks) <= {rank, 2 * rank}:
        yield "the LoRA rank", lora.ranks, rank
    elif not all(math.isclose(value, scaling, rel_tol=1e-6) for value in lora.scalings):
        yield "the LoRA scaling", lora.scalings, scaling
    if not all(math.isclose(value, planned["lora_dropout"], abs_tol=1e-9) for value in lora.dropouts):
        yield "the LoRA dropout", lora.dropouts, planned["lora_dropout"]
    targets = planned["target_modules"]
    if targets == "all-linear" and plan.settings.tiny:
        # In a real model "all" may leave out a vision tower. Routers are left out in any.
        targets = [name for name in lora.untargeted if name != "gate"]
    if isinstance(targets, list) and (bare := [name for name in lora.untargeted if name in targets]):
        yield "the adapter", f"absent from {', '.join(bare)}", "on each target module"


def _planned_dtypes(plan: CasePlan) -> list[str]:
    if plan.settings.planned_dtype:
        return [plan.settings.planned_dtype]
    if plan.settings.recipe == "llamafactory":  # It loads a checkpoint in the dtype that it is stored in.
        stored = plan.model.stored_dtype if plan.model else None
        return ["fp32", *([stored] if stored else ["bf16", "fp16"])]
    return ["fp32"] if plan.settings.recipe == "trainer" else []


def _planned_rate(plan: CasePlan, step: int, steps: int) -> float | None:
    """For the common schedules, without warm-up or groups that have a rate of their own."""
    special = ("warmup", "loraplus_lr_ratio", "lr_scheduler_kwargs", "optim_args")
    if any(value and key.startswith(special) for key, value in plan.args.items()) or not plan.uses_adam:
        return None
    done = (step - 1) / max(steps, 1)
    shares = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    share = shares.get(str(plan.args["lr_scheduler_type"]))
    return None if share is None else share * plan.number("learning_rate")


def _step_mismatches(plan: CasePlan, facts: RankEvidence) -> Iterator[Mismatch]:
    """A script is held only to the arguments that its case states."""
    args = plan.settings.args if plan.settings.recipe == "script" else plan.args
    steps = [step for step in facts.steps if step.skipped_at_scale is None]
    if not steps:
        return
    if "max_grad_norm" in args and (steps[0].clip or 0) != plan.number("max_grad_norm"):
        yield "the clipping limit", steps[0].clip, args["max_grad_norm"]
    accumulated = max(len(step.batch_sizes) for step in steps)
    planned = plan.number("gradient_accumulation_steps")
    # Little data can make every window short, so too few are judged on the built-in data only.
    plenty = plan.settings.data.startswith("builtin") and not any(
        plan.args.get(key) for key in ("packing", "neat_packing", "dataset", "max_samples", "val_size")
    )
    if "gradient_accumulation_steps" in args and (
        accumulated > planned or (plenty and accumulated < planned)
    ):
        yield "the accumulation", accumulated, args["gradient_accumulation_steps"]
    # The schedule stands still on a skipped step, and runs out after surplus ones: steps.completed's matters.
    if facts.trainer and len(steps) == len(facts.steps) == facts.trainer.planned_steps:
        for step in steps:
            rate = _planned_rate(plan, step.number, len(steps))
            if rate is not None and not math.isclose(step.learning_rate, rate, rel_tol=1e-4):
                yield f"the learning rate at step {step.number}", step.learning_rate, rate
                return


def _mismatches(plan: CasePlan, facts: RankEvidence, setup: Setup) -> Iterator[Mismatch]:
    settings = plan.settings
    if settings.uses_kt != bool(setup.kt_layers) and (settings.uses_kt or settings.recipe != "script"):
        yield "KT", f"in use in {setup.kt_layers} layers", "in use" if settings.uses_kt else "not in use"
    # One rank has nothing to shard over, and trainers then skip FSDP.
    if settings.planned_sharding not in (None, setup.sharding) and settings.ranks > 1:
        yield "the sharding", setup.sharding, settings.planned_sharding
    if (dtypes := _planned_dtypes(plan)) and setup.dtype not in dtypes:
        yield "the dtype", setup.dtype, " or ".join(dict.fromkeys(dtypes))
    if plan.args.get("gradient_checkpointing") and not setup.checkpointing:
        yield "gradient checkpointing", "off", "on"
    yield from _lora_mismatches(plan, setup)
    yield from _step_mismatches(plan, facts)


def setup_effective(case: CaseFacts) -> CheckResult:
    ranks, setups = case.ranks(), case.setups
    found = {
        rank: wrong for rank in ranks if (wrong := list(_mismatches(case.plan, ranks[rank], setups[rank])))
    }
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
