"""Did the job run, on every rank, to its end?"""

from collections import Counter

from acceptance.checks.case_facts import CaseFacts
from acceptance.checks.declaration import check
from acceptance.checks.findings import NotRunError, finding
from acceptance.checks.launches import LOST_CURE, launch_problem, log_of
from acceptance.checks.reads import Read
from acceptance.contracts.plan import TRAIN
from acceptance.contracts.rank import RankEvidence
from acceptance.contracts.verdict import CheckResult

# An fp16 scaler starts at 65536 and finds its level by skipping steps. Recipes start it here instead.
_SETTLED_SCALE = 2.0**10


@check("job.exit", "smoke", for_servers=True)
def job_exit(case: CaseFacts) -> CheckResult:
    problem = launch_problem(case.phase())
    return problem or finding(
        "passed", f"All {case.world_size(case.plan.settings.main_phase)} rank(s) exited with 0 in time."
    )


def _file_problem(case: CaseFacts, name: str) -> CheckResult | None:
    phase, size = case.phases[name], case.world_size(name)
    launch = phase.launch
    if launch is None:
        return None
    if (launch.run_id, launch.identity, launch.phase) != (case.run.run_id, case.identity, name):
        return finding("failed", f"{name}/launch.json belongs to another run, launch or training identity.")
    for number, facts in phase.ranks.items():
        if why := "a rank that was not planned" if number >= size else case.foreign(name, number, facts):
            return finding("failed", f"{name}/rank-{number}.json belongs to {why}.", ranks=[number])
    if phase.unreadable:
        return finding("not-run", f"In the {name} launch, {phase.unreadable[0]}. {LOST_CURE}")
    # A rank that never started is job.exit's to report.
    started = {rank.rank for rank in launch.ranks if rank.stage}
    expected = started if launch_problem(phase) else set(range(size))
    if absent := sorted(expected - phase.ranks.keys()):
        # The probe writes it before the wheel is imported, so the wheel is not why it is gone.
        message = f"{name}/rank-{absent[0]}.json is missing. {LOST_CURE}"
        return finding("not-run", message, observed=len(phase.ranks), limit=size, ranks=absent)
    return None


def is_mixed_up(case: CaseFacts) -> bool:
    """Whether files of another run or launch lie in the evidence. That refuses it, and not the wheel."""
    return any((problem := _file_problem(case, name)) and problem.status == "failed" for name in case.phases)


def _left_early(case: CaseFacts) -> list[int]:
    launch = case.phase().launch
    clean = [rank.rank for rank in launch.ranks if rank.exit_code == 0 and not rank.probe] if launch else []
    return [rank for rank, facts in case.present().items() if rank in clean and facts.state != "finished"]


@check("ranks.complete", "smoke", for_servers=True)
def ranks_complete(case: CaseFacts) -> CheckResult:
    size, launch = case.plan.settings.ranks, case.phase().launch
    if launch is None or launch.trouble or launch.ending == "cancelled":
        raise NotRunError(job_exit(case).message)
    early = _left_early(case)
    for name in case.phases:
        if (problem := _file_problem(case, name)) and not early:
            return problem
    if early:
        stages = {rank.rank: rank for rank in launch.ranks}
        message = (
            f"Rank {early[0]} exited with 0 at '{stages[early[0]].stage}', before its report was complete."
        )
        return finding(
            "failed",
            message,
            observed=size - len(early),
            limit=size,
            ranks=early,
            log=stages[early[0]].log_tail,
            log_of=log_of(launch, early[0]),
        )
    if case.plan.settings.serve:
        return finding("passed", "The server's report is from this run.")
    for rank, setup in case.setups.items():
        found = (setup.group.size, setup.group.rank) if setup.group else (1, 0)
        if found != (size, rank):
            message = f"Rank {rank} trained as rank {found[1]} of a group of {found[0]}, not {size}."
            return finding("failed", message, observed=found[0], limit=size, ranks=[rank])
    return finding("passed", f"Ranks 0 to {size - 1} reported, from one group and this run.", observed=size)


def _misplaced(case: CaseFacts) -> CheckResult | None:
    """Ranks that all ran on one machine would leave the way between machines untried."""
    settings, launch = case.plan.settings, case.phase().launch
    if settings.nodes == 1:
        return None
    hosts = {rank: facts.host for rank, facts in case.present().items()}
    names = {node.name for node in launch.nodes} if launch else set()
    if len(names) != settings.nodes or not names.issuperset(hosts.values()):
        return finding(
            "not-run", f"The evidence does not name the case's {settings.nodes} nodes. {LOST_CURE}"
        )
    due = settings.ranks // settings.nodes
    for name, count in Counter(hosts.values()).items():
        if count > due:
            ranks = [rank for rank, host in hosts.items() if host == name]
            message = f"{count} ranks ran on node {name}, and each node is to have {due}."
            return finding("failed", message, observed=count, limit=due, ranks=ranks)
    return None


@check("ranks.devices", "smoke", "setup")
def ranks_devices(case: CaseFacts) -> CheckResult:
    planned, launch = case.plan.settings.device, case.phase().launch
    holders: dict[str | None, int] = {}
    for rank, setup in case.setups.items():
        device = setup.device
        if device.type != planned:
            message = f"Rank {rank} trained on {device.type}, not on {planned}."
            return finding("failed", message, observed=device.type, limit=planned, ranks=[rank])
        # CUDA may name a MIG instance by its parent. It was the one device that the rank could see.
        instance = launch is not None and len(launch.lease) == 1 and launch.lease[0].startswith("MIG-")
        if planned == "cuda" and not instance and (launch is None or device.uuid not in launch.lease):
            return finding("failed", f"Rank {rank} used {device.uuid}, which was not leased.", ranks=[rank])
        if planned == "cuda" and (first := holders.setdefault(device.uuid, rank)) != rank:
            return finding("failed", f"Ranks {first} and {rank} shared {device.uuid}.", ranks=[first, rank])
    if problem := _misplaced(case):
        return problem
    where = f", on {', '.join(node.name for node in launch.nodes)}" if launch and launch.nodes else ""
    what = "had its own leased GPU" if planned == "cuda" else "ran on the CPU"
    return finding("passed", f"Each rank {what}{where}.")


def _count_problem(case: CaseFacts, facts: RankEvidence) -> tuple[str, int, int] | None:
    skipped = [step for step in facts.steps if step.skipped_at_scale is not None]
    real, counted = len(facts.steps) - len(skipped), len(facts.steps)
    planned = case.expected.steps or (facts.trainer.planned_steps if facts.trainer else max(counted, 1))
    for step in skipped:
        if (step.skipped_at_scale or 0) <= _SETTLED_SCALE or not real:
            return (
                f"skipped step {step.number} on an fp16 overflow, at scale {step.skipped_at_scale:g}",
                real,
                planned,
            )
    if counted != planned:
        reported = f", and reported {facts.trainer.reported_steps}" if facts.trainer else ""
        return f"made {counted} optimizer step(s) of {planned} planned{reported}", counted, planned
    if facts.trainer and facts.trainer.reported_steps != counted:
        return f"reported {facts.trainer.reported_steps} step(s), and made {counted}", counted, planned
    if facts.trainer and not facts.trainer.ended:
        return "never reached the end of training", counted, planned
    if facts.unstepped_batches:
        return f"left {facts.unstepped_batches} micro-batch(es) without an optimizer step", counted, planned
    return None


@check(
    "steps.completed",
    "smoke",
    "unstepped_batches",
    Read("trainer", nullable=True),
    Read("trainer", when="reports_steps"),
)
def steps_completed(case: CaseFacts) -> CheckResult:
    early = _left_early(case)
    ended = {rank: facts for rank, facts in case.present().items() if facts.state in ("trained", "finished")}
    if early:
        made = len(case.present()[early[0]].steps)
        return finding("failed", f"Rank {early[0]} left after {made} step(s).", observed=made, ranks=early)
    problems = {rank: problem for rank, facts in ended.items() if (problem := _count_problem(case, facts))}
    for rank, (what, observed, planned) in problems.items():
        return finding("failed", f"Rank {rank} {what}.", observed=observed, limit=planned, ranks=problems)
    counts = {rank: len(facts.steps) for rank, facts in case.ranks(TRAIN).items()}
    if len(ended) < len(counts):
        raise NotRunError("Training did not finish.")
    if len(set(counts.values())) > 1:
        return finding("failed", f"Ranks made different numbers of steps: {counts}.", ranks=counts)
    if not (case.expected.steps or ended[0].trainer):
        message = f"{counts[0]} step(s) were made on every rank. The case plans no number of steps."
        return finding("passed", message, observed=counts[0])
    return finding(
        "passed", f"{counts[0]} step(s) were planned and made.", observed=counts[0], limit=counts[0]
    )
