"""python -m benchmarks.neighbours [--jobs N] [--shard I/N] FOLDER [PAIR ...]

Compares releases with the ones before them, and prints what same.release finds. Each pair trains in fp32, in
bf16, and with injected rounding noise in one of the two. Exits with 1 unless the pairs that differ, or that
cannot be compared in fp32, are those that are known to.
"""

import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from acceptance.checks.judge import judge_run
from acceptance.contracts.verdict import CaseVerdict
from acceptance.storage import read_evidence
from benchmarks.running import ensure_run, parse_options
from benchmarks.stacks import cases, wheels
from benchmarks.stacks.bare import BareStack

_GRPO = cases.with_trl("grpo", args={"num_generations": 2, "max_completion_length": 8})
_OF_TRL = (cases.with_trl("completion"), cases.with_trl("dpo", objective="dpo"), _GRPO, cases.with_trl("kto"))
_OF_OTHERS = tuple(
    cases.with_trainer(model=f"tiny:{model}", lora={"target_modules": "all-linear"})
    for model in ("llama", "qwen3-moe", "gpt2")
)

REAL_CHANGES = {
    "trl-1.15.0": "without Triton, training crashes in its first step",
    "trl-1.16.0": "it trains without Triton again",
    "trl-1.20.0": "KTO shuffles its training rows once",
}
"""By pair: what the later release does differently."""


@dataclass(frozen=True)
class Neighbours:
    project: str
    earlier: str
    later: str
    case: dict[str, Any]
    noisy_dtype: str

    @property
    def name(self) -> str:
        return f"{self.project}-{self.later}"


def _walk(project: str, versions: str, kinds: tuple[dict[str, Any], ...]) -> list[Neighbours]:
    """The kinds of case take turns, and after each round of them the dtype that has the noise changes."""
    return [
        Neighbours(project, *pair, kinds[at % len(kinds)], ("fp32", "bf16")[at // len(kinds) % 2])
        for at, pair in enumerate(pairwise(versions.split()))
    ]


PAIRS = {
    pair.name: pair
    for pair in (
        *_walk(
            "trl",
            "1.8.0 1.9.0 1.9.2 1.10.0 1.11.0 1.12.0 1.13.0 1.14.0 1.14.2 1.15.0 1.16.0 1.17.1 1.20.0",
            _OF_TRL,
        ),
        *_walk("peft", "0.19.1 0.20.0 0.21.0 0.21.1 0.21.2 0.21.3 0.22.0", _OF_OTHERS),
        *_walk(
            "transformers",
            "5.19.0 5.20.0 5.21.0 5.22.0 5.23.0 5.24.0 5.25.0 5.26.0 5.27.0 5.27.1",
            _OF_OTHERS,
        ),
        *_walk("transformers", "5.17.0 5.18.0 5.19.0", _OF_TRL[1:]),
        *_walk("accelerate", "1.12.0 1.13.0 1.14.0 1.15.0 1.16.0", _OF_OTHERS),
    )
}


def _cases(pair: Neighbours, folder: Path) -> dict[str, dict[str, Any]]:
    """A script that offers no model gets no layer reference, which would only take time here."""
    source, *words = pair.case["script"]
    noisy = folder / "noisy.py"
    noisy.write_text(f"import os, torch\n{wheels.NOISE_SOURCE}\n{Path(source).read_text()}")
    shared = {"objective": "custom"} | pair.case | {"depth": "smoke", "offers": ["data", "chat"]}
    shared |= {"same-as": f"{pair.project}=={pair.earlier}"}
    args = pair.case.get("args", {}) | {"max_steps": 6, "gradient_accumulation_steps": 2}
    ways = {"fp32": (source, "fp32"), "bf16": (source, "bf16"), "noisy": (str(noisy), pair.noisy_dtype)}
    return {
        name: shared | {"script": [script, *words], "args": args | {"bf16": dtype == "bf16"}}
        for name, (script, dtype) in ways.items()
    }


def _base(folder: Path) -> Path:
    """All pairs inherit the healthy stack, so that none has an environment to build and to compile.

    Earlier releases of TRL import requests, and do not declare it.
    """
    stack = BareStack(folder, [*wheels.TRAINER_STACK, wheels.TRL, "requests"])
    stack.run("-c", "from trl import GRPOTrainer, SFTTrainer; from peft import optimizers")
    return stack.python


def _run(pair: Neighbours, folder: Path, base: Path) -> None:
    folder.mkdir(parents=True)
    cases.write_config(folder, {"inherit": str(base)}, _cases(pair, folder))
    cases.run(folder, ["--from-index", f"{pair.project}=={pair.later}"])


def _cell(case: CaseVerdict) -> tuple[str, str]:
    """The status of same.release, and what to print."""
    result = next(check for check in case.checks if check.id == "same.release")
    if result.status == "failed" and (parting := case.comparisons[0].parting):
        return result.status, f"**{parting.stage}**" + f", step {parting.step}" * bool(parting.step)
    if result.status != "passed":
        return result.status, result.status
    figure = "0" if "bit for bit" in result.message else f"{result.observed:.1e} of {result.limit:.1e}"
    return result.status, figure + ", until rollouts part" * ("by chance" in result.message)


def _report(pairs: list[Neighbours], folder: Path) -> bool:
    print("| Releases | Case | fp32 | bf16 | With noise | In |\n|---|---|---|---|---|---|")
    unexplained = []
    for pair in pairs:
        cells = [_cell(case) for case in judge_run(read_evidence(folder / pair.name / "out")).cases]
        kind = pair.case.get("model") or pair.case["script"][1]
        row = [
            f"{pair.project} {pair.earlier}, {pair.later}",
            kind,
            *(cell for _, cell in cells),
            pair.noisy_dtype,
        ]
        print(f"| {' | '.join(row)} |")
        statuses = [status for status, _ in cells]
        differs = statuses[0] != "passed" or "failed" in statuses
        if differs != (pair.name in REAL_CHANGES):
            unexplained.append(pair.name)
    print(f"\nOf {len(pairs)} pairs, these are not as expected: {unexplained or 'none'}.")
    return not unexplained


def main() -> int:
    options = parse_options(__doc__, PAIRS)
    pairs = [PAIRS[name] for name in options.names]

    def run(pair: Neighbours) -> None:
        folder = options.folder / pair.name
        ensure_run(folder, lambda: _run(pair, folder, base))

    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.jobs) as pool:
        base = _base(Path(scratch))
        list(pool.map(run, pairs))
    return not _report(pairs, options.folder)


if __name__ == "__main__":
    sys.exit(main())
