"""Reads how a launch ended."""

import re

from acceptance.checks.findings import finding
from acceptance.contracts.evidence import Phase
from acceptance.contracts.launch import Launch, RankExit
from acceptance.contracts.plan import SERVE, TRAIN
from acceptance.contracts.rank import RankEvidence
from acceptance.contracts.verdict import CheckResult

LOST_CURE = "Fetch the evidence again, or run the case again."
# A job that is silent for this share of its timeout hangs, unless its steps take about that long.
_QUIET_SHARE = 1 / 3
_LOADING = (None, "starting", "loading", "starting the server")
_SHORT_OF_MEMORY = re.compile(r"(?i)MemoryError|out of memory|allocate memory|enough memory|bad_alloc")
_COMPILER = re.compile(
    r"/torch/(_inductor/(compile_fx|codecache|async_compile|cpp_builder|graph|scheduler|select_algorithm)"
    r"|_dynamo/(convert_frame|symbolic_convert|output_graph)|utils/cpp_extension)\.py"
    r"|/triton/(compiler/|runtime/(autotuner|build)\.py)"
)
_MORE_MEMORY = "Run again with more free memory."


def probe_cure(error: str, *, killed_for_memory: bool = False) -> str:
    if killed_for_memory or _SHORT_OF_MEMORY.search(error):
        return f"That says nothing about the wheel. {_MORE_MEMORY}"
    if "RefusedSettingError" in error:
        return "That says nothing about the wheel. Correct the case."
    return "That says nothing about the wheel. Run again, and report it if it stays."


def _was_killed_for_memory(phase: Phase, rank: RankExit) -> bool:
    return rank.signal == "SIGKILL" and bool(phase.launch and phase.launch.oom_kills)


def log_of(launch: Launch | None, rank: int | None) -> str:
    who = "the launcher" if rank is None else f"rank {rank}"
    return f"{who} in the {launch.phase} phase" if launch else who


def _main_thread(stack: list[str]) -> list[str]:
    """faulthandler prints the main thread last, with its most recent call first."""
    start = max((at for at, line in enumerate(stack) if "(most recent call first)" in line), default=0)
    return stack[start:]


def _innermost(stack: list[str]) -> list[str]:
    return _main_thread(stack)[:10]


def _is_compiling(phase: Phase, rank: RankExit) -> bool:
    """A second shape makes torch compile once more. A wheel that compiles later does so without end."""
    facts = phase.ranks.get(rank.rank)
    is_early = facts is None or len(facts.steps) < 2
    return is_early and any(map(_COMPILER.search, _main_thread(rank.stack)))


def _probe_failure(phase: Phase, rank: RankExit, how: str) -> CheckResult:
    errors = (error for facts in phase.ranks.values() for error in (facts.error, *facts.errors.values()))
    why = next((f" ({error.splitlines()[0]})" for error in errors if error and not _is_echo(error)), "")
    cure = probe_cure(why, killed_for_memory=_was_killed_for_memory(phase, rank))
    message = f"Rank {rank.rank} {how} in the probe's own work, at '{rank.stage}'{why}. {cure}"
    return finding(
        "not-run", message, ranks=[rank.rank], log=rank.log_tail, log_of=log_of(phase.launch, rank.rank)
    )


def _is_echo(error: str | None) -> bool:
    """When one rank dies the others lose their connection to it. A signal or another error came first."""
    return any(words in (error or "") for words in ("by peer", "PeerError", "NCCL"))


def _hang(phase: Phase, launch: Launch) -> CheckResult:
    hung = [rank for rank in launch.ranks if rank.stack] or launch.ranks
    timed_out = launch.ending == "timeout"
    patience = max(_QUIET_SHARE * launch.timeout, 2 * (launch.slowest or 0))
    if timed_out and launch.quiet is not None and launch.quiet <= patience:
        message = (
            f"The job was still making progress, at '{hung[0].stage or 'starting'}', when its timeout of "
            f"{launch.timeout:g} s ran out. Raise 'timeout', or run again on a quieter machine."
        )
        return finding("not-run", message)
    # Not while it records a step: that is where a kernel that hangs is first waited for.
    if own := [rank for rank in launch.ranks if rank.probe in ("analysing", "failed")]:
        return _probe_failure(phase, own[0], "made no progress")
    limit = launch.timeout if timed_out else launch.stall
    # Later launches load what the first one has loaded in time.
    loads = launch.phase in (TRAIN, SERVE) and all(rank.stage in _LOADING for rank in launch.ranks)
    loads_the_reference = any((rank.stage or "").endswith(" model") for rank in launch.ranks)
    if loads or loads_the_reference:
        message = (
            f"The job was still loading, and silent, when its limit of {limit:g} s ran out. A large model on "
            f"a slow disk looks the same as a hang. Raise '{'timeout' if timed_out else 'stall'}', or read "
            "the rank's stack in the evidence."
        )
        return finding("not-run", message, log=_innermost(hung[0].stack), log_of=log_of(launch, hung[0].rank))
    if compiling := [rank for rank in launch.ranks if _is_compiling(phase, rank)]:
        message = (
            f"The job was compiling its first kernels when its limit of {limit:g} s ran out. "
            f"Raise '{'timeout' if timed_out else 'stall'}'."
        )
        stack = _innermost(compiling[0].stack)
        return finding("not-run", message, log=stack, log_of=log_of(launch, compiling[0].rank))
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
        log_of=log_of(launch, hung[0].rank),
    )


def _ended_while_loading(phase: Phase, rank: RankExit, error: str) -> CheckResult | None:
    """Whether a model fits is up to the host, and no wheel sends itself SIGKILL."""
    if rank.stage not in _LOADING:
        return None
    if _was_killed_for_memory(phase, rank) or (_SHORT_OF_MEMORY.search(error) and "CUDA" not in error):
        message = f"Rank {rank.rank} ran out of the host's memory while loading. {_MORE_MEMORY}"
    elif rank.signal == "SIGKILL":
        message = f"Rank {rank.rank} got SIGKILL while loading, from outside the run. Run again."
    else:
        return None
    return finding(
        "not-run", message, ranks=[rank.rank], log=rank.log_tail, log_of=log_of(phase.launch, rank.rank)
    )


def _outside_the_candidates(facts: RankEvidence | None) -> str:
    """A server's traceback is in a process of its own."""
    if facts is None or facts.error_in != [] or facts.phase == SERVE:
        return ""
    if (facts.error or "").startswith(("SystemExit", "PeerError")):
        return ""
    return " Its traceback never enters a candidate, so look at the script and the dependencies too."


def _crash(phase: Phase, culprits: list[RankExit]) -> CheckResult:
    def is_echo(rank: RankExit) -> bool:
        return rank.rank in phase.ranks and _is_echo(phase.ranks[rank.rank].error)

    first = min(culprits, key=is_echo)
    facts = phase.ranks.get(first.rank)
    how = f"died of {first.signal}" if first.signal else f"exited with {first.exit_code}"
    if first.probe in ("analysing", "failed") or (first.probe and first.signal in ("SIGKILL", "SIGSEGV")):
        return _probe_failure(phase, first, how)
    if trouble := _ended_while_loading(phase, first, facts.error or "" if facts else ""):
        return trouble
    why = f": {facts.error.splitlines()[0]}" if facts and facts.error else ""
    if facts and facts.state == "non-finite":
        why = ", because the probe stopped all ranks on a non-finite value"
    return finding(
        "failed",
        f"Rank {first.rank} {how} at '{first.stage or 'starting'}'{why}.{_outside_the_candidates(facts)}",
        observed=first.signal or f"exit code {first.exit_code}",
        limit="exit code 0",
        ranks=(rank.rank for rank in culprits if is_echo(rank) == is_echo(first)),
        log=first.log_tail,
        log_of=log_of(phase.launch, first.rank),
    )


def launch_problem(phase: Phase) -> CheckResult | None:
    """None if every rank exited with 0 in time, or waited for the SIGTERM of a resume test."""
    launch = phase.launch
    if launch is None:
        return finding("not-run", f"{'; '.join(phase.unreadable) or 'launch.json is missing'}. {LOST_CURE}")
    if launch.trouble or launch.ending == "cancelled":
        return finding("not-run", launch.trouble or "The run was cancelled during this launch.")
    if launch.ending in ("timeout", "stalled"):
        return _hang(phase, launch)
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
            log_of=log_of(launch, None),
        )
    return None
