"""python -m benchmarks.healthy [--jobs N] FOLDER [STACK ...]

Runs the healthy cases, and prints the worst value that each tolerance met, by precision. Stacks that
already have evidence in FOLDER are judged again and not rerun. Exits with 1 unless every case passed.
"""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from acceptance.checks.judge import judge_run
from acceptance.contracts.evidence import Evidence
from acceptance.storage import read_evidence
from benchmarks.healthy.catalog import STACKS
from benchmarks.healthy.worst import table
from benchmarks.stacks import cases


def evidence_of(name: str, folder: Path) -> Evidence:
    if not (folder / "out/run.json").exists():
        print(f"running {name}", file=sys.stderr, flush=True)
        stack = STACKS[name]
        # One thread for each rank, so that stacks can run side by side.
        variables = {"OMP_NUM_THREADS": "1"} | stack.environment.get("env", {})
        environment = stack.environment | {"requirements": stack.requirements, "env": variables}
        cases.write_config(folder, environment, stack.cases)
        cases.run(folder, ["--wheel", stack.wheel(folder / "dist")])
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
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("stacks", nargs="*")
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()
    with ThreadPoolExecutor(options.jobs) as pool:
        runs = list(
            pool.map(lambda n: evidence_of(n, options.folder.absolute() / n), options.stacks or STACKS)
        )
    return not report(runs)


if __name__ == "__main__":
    sys.exit(main())
