"""python -m benchmarks.healthy [--jobs N] FOLDER [STACK ...]

Runs the healthy cases, and prints the worst value that each tolerance met, by precision. Stacks that
already have evidence in FOLDER are judged again and not rerun. Exits with 1 unless every case passed.
"""

import argparse
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from acceptance.checks.judge import case_facts, judge_run
from acceptance.checks.tolerances import TOLERANCES
from acceptance.contracts.evidence import Evidence
from acceptance.storage import read_evidence
from benchmarks.healthy.catalog import STACKS
from benchmarks.stacks import cases

PRECISIONS = ("fp32", "fp16", "bf16")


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


def measurements(evidence: Evidence):
    """Each passed case's precision, with the name and value of everything that has a tolerance."""
    for plan, case in zip(evidence.run.cases, judge_run(evidence).cases, strict=True):
        if case.status != "passed" or plan.settings.depth != "full" or plan.settings.serve:
            continue
        facts = case_facts(evidence, plan, plan.policy)
        ranks = [rank for phase in facts.phases.values() for rank in phase.ranks.values()]
        values = {c.id: c.observed for c in case.checks if c.id in (*TOLERANCES, "resume.continuity")}
        values["grad.replay, one tensor"] = max(r.worst[0].error for rank in ranks for r in rank.replay or ())
        updates = (update for rank in ranks if rank.coverage for update in rank.coverage.updates)
        values["adapter.moved, one update"] = max((update.error for update in updates), default=None)
        values["resume.continuity, B"] = max(rank.final_distance or 0 for rank in ranks)
        falls = next(check for check in case.checks if check.id == "loss.falls")
        values["loss.falls, limit / drop"] = falls.limit / falls.observed
        yield from ((facts.precision, name, value) for name, value in values.items() if value is not None)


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
    verdicts = [judge_run(evidence) for evidence in runs]
    for verdict in verdicts:
        for name, checks in [
            ("(run)", verdict.checks),
            *((case.name, case.checks) for case in verdict.cases),
        ]:
            for check in checks:
                if check.status in ("failed", "not-run") or (check.id, check.status) == (
                    "grad.slope",
                    "not-applicable",
                ):
                    print(f"{name}: {check.id} {check.status}: {check.message} ({check.observed})")
    worst = defaultdict(float)
    for precision, name, value in (entry for evidence in runs for entry in measurements(evidence)):
        worst[name, precision] = max(worst[name, precision], value)
    print(f"| Worst healthy value | {' | '.join(PRECISIONS)} |\n|---|---|---|---|")
    for name in dict.fromkeys(name for name, _ in worst):
        print(f"| {name} | {' | '.join(f'{worst[name, precision]:.1e}' for precision in PRECISIONS)} |")
    statuses = [case.status for verdict in verdicts for case in verdict.cases]
    print(f"\n{statuses.count('passed')} of {len(statuses)} healthy cases passed.")
    return any(verdict.status != "passed" for verdict in verdicts)


if __name__ == "__main__":
    sys.exit(main())
