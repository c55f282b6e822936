"""Reads how a launch ended."""

from acceptance.checks.findings import finding
from acceptance.contracts.evidence import Phase
from acceptance.contracts.launch import Launch, RankExit
from acceptance.contracts.verdict import CheckResult


def _innermost(stack: list[str]) -> list[str]:
    """faulthandler prints the main thread last, with its most recent call first."""
    start = max((at for at, line in enumerate(stack) if "(most recent call first)" in line), default=0)
    return stack[start : start + 10]


def _hang(launch: Launch) -> CheckResult:
    hung = [rank for rank in launch.ranks if rank.stack] or launch.ranks
    timed_out = launch.ending == "timeout"
    limit = launch.timeout if timed_out else launch.stall
    what = (
        f"did not end within its timeout of {limit:g} s" if timed_out else f"made no progress for {limit:g} s"
    )
    stages = "; ".join(f"rank {rank.rank} was at '{rank.stage or 'starting'}'" for rank in hung[:8])
    stacks = [line for rank in hung[:4] for line in (f"Stack of rank {rank.rank}:", *_innermost(rank.stack))]
    return finding(
        "failed",
        f"The job {what}: {stages}.",
        observed=f"{launch.seconds:g} s",
        limit=f"{limit:g} s",
        ranks=(rank.rank for rank in hung),
        log=[*hung[0].log_tail[-5:], *stacks],
    )


def _crash(phase: Phase, culprits: list[RankExit]) -> CheckResult:
    # When one rank dies the others lose their connection to it. A signal or another error came first.
    def is_echo(rank: RankExit) -> bool:
        error = phase.ranks[rank.rank].error if rank.rank in phase.ranks else None
        return any(words in (error or "") for words in ("by peer", "PeerError", "NCCL"))

    first = min(culprits, key=is_echo)
    facts = phase.ranks.get(first.rank)
    how = f"died of {first.signal}" if first.signal else f"exited with {first.exit_code}"
    why = f": {facts.error.splitlines()[0]}" if facts and facts.error else ""
    if facts and facts.state == "non-finite":
        why = ", because the probe stopped all ranks on a non-finite value"
    return finding(
        "failed",
        f"Rank {first.rank} {how} at '{first.stage or 'starting'}'{why}.",
        observed=first.signal or f"exit code {first.exit_code}",
        limit="exit code 0",
        ranks=(rank.rank for rank in culprits if is_echo(rank) == is_echo(first)),
        log=first.log_tail,
    )


def launch_problem(phase: Phase) -> CheckResult | None:
    """None if every rank exited with 0 in time, or waited for the SIGTERM of a resume test."""
    launch = phase.launch
    if launch is None:
        return finding("not-run", "; ".join(phase.unreadable) or "launch.json is missing.")
    if launch.trouble or launch.ending == "cancelled":
        return finding("not-run", launch.trouble or "The run was cancelled during this launch.")
    if launch.ending in ("timeout", "stalled"):
        return _hang(launch)
    if launch.ending == "interrupted":
        return None
    failed = [rank for rank in launch.ranks if rank.exit_code != 0]
    if culprits := [rank for rank in failed if not rank.stopped]:
        return _crash(phase, culprits)
    if failed or launch.exit_code != 0:
        return finding(
            "failed",
            f"The launcher exited with {launch.exit_code} before its ranks had finished.",
            observed=f"exit code {launch.exit_code}",
            limit="exit code 0",
            ranks=(rank.rank for rank in failed),
            log=launch.log_tail,
        )
    return None
