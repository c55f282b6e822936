"""python -m benchmarks.unchanged [--jobs N] [--shard I/N] FOLDER [FAULT ...]

Runs the planted faults that change training with no formula for their loss, and prints where same.release
finds each to part from the unedited wheel. Exits with 1 if it misses one that is not known to lie within
its limits.
"""

import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from acceptance.checks.judge import judge_run
from acceptance.probe.preference import OBJECTIVES
from acceptance.storage import read_evidence
from benchmarks.faults import from_misses, in_gpu_methods, in_images, in_objectives, in_pretraining
from benchmarks.faults.catalog import FAULTS
from benchmarks.faults.fault import Fault
from benchmarks.running import ensure_run, parse_options

# A fault that one of these names stops the job, or shows outside the first launch's training.
_OTHER_KINDS = (
    *(
        "wheel.",
        "env.",
        "candidate.",
        "job.",
        "ranks.complete",
        "ranks.devices",
        "loss.finite",
        "grad.finite",
    ),
    *("adapter.reload", "adapter.merge", "resume.", "eval.", "perf.", "baseline.", "serve."),
    *("same.", "loss.judged"),
)
_NEED_NO_RELEASE = [
    *in_objectives.FAULTS,
    *in_images.FAULTS,
    *in_pretraining.FAULTS,
    *from_misses.FAULTS,
    *in_gpu_methods.FAULTS,
]
_LEFT_OUT = {
    "kt-silently-off": "the unedited wheel needs KTransformers to train at all",
    "kt-quantises-unasked": "it crashes where KT has its native kernels",
    "last-shard-not-in-the-index": "all tensors are saved, and only the index is wrong",
    "litgpt-saves-in-fp16": "training is the same, and the files are only rounded",
    "idle-adapter-drifts": "it changes an adapter that is neither trained nor used",
}
_SHOWS_WITH: dict[str, dict[str, Any]] = {
    # A padded batch gets a mask, which is causal.
    "attends-to-the-future": {"args": {"per_device_train_batch_size": 1}},
    # DDP stops the second step, since some tensors had no gradient in the first.
    "last-layer-skipped": {"args": {"ddp_find_unused_parameters": True}},
    "olmo2-skips-its-mlp": {"args": {"ddp_find_unused_parameters": True}},
}
"""What a case needs for its fault to change training, and to let it finish."""
WITHIN_BF16 = {
    "dense-forward-off-in-bf16",
    "moe-forward-off-in-bf16",
    "moe-backward-off-in-bf16",
    "adapter-too-strong-in-forward",
}
"""These move the gradient by less than the limit for bf16."""
CHANGING = {
    name: fault
    for name, fault in FAULTS.items()
    if fault.edits and isinstance(fault.wheel, str)
    if fault not in _NEED_NO_RELEASE
    if not fault.check.startswith(_OTHER_KINDS) and name not in _LEFT_OUT
}


def _without_formulas(fault: Fault) -> Fault:
    """A preference objective stays, since it decides what the rows are."""
    case = {key: value for key, value in fault.case.items() if key not in ("overfit", "holdout")}
    case |= _SHOWS_WITH.get(fault.name, {})
    objective = case["objective"] if case.get("objective") in OBJECTIVES else "custom"
    return replace(fault, case=case | {"objective": objective, "same-as": "last-release"})


def _stage(folder: Path) -> str | None:
    (case,) = judge_run(read_evidence(folder / "out")).cases
    result = next(check for check in case.checks if check.id == "same.release")
    parting = case.comparisons[0].parting if result.status == "failed" else None
    return parting.stage if parting else None


def main() -> int:
    options = parse_options(__doc__, CHANGING)
    faults = [_without_formulas(CHANGING[name]) for name in options.names]

    def run(fault: Fault) -> None:
        folder = options.folder / fault.name
        ensure_run(folder, lambda: fault.run(folder, ("standard",)))

    with ThreadPoolExecutor(options.jobs) as pool:
        # Neighbours then borrow the same environments.
        list(pool.map(run, sorted(faults, key=lambda fault: str(fault.environment_section()))))
    stages = {fault.name: _stage(options.folder / fault.name) for fault in faults}
    for name, stage in stages.items():
        print(f"{name}: {stage or 'MISSED'}")
    found = Counter(filter(None, stages.values()))
    print(f"\nsame.release rejects {found.total()} of {len(stages)}: {dict(found)}.")
    return any(stage is None and name not in WITHIN_BF16 for name, stage in stages.items())


if __name__ == "__main__":
    sys.exit(main())
