"""python -m benchmarks.faults [--jobs N] FOLDER [FAULT ...]

Runs each fault at its depths, and prints which checks caught it. Faults that already have
evidence in FOLDER are judged again and not rerun. Exits with 1 if the expected check missed one,
or if a healthy control did not pass.
"""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from acceptance.checks.catalog import CASE_CHECKS
from acceptance.checks.judge import judge_run
from acceptance.contracts.catalog import RUN_CHECKS
from acceptance.planning.config_file import load_config
from acceptance.release.gate import gate
from acceptance.storage import read_evidence
from benchmarks.faults.catalog import CONTROLLED, FAULTS
from benchmarks.faults.fault import Fault


def failures(fault: Fault, folder: Path) -> dict[str, dict[str, str]]:
    """For each depth, the checks that failed, with their messages."""
    if not (folder / "out/run.json").exists():
        print(f"running {fault.name}", file=sys.stderr, flush=True)
        fault.run(folder, fault.depths)
    if fault.check == "wheel.publishable":  # Only the gate enforces it.
        config = load_config(folder / "acceptance.yml")
        verdict = gate(config, [folder / "out"], folder / "dist").verdict
    else:
        verdict = judge_run(read_evidence(folder / "out"))
    return {
        case.name: {c.id: c.message for c in (*verdict.checks, *case.checks) if c.status == "failed"}
        for case in verdict.cases
    }


def caught(fault: Fault, folder: Path) -> list[list[str]]:
    """For each depth, the checks that failed. The expected one counts only if it says what it must."""
    return [
        [check for check, message in failed.items() if check != fault.check or fault.says in message]
        for failed in failures(fault, folder).values()
    ]


def control_status(fault: Fault, folder: Path) -> str:
    if not (folder / "control/out/run.json").exists():
        fault.healthy.run(folder / "control", fault.depths)
    return judge_run(read_evidence(folder / "control/out")).status


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("faults", nargs="*")
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()
    faults = [FAULTS[name] for name in options.faults or FAULTS]
    with ThreadPoolExecutor(options.jobs) as pool:
        results = list(pool.map(lambda fault: caught(fault, options.folder.absolute() / fault.name), faults))
        controlled = [fault for fault in faults if fault in CONTROLLED]
        statuses = pool.map(
            lambda fault: control_status(fault, options.folder.absolute() / fault.name), controlled
        )
        alarms = [
            fault.name for fault, status in zip(controlled, statuses, strict=True) if status != "passed"
        ]
    print("| Fault | Caught at `smoke` by | Caught deeper by |\n|---|---|---|")
    for fault, depths in zip(faults, results, strict=True):
        cells = [", ".join(f"**{c}**" if c == fault.check else c for c in checks) or "-" for checks in depths]
        smoke = cells.pop(0) if fault.depths[0] == "smoke" else ""
        print(f"| {fault.name} | {smoke} | {''.join(cells)} |")
    missed = [
        fault.name for fault, depths in zip(faults, results, strict=True) if fault.check not in depths[-1]
    ]
    tripped = {check for depths in results for check in depths[-1]}
    at_smoke = sum(f.depths[0] == "smoke" and bool(d[0]) for f, d in zip(faults, results, strict=True))
    print(f"\nOf {len(faults)} faults, smoke rejects {at_smoke}.")
    print(f"The expected check rejects {len(faults) - len(missed)}; missed: {missed or 'none'}.")
    print(f"Checks never tripped: {[c for c in (*RUN_CHECKS, *CASE_CHECKS) if c not in tripped] or 'none'}.")
    print(f"Of {len(controlled)} healthy controls, these did not pass: {alarms or 'none'}.")
    return bool(missed or alarms)


if __name__ == "__main__":
    sys.exit(main())
