"""python -m benchmarks.healthy [--jobs N] [--shard I/N] FOLDER [STACK ...]

Runs the healthy cases, and prints the worst value that each tolerance met, by precision. Stacks that
have finished in FOLDER are judged again and not rerun. Exits with 1 unless every case passed.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from acceptance.checks.judge import judge_run
from acceptance.contracts.evidence import Evidence
from acceptance.storage import read_evidence
from benchmarks.healthy.catalog import STACKS
from benchmarks.healthy.worst import table
from benchmarks.running import ensure_run, parse_options
from benchmarks.stacks import cases


def _run(name: str, folder: Path) -> None:
    stack = STACKS[name]
    # One thread for each rank, so that stacks can run side by side.
    variables = {"OMP_NUM_THREADS": "1"} | stack.environment.get("env", {})
    environment = stack.environment | {"requirements": stack.requirements, "env": variables}
    cases.write_config(folder, environment, stack.cases)
    cases.run(folder, ["--wheel", stack.wheel(folder / "dist")])


def evidence_of(name: str, folder: Path) -> Evidence:
    ensure_run(folder, lambda: _run(name, folder))
    return read_evidence(folder / "out")


def report(runs: list[Evidence]) -> bool:
    """Prints what did not pass, and the worst values. Returns whether all passed."""
    verdicts = [judge_run(evidence) for evidence in runs]
    for verdict in verdicts:
        for name, checks in [
            ("(run)", verdict.checks),
            *((case.name, case.checks) for case in verdict.cases),
        ]:
            for check in checks:
                declined = check.status == "not-applicable" and check.id in ("grad.slope", "model.layers")
                if declined or check.status in ("failed", "not-run"):
                    print(f"{name}: {check.id} {check.status}: {check.message} ({check.observed})")
    statuses = [case.status for verdict in verdicts for case in verdict.cases]
    print(f"{table(runs)}\n\n{statuses.count('passed')} of {len(statuses)} healthy cases passed.")
    return all(verdict.status == "passed" for verdict in verdicts)


def main() -> int:
    options = parse_options(__doc__, STACKS)
    # Neighbours then borrow the same environments.
    names = sorted(options.names, key=lambda name: STACKS[name].requirements)
    with ThreadPoolExecutor(options.jobs) as pool:
        runs = list(pool.map(lambda name: evidence_of(name, options.folder / name), names))
    return not report(runs)


if __name__ == "__main__":
    sys.exit(main())
