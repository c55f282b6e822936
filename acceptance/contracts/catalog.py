"""The check ids, and the depth at which each starts to apply."""

from typing import Literal

Depth = Literal["smoke", "standard", "full"]
DEPTHS: tuple[Depth, ...] = ("smoke", "standard", "full")

RUN_CHECKS = (
    "wheel.valid",
    "wheel.publishable",
    "env.resolves",
    "env.provenance",
    "env.imports",
    "env.as-user",
    "candidate.exercised",
)
GATE_CHECKS = ("gate.evidence", "gate.dist", "index.serves")

CASE_CHECKS: dict[str, Depth | Literal["opt-in"]] = {
    "job.exit": "smoke",
    "ranks.complete": "smoke",
    "ranks.devices": "smoke",
    "setup.effective": "smoke",
    "steps.completed": "smoke",
    "loss.finite": "smoke",
    "grad.finite": "smoke",
    "adapter.saved": "smoke",
    "adapter.moved": "smoke",
    "model.layers": "smoke",
    "grad.layers": "smoke",
    "grad.coverage": "standard",
    "loss.replay": "standard",
    "grad.replay": "standard",
    "grad.slope": "standard",
    "base.loaded": "standard",
    "base.frozen": "standard",
    "model.causal": "standard",
    "ranks.in-sync": "standard",
    "loss.falls": "standard",
    "data.labels": "standard",
    "data.sharding": "standard",
    "data.coverage": "standard",
    "model.reference": "full",
    "adapter.reload": "full",
    "adapter.merge": "full",
    "resume.state": "full",
    "resume.data": "full",
    "resume.continuity": "full",
    "loss.overfit": "opt-in",
    "loss.holdout": "opt-in",
    "perf.throughput": "opt-in",
    "perf.memory": "opt-in",
    "baseline.drift": "opt-in",
    "serve.answer": "opt-in",
}

SERVING_CHECKS = ("job.exit", "ranks.complete", "serve.answer")

WAIVABLE_AT_SMOKE = ("adapter.moved", "model.layers", "grad.layers")
WAIVABLE = (
    *WAIVABLE_AT_SMOKE,
    *(name for name, depth in CASE_CHECKS.items() if depth in ("standard", "full")),
)

ADJUSTABLE = (
    "loss.finite",
    "model.layers",
    "grad.layers",
    "loss.replay",
    "grad.replay",
    "grad.slope",
    "model.causal",
    "loss.falls",
    "model.reference",
    "adapter.reload",
    "adapter.merge",
    "resume.continuity",
    "loss.overfit",
    "loss.holdout",
)


def within_depth(check: str, depth: Depth) -> bool:
    """Whether a case of this depth gets the check without opting in."""
    return CASE_CHECKS[check] in DEPTHS[: DEPTHS.index(depth) + 1]


def is_newer(check: str, depth: Depth, evidence_format: int) -> bool:
    """Whether the release that wrote evidence of this format measured nothing for the check."""
    added = check in ("model.layers", "grad.layers") or (check, depth) == ("adapter.moved", "smoke")
    return added and evidence_format < 2
