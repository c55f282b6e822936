"""python -m benchmarks.faults [--jobs N] [--shard I/N] FOLDER [FAULT ...]

Runs each fault at its depths, and prints which checks caught it. Faults that have finished
in FOLDER are judged again and not rerun. Exits with 1 if the expected check missed one,
or if a healthy control did not pass.
"""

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
from benchmarks.running import ensure_run, parse_options


def caught(fault: Fault, folder: Path) -> list[list[str]]:
    """For each depth, the checks that failed. The expected one counts only if it says what it must."""
    if fault.check == "wheel.publishable":  # Only the gate enforces it.
        config = load_config(folder / "acceptance.yml")
        verdict = gate(config, [folder / "out"], folder / "dist").verdict
    else:
        verdict = judge_run(read_evidence(folder / "out"))
    return [
        [check.id for check in (*verdict.checks, *case.checks) if fault.is_caught_by(check)]
        for case in verdict.cases
        if case.name not in fault.others
    ]


def control_status(folder: Path) -> str:
    return judge_run(read_evidence(folder / "control/out")).status


def _run(fault: Fault, folder: Path) -> None:
    ensure_run(folder, lambda: fault.run(folder, fault.depths))
    if fault in CONTROLLED:
        ensure_run(folder / "control", lambda: fault.healthy.run(folder / "control", fault.depths))


def _report(faults: list[Fault], folder: Path) -> bool:
    """Returns whether each fault was caught, and each control passed."""
    results = {fault.name: caught(fault, folder / fault.name) for fault in faults}
    print("| Fault | Caught at `smoke` by | Caught deeper by |\n|---|---|---|")
    for fault in faults:
        cells = [
            ", ".join(f"**{check}**" if check == fault.check else check for check in checks) or "-"
            for checks in results[fault.name]
        ]
        smoke = cells.pop(0) if fault.depths[0] == "smoke" else ""
        print(f"| {fault.name} | {smoke} | {''.join(cells)} |")
    missed = [fault.name for fault in faults if fault.check not in results[fault.name][-1]]
    tripped = {check for depths in results.values() for check in depths[-1]}
    at_smoke = sum(fault.depths[0] == "smoke" and bool(results[fault.name][0]) for fault in faults)
    controlled = [fault.name for fault in faults if fault in CONTROLLED]
    alarms = [name for name in controlled if control_status(folder / name) != "passed"]
    print(f"\nOf {len(faults)} faults, smoke rejects {at_smoke}.")
    print(f"The expected check stops {len(faults) - len(missed)}; missed: {missed or 'none'}.")
    print(f"Checks never tripped: {[c for c in (*RUN_CHECKS, *CASE_CHECKS) if c not in tripped] or 'none'}.")
    print(f"Of {len(controlled)} healthy controls, these did not pass: {alarms or 'none'}.")
    return not (missed or alarms)


def main() -> int:
    options = parse_options(__doc__, FAULTS)
    faults = [FAULTS[name] for name in options.names]
    # Neighbours then borrow the same environments.
    in_order = sorted(faults, key=lambda fault: str(fault.environment_section()))
    with ThreadPoolExecutor(options.jobs) as pool:
        list(pool.map(lambda fault: _run(fault, options.folder / fault.name), in_order))
    return not _report(faults, options.folder)


if __name__ == "__main__":
    sys.exit(main())
