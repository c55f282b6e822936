"""Does training stay within its budgets of time and memory?"""

from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass

from acceptance.checks.case_facts import CaseFacts
from acceptance.checks.declaration import check
from acceptance.checks.findings import NotRunError, exceeds, finding
from acceptance.checks.launches import launch_problem
from acceptance.checks.reads import Read
from acceptance.contracts.plan import AGAIN, UNCACHED
from acceptance.contracts.rank import Performance
from acceptance.contracts.verdict import CheckResult

MIB = 2**20
_LEAST_GROWTH, _GROWTH_SHARE = 1 * MIB, 0.002


class WrongLengthError(NotRunError):
    """The trainer did not cut its rows as it was asked to."""


@dataclass(frozen=True)
class Measured:
    length: int | None
    ranks: dict[int, Performance]
    shared: bool
    """Whether a stranger was on its GPUs."""

    def ensure_undisturbed(self) -> None:
        if self.shared:
            raise NotRunError(f"{self.where} it was too slow, with a stranger on its GPUs. Run again.")

    @property
    def where(self) -> str:
        return f"At length {self.length}" if self.length else "On the script's own rows"

    @property
    def seconds(self) -> float:
        return max(facts.median_step_seconds for facts in self.ranks.values())

    @property
    def peaks(self) -> dict[str, int]:
        kinds = {
            kind: [getattr(f, f"peak_{kind}") for f in self.ranks.values()]
            for kind in ("allocated", "reserved", "host")
        }
        return {kind: max(sizes) for kind, sizes in kinds.items() if None not in sizes}


def _measured(case: CaseFacts, phase: str, length: int | None) -> Measured | CheckResult:
    if problem := launch_problem(case.phase(phase)):
        return problem.model_copy(update={"message": f"In the {phase} launch: {problem.message}"})
    shared = bool((launch := case.phase(phase).launch) and launch.strangers)
    return Measured(length, case.each("perf", lambda facts: facts.perf, phase), shared)


def measurements(case: CaseFacts) -> list[Measured] | CheckResult:
    """For each length, the faster launch if there were two; or what kept one from ending."""
    found = []
    for name, length in case.plan.settings.perf_phases.items():
        tries = []
        for phase in (name, *[name + AGAIN] * (name + AGAIN in case.phases)):
            if isinstance(measured := _measured(case, phase, length), CheckResult):
                return measured
            tries.append(measured)
        whole = case.plan.settings.sequence_parallel == 1
        for facts in (facts for measured in tries for facts in measured.ranks.values() if length and whole):
            if (facts.shortest_row, facts.longest_row) != (length, length):
                raise WrongLengthError(
                    f"Rows had {facts.shortest_row} to {facts.longest_row} tokens, "
                    f"where {length} were asked for."
                )
        found.append(min(tries, key=lambda measured: measured.seconds))
    return found


@check("perf.throughput", "opt-in", Read("perf", "perf"), opt_in="perf")
def perf_throughput(case: CaseFacts) -> CheckResult:
    if isinstance(found := measurements(case), CheckResult):
        return found
    budgets, limited = case.policy.budgets, False
    for measured in found:
        least, most = (
            budgets.limit(name, measured.length) for name in ("min_tokens_per_second", "max_step_time")
        )
        limited |= least is not None or most is not None
        for rank, facts in measured.ranks.items():
            if least is not None and exceeds(least, facts.tokens_per_second):
                measured.ensure_undisturbed()
                message = f"{measured.where}, rank {rank} trains too few tokens per second."
                return finding("failed", message, observed=facts.tokens_per_second, limit=least, ranks=[rank])
            if most is not None and exceeds(facts.median_step_seconds, most):
                measured.ensure_undisturbed()
                message = f"{measured.where}, rank {rank}'s median step takes too many seconds."
                return finding(
                    "failed", message, observed=facts.median_step_seconds, limit=most, ranks=[rank]
                )
    figures = " ".join(
        f"{m.where}: {m.seconds:.3g} s a step, "
        f"{min(f.tokens_per_second for f in m.ranks.values()):,.0f} tokens/s a rank."
        for m in found
    )
    return (
        finding("passed", figures) if limited else finding("not-applicable", f"No budget is set. {figures}")
    )


def _memory_figures(
    case: CaseFacts, length: int | None, facts: Performance
) -> Iterator[tuple[str, int, float | None]]:
    budgets = case.policy.budgets
    growth = budgets.limit("max_growth_per_step", length)
    for kind in ("allocated", "reserved", "host"):
        if (peak := getattr(facts, f"peak_{kind}")) is None:
            if budgets.limit(f"max_{kind}_memory", length) is not None:
                raise NotRunError(f"No {kind} GPU memory was measured.")
            continue
        if (grown := getattr(facts, f"{kind}_growth", None)) is not None:
            allowed = max(_LEAST_GROWTH, _GROWTH_SHARE * peak) if growth is None else growth
            yield f"leaks: its {kind} memory grows with every step", grown, allowed
        yield f"peaks at too much {kind} memory", peak, budgets.limit(f"max_{kind}_memory", length)


def _without_kernel_caches(case: CaseFacts) -> list[Measured] | CheckResult:
    """The measurements, with the host's growth from the uncached launch wherever there was one."""
    if isinstance(found := measurements(case), CheckResult):
        return found
    for name, measured in zip(case.plan.settings.perf_phases, found, strict=True):
        if name + UNCACHED in case.phases:
            if isinstance(uncached := _measured(case, name + UNCACHED, measured.length), CheckResult):
                return uncached
            for rank, facts in measured.ranks.items():
                measured.ranks[rank] = copy(facts)
                measured.ranks[rank].host_growth = uncached.ranks[rank].host_growth
    return found


@check("perf.memory", "opt-in", Read("perf", "perf"), opt_in="perf")
def perf_memory(case: CaseFacts) -> CheckResult:
    if isinstance(found := _without_kernel_caches(case), CheckResult):
        return found
    for measured in found:
        for rank, facts in measured.ranks.items():
            for what, size, limit in _memory_figures(case, measured.length, facts):
                if limit is not None and size > limit:
                    observed, allowed = (f"{figure / MIB:,.1f} MiB" for figure in (size, limit))
                    return finding(
                        "failed",
                        f"{measured.where}, rank {rank} {what}.",
                        observed=observed,
                        limit=allowed,
                        ranks=[rank],
                    )
    peaks = (
        f"{m.where}: {', '.join(f'{size / MIB:,.0f} MiB {kind}' for kind, size in m.peaks.items())}."
        for m in found
    )
    return finding("passed", f"Memory is steady. {' '.join(peaks)}")
