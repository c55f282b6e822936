"""One launch of a case's ranks, from the job file to the published evidence."""

import json
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from acceptance.checks.launches import launch_problem
from acceptance.contracts.base import EVIDENCE_FORMAT
from acceptance.contracts.evidence import Phase
from acceptance.contracts.launch import Ending, Launch
from acceptance.contracts.plan import SERVE
from acceptance.errors import RunnerError
from acceptance.pipeline.checkpoints import mark_complete, why_not_resumable
from acceptance.scheduling.gpu_monitor import GpuMonitor
from acceptance.scheduling.host_faults import cluster_glitch, host_lack, oom_kills, unfit_host
from acceptance.scheduling.launchers import free_port
from acceptance.scheduling.leases import Lease
from acceptance.scheduling.logs import last_lines, ran_out_of_disk, ran_out_of_gpu_memory, read_end
from acceptance.scheduling.processes import Invocation, Tree, running
from acceptance.scheduling.signals import shielded
from acceptance.scheduling.slurm.steps import Step, step
from acceptance.scheduling.supervisor import Supervisor
from acceptance.scheduling.warm import ForkedRanks, WarmProcess, forked
from acceptance.storage import count_fields, read_phase, read_regular, write_atomically, write_document

_LOG_BYTES = 4 * 2**20
_MOST_FILES = 256
_SIGNALLED = (-9, -15, 128 + 9, 128 + 15)


@dataclass(frozen=True)
class Site:
    """What all launches of a case share."""

    lease: Lease
    holds: list[int]
    timeout: float
    stall: float
    evidence: Path
    redact: Callable[[str], str]
    folder: Path
    """The case's."""
    torch_cuda: int | None = None
    """The major version of CUDA that the environment's torch was built for."""
    states_gpu_memory: bool = False
    """Whether the case says how much it needs, and so got GPUs that are large enough."""
    states_host_memory: bool = False
    inputs: Sequence[Path] = ()
    """What a job reads outside that folder."""
    control: Callable[[int], str | None] | None = None
    """Takes a number of nodes, and returns what goes wrong there with torch alone."""


def _publish_rank_file(source: Path, target: Path, redact: Callable[[str], str]) -> None:
    try:
        text = read_regular(source).decode(errors="replace")
    except OSError as error:
        text = json.dumps(f"withheld: {error.strerror}")
    with suppress(ValueError, KeyError, TypeError, AttributeError):  # The judge reports a broken file.
        facts = json.loads(text)
        facts["errors"] = {name: redact(error) for name, error in facts["errors"].items()}
        facts["error"] = facts.get("error") and redact(facts["error"])
        if answer := facts.get("answer"):
            answer |= {key: redact(answer[key]) for key in ("text", "problem") if answer.get(key)}
        facts["field_count"] = count_fields(facts)
        text = json.dumps(facts, separators=(",", ":"))
    write_atomically(target, text + "\n")


def _publish(folder: Path, target: Path, redact: Callable[[str], str]) -> None:
    """Ranks write to scratch, so that what they print is masked before it reaches the output."""
    for source in sorted(folder.glob("rank-*.json"))[:_MOST_FILES]:
        _publish_rank_file(source, target / source.name, redact)
    logs = (folder / "launcher.log", *folder.glob("rank-*.log"), *folder.glob("rank-*.stack"))
    for source in logs[:_MOST_FILES]:
        if (text := read_end(source, _LOG_BYTES)) or source.suffix == ".log":
            write_atomically(target / source.name, redact(text))


def _ended_from_outside(record: Launch) -> bool:
    """No rank failed by itself, and the launcher was signalled: a `docker stop`, say."""
    signalled = record.exit_code in _SIGNALLED or any(
        "death signal" in line or "got signal" in line for line in record.log_tail
    )
    return signalled and all(rank.stopped or rank.exit_code == 0 for rank in record.ranks)


def _gpus_are_too_small(site: Site, record: Launch, logs: str, published: Phase) -> bool:
    """By its second step a job holds all that it needs. Memory that runs out later is the wheel's doing."""
    if not record.lease or site.states_gpu_memory or not ran_out_of_gpu_memory(logs):
        return False
    return all(len(facts.steps) < 2 for facts in published.ranks.values())


def _is_off_the_gpus(record: Launch, published: Phase) -> bool:
    """A trainer survives the lack of a GPU, and quietly takes the CPU."""
    setups = (rank.setup for rank in published.ranks.values() if rank.setup)
    return bool(record.lease) and any(setup.device.type != "cuda" for setup in setups)


def _trouble_in_the_cluster(site: Site, record: Launch, step: Step) -> str | None:
    if trouble := step.trouble():
        return trouble
    if record.ending == "interrupted" or record.exit_code == 0:
        return None
    if record.oom_kills and not site.states_host_memory:
        return (
            "The job did not fit in the memory that Slurm gave it. State host-memory under 'needs', "
            "or raise 'memory-per-rank' under 'slurm' in the host settings."
        )
    return cluster_glitch(
        "\n".join([*record.log_tail, *(line for rank in record.ranks for line in rank.log_tail)])
    )


def _trouble(
    site: Site, record: Launch, invocation: Invocation, folder: Path, monitor: GpuMonitor
) -> str | None:
    """The fault of the runner that explains a failure."""
    published = site.evidence / record.phase
    logs = "\n".join(read_end(path) for path in sorted(folder.glob("*.log"))[:_MOST_FILES])
    if record.ending == "exited" and record.exit_code == 0:
        # A server survives running out of memory, and answers with an error.
        off_gpu = bool(record.lease) and _is_off_the_gpus(record, read_phase(published))
        return monitor.excuse(logs, unused=off_gpu) if record.phase == SERVE or off_gpu else monitor.loss()
    if lacking := host_lack(logs):
        return lacking
    if ran_out_of_disk(logs, folder):
        return "The disk filled up during the job. Free some space, then run again."
    if (excuse := monitor.excuse(logs)) or record.ending != "exited":
        return excuse
    if _gpus_are_too_small(site, record, logs, read_phase(published)):
        return (
            "The job did not fit in its GPUs' memory. Run it on larger GPUs, or make the case smaller. "
            "To hold the wheel to a size, state gpu-memory under 'needs'."
        )
    if _ended_from_outside(record):
        return "The job was stopped from outside the run. Run again."
    return invocation.trouble(record.exit_code, "\n".join(record.log_tail))


def _needs_control(site: Site, record: Launch) -> bool:
    """No list of the host's faults is whole, so a failure on GPUs or on a cluster may be one."""
    if not site.control or record.trouble or not (record.lease or record.nodes):
        return False
    published = replace(read_phase(site.evidence / record.phase), launch=record)
    problem = launch_problem(published)
    return problem.status == "failed" if problem else _is_off_the_gpus(record, published)


def _run_control(site: Site, record: Launch, on_stage: Callable[[str], None]) -> None:
    assert site.control
    on_stage("trying torch alone")
    try:
        fault = site.control(len(record.nodes) or 1)
    except RunnerError as error:
        record.trouble = site.redact(str(error))
        return
    record.control = "failed" if fault else "passed"
    record.trouble = site.redact(unfit_host(fault)) if fault else None


def _start(
    site: Site, job: dict[str, Any], invocation: Invocation, parents: Sequence[WarmProcess]
) -> AbstractContextManager[Tree | ForkedRanks | Step]:
    folder = Path(job["folder"])
    log = folder / "launcher.log"
    if parents:
        port = {"MASTER_PORT": str(free_port())} if "MASTER_ADDR" in invocation.variables else {}
        return forked(parents, folder / "job.json", invocation.cwd, port)
    if allocation := site.lease.allocation:
        has_gpus = bool(site.lease.gpus)
        return step(
            allocation,
            invocation,
            log,
            nodes=job["nodes"],
            has_gpus=has_gpus,
            shared=site.folder,
            inputs=site.inputs,
        )
    return running(invocation, log, site.holds)


def _add_cluster(record: Launch, site: Site, step: Step) -> None:
    record.slurm_job = site.lease.id
    record.nodes = step.nodes
    record.oom_kills = step.oom_kills
    record.lease = [uuid for node in step.nodes for uuid in node.gpus if uuid in record.lease]


def launch(
    site: Site,
    job: dict[str, Any],
    invocation: Invocation,
    on_stage: Callable[[str], None],
    parents: Sequence[WarmProcess] = (),
) -> Phase:
    """With `parents`, each rank is forked from its own."""
    folder, stamp = Path(job["folder"]), job["stamp"]
    supervisor, monitor = (
        Supervisor(folder, stamp["world_size"], site.timeout, site.stall),
        GpuMonitor(site.lease, site.torch_cuda),
    )
    saved, log = Path(job["output"], f"checkpoint-{job['save_step']}"), folder / "launcher.log"

    def on_tick(stage: str) -> None:
        on_stage(stage)
        monitor.look()

    ending: Ending = "cancelled"
    earlier_kills = oom_kills()
    now, started, tree, mark, unfit = datetime.now(timezone.utc), time.monotonic(), None, None, None
    try:
        with _start(site, job, invocation, parents) as tree:
            if isinstance(tree, Step):
                supervisor.expect_late_files(job["file_delay"], tree.catch_up)
            seen = supervisor.watch(tree, on_tick)
            monitor.look(now=True)
            if isinstance(tree, Step) and seen in ("interrupted", "exited"):
                tree.catch_up()
            if seen == "interrupted" or (seen == "exited" and job.get("hands_over")):
                mark = mark_complete(saved, stamp["identity"], job["save_step"])
        unfit = why_not_resumable(saved, stamp["identity"]) if seen == "interrupted" else None
        ending = seen
    finally:
        with shielded():
            record = Launch(
                format=EVIDENCE_FORMAT,
                run_id=stamp["run_id"],
                identity=stamp["identity"],
                phase=stamp["phase"],
                command=[site.redact(word) for word in invocation.words],
                forked=bool(parents),
                lease=site.lease.gpus,
                strangers=monitor.strangers,
                started=now,
                timeout=site.timeout,
                stall=site.stall,
                seconds=round(time.monotonic() - started, 1),
                quiet=supervisor.quiet if ending == "timeout" else None,
                slowest=supervisor.slowest if ending == "timeout" else None,
                ending=ending,
                exit_code=tree.exit_code if tree else None,
                ranks=supervisor.exits(site.redact),
                log_tail=last_lines(site.redact(read_end(log)), 15),
                checkpoint=mark,
                checkpoint_problem=unfit,
                oom_kills=oom_kills() - earlier_kills,
            )
            _publish(folder, site.evidence / stamp["phase"], site.redact)
            if isinstance(tree, Step):
                _add_cluster(record, site, tree)
                trouble = None if ending == "cancelled" else _trouble_in_the_cluster(site, record, tree)
                record.trouble = trouble and site.redact(trouble)
            if ending not in ("cancelled", "interrupted") and not record.trouble:
                record.trouble = _trouble(site, record, invocation, folder, monitor)
            if needs_control := _needs_control(site, record):
                record.trouble = "The job failed, and the run ended before the host was tried. Run again."
            write_document(site.evidence / stamp["phase"] / "launch.json", record)
    if needs_control:
        _run_control(site, record, on_stage)
        write_document(site.evidence / stamp["phase"] / "launch.json", record)
    return read_phase(site.evidence / stamp["phase"])
