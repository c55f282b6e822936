"""The worst value that each tolerance met in healthy runs."""

from collections.abc import Iterable, Iterator

from acceptance.checks.catalog import TOLERANCES
from acceptance.checks.judge import case_facts, judge_run
from acceptance.contracts.evidence import Evidence

Measurement = tuple[str, str, float, float | None]
"""What was measured, the precision, the value and its limit."""


def measurements(evidence: Evidence) -> Iterator[Measurement]:
    for plan, case in zip(evidence.run.cases, judge_run(evidence).cases, strict=True):
        facts = case_facts(evidence, plan, plan.policy)
        ranks = [rank for phase in facts.phases.values() for rank in phase.ranks.values()]
        if not any(rank.setup for rank in ranks):
            continue
        judged = {c.id: c for c in case.checks if c.status in ("passed", "failed")}
        for name in (*TOLERANCES, "resume.continuity"):
            if (check := judged.get(name)) and isinstance(check.observed, float):
                yield (
                    name,
                    facts.precision,
                    check.observed,
                    check.limit if isinstance(check.limit, float) else None,
                )
        falls = judged.get("loss.falls")
        # Where the updates are too small to show a drop, the check gives the loss and its ceiling.
        has_fallen = falls and falls.observed and falls.observed >= falls.limit
        others = {
            "grad.replay, one tensor": [
                one.error for r in ranks for step in r.replay or () for one in step.worst
            ],
            "adapter.moved, one update": [
                one.error for r in ranks if r.coverage for one in r.coverage.updates
            ],
            "resume.continuity, B": [r.final_distance for r in ranks if r.final_distance is not None],
            "loss.falls, limit / drop": [falls.limit / falls.observed] if has_fallen else [],
        }
        yield from ((name, facts.precision, max(values), None) for name, values in others.items() if values)


def table(runs: Iterable[Evidence]) -> str:
    """Where limits differ between cases, the worst value is the one nearest to its own."""
    found: dict[str, dict[str, list[tuple[float, float | None]]]] = {}
    for name, precision, value, limit in (entry for evidence in runs for entry in measurements(evidence)):
        found.setdefault(name, {"fp32": [], "fp16": [], "bf16": []})[precision].append((value, limit))

    def cell(pairs: list[tuple[float, float | None]]) -> str:
        if not pairs:
            return "-"
        value, limit = max(pairs, key=lambda pair: pair[0] / (pair[1] or 1))
        return f"{value:.1e}" + (f" of {limit:.1e}" if limit else "")

    rows = [f"| {name} | {' | '.join(map(cell, own.values()))} |" for name, own in found.items()]
    return "\n".join(
        ["| Worst healthy value, of its limit | fp32 | fp16 | bf16 |", "|---|---|---|---|", *rows]
    )
