"""python -m benchmarks.faults [--jobs N] FOLDER [FAULT ...]

Runs each fault at smoke and full depth, and prints which checks caught it. Faults that already have
evidence in FOLDER are judged again and not rerun. Exits with 1 if the expected check missed one.
"""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from acceptance.checks.judge import judge_run
from acceptance.contracts.catalog import CASE_CHECKS, RUN_CHECKS
from acceptance.planning.config_file import load_config
from acceptance.release.gate import gate
from acceptance.storage import read_evidence
from benchmarks.faults.catalog import FAULTS
from benchmarks.faults.fault import Fault

DEPTHS = ("smoke", "full")


def caught(fault: Fault, folder: Path) -> list[list[str]]:
    """For each depth, the checks that failed."""
    if not (folder / "out/run.json").exists():
        print(f"running {fault.name}", file=sys.stderr, flush=True)
        fault.run(folder, DEPTHS)
    if fault.check == "wheel.publishable":  # Only the gate enforces it.
        config = load_config(folder / "acceptance.yml")
        verdict = gate(config, [folder / "out"], folder / "dist").verdict
    else:
        verdict = judge_run(read_evidence(folder / "out"))
    return [
        [check.id for check in (*verdict.checks, *case.checks) if check.status == "failed"]
        for case in verdict.cases
    ]


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("faults", nargs="*")
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()
    faults = [FAULTS[name] for name in options.faults or FAULTS]
    with ThreadPoolExecutor(options.jobs) as pool:
        results = list(pool.map(lambda fault: caught(fault, options.folder.absolute() / fault.name), faults))
    print("| Fault | Caught at `smoke` by | Caught at `full` by |\n|---|---|---|")
    for fault, depths in zip(faults, results, strict=True):
        cells = [", ".join(f"**{c}**" if c == fault.check else c for c in checks) or "-" for checks in depths]
        print(f"| {fault.name} | {' | '.join(cells)} |")
    missed = [fault.name for fault, (_, full) in zip(faults, results, strict=True) if fault.check not in full]
    tripped = {check for _, full in results for check in full}
    print(f"\nOf {len(faults)} faults, smoke rejects {sum(bool(smoke) for smoke, _ in results)}.")
    print(
        f"At full depth the expected check rejects {len(faults) - len(missed)}; missed: {missed or 'none'}."
    )
    print(f"Checks never tripped: {[c for c in (*RUN_CHECKS, *CASE_CHECKS) if c not in tripped] or 'none'}.")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
