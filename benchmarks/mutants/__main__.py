"""python -m benchmarks.mutants FOLDER SEED [TARGET ...]

Goes on where it stopped. Exits with 1 if the gate stops less than 95% of the edits that change training.
"""

import argparse
import sys
from collections import Counter
from pathlib import Path

from acceptance.contracts.mutants import Mutant, Mutants
from acceptance.storage import read_document
from benchmarks.mutants.targets import TARGETS, Target
from benchmarks.stacks import cases
from benchmarks.stacks.wheels import released

LEAST_STOPPED = 0.95
_COLUMNS = ("crashed", "inert", "stopped", "missed")


def _mutated(folder: Path, target: Target, seed: int) -> Mutants:
    result = folder / "out/mutants.json"
    if result.exists() and len((done := read_document(result, Mutants)).mutants) >= target.edits:
        return done
    cases.write_config(folder, {"requirements": target.requirements}, {"a": target.case})
    words = ["--wheel", released(target.pin), "--output", "out", "--budget", "2h", "--seed", seed]
    words += ["--edits", target.edits, *(["--only", *target.only] if target.only else [])]
    ended = cases.command(folder, "mutate", *words)
    (folder / "mutate.log").write_text(ended.stdout)
    if ended.returncode:
        sys.exit(ended.stdout[-2000:])
    return read_document(result, Mutants)


def _kind(mutant: Mutant) -> str:
    """A check that only stands down does not shut the gate."""
    if mutant.outcome in ("crashed", "inert"):
        return mutant.outcome
    if {"failed", "not-run"} & set(mutant.checks.values()):
        return "stopped"
    return "missed"


def _row(name: str, kinds: Counter[str], seconds: float) -> str:
    cells = [name, kinds.total(), *(kinds[kind] for kind in _COLUMNS), f"{60 * kinds.total() / seconds:.0f}"]
    return f"| {' | '.join(map(str, cells))} |"


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("folder", type=lambda name: Path(name).absolute())
    parser.add_argument("seed", type=int)
    parser.add_argument("names", nargs="*")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in TARGETS]:
        parser.error(f"there is no target {unknown[0]!r}")
    print("| Target | Edits | Crashed | Inert | Stopped | Missed | Edits a minute |")
    print("|---|---|---|---|---|---|---|")
    total: Counter[str] = Counter()
    seconds = 0.0
    for name in options.names or TARGETS:
        document = _mutated(options.folder / f"{name}-{options.seed}", TARGETS[name], options.seed)
        kinds = Counter(map(_kind, document.mutants))
        print(_row(name, kinds, document.seconds), flush=True)
        if not TARGETS[name].is_control:
            total += kinds
            seconds += document.seconds
    if not (changing := total["stopped"] + total["missed"]):
        return 0
    print(_row("All but the control", total, seconds))
    print(f"The gate stops {total['stopped']} of {changing} edits ({total['stopped'] / changing:.1%}).")
    return int(total["stopped"] < LEAST_STOPPED * changing)


if __name__ == "__main__":
    sys.exit(main())
