"""Asks Slurm for an allocation, and holds it for no longer than this process lives."""

import math
import secrets
import shlex
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from acceptance.contracts.config import Case
from acceptance.contracts.host import Slurm
from acceptance.errors import BusyError, RunnerError
from acceptance.scheduling.leases import Applicant, Lease
from acceptance.scheduling.needs import Want, gibibytes
from acceptance.scheduling.processes import Invocation, running
from acceptance.scheduling.signals import checkpoint, shielded
from acceptance.scheduling.slurm import client
from acceptance.scheduling.slurm.allocation import Allocation
from acceptance.scheduling.slurm.packing import pack_agent

_BEAT_SECONDS = 5
_SILENT_SECONDS = 60
_SCHEDULING_SECONDS = 10
"""Even an idle cluster takes a moment, so the shortest patience allows for it."""
_LONGEST_PAUSE = 10.0
_LEAVING_SECONDS = 3.0
# The batch script. It counts, since clocks differ, and outlasts nothing: not even a login node that dies.
_HOLDER = """#!/bin/sh
last= left={first}
while [ "$left" -gt 0 ]; do
  sleep {beat}
  beat=$(cat {path})
  if [ "$beat" = "$last" ]; then left=$((left - {beat})); else left={silent} last=$beat; fi
done
"""
_running: set[str] = set()
"""The jobs of this process that have their nodes."""


def ensure_fit_for_slurm(case: Case) -> None:
    client.ensure_installed()
    if case.environment.container:
        raise RunnerError(
            "Containers are not started on Slurm's nodes.",
            "Remove 'container', or run this case without --executor slurm.",
        )


def request_for(want: Want, settings: Slurm) -> list[str]:
    """sbatch's options."""
    ranks = want.ranks // want.nodes
    kind = f"{settings.gpu_type}:" if settings.gpu_type else ""
    memory = max(want.host_memory, ranks * (settings.memory_per_rank or 0))
    values = {
        "nodes": want.nodes,
        "ntasks-per-node": 1,
        "cpus-per-task": ranks * settings.cpus_per_rank,
        "gres": f"gpu:{kind}{ranks}" if want.gpus else None,
        "mem": f"{math.ceil(memory / 2**20)}M" if memory else None,
        "time": math.ceil(settings.time_limit / 60) if settings.time_limit else None,
        "partition": settings.partition,
        "account": settings.account,
        "qos": settings.qos,
        "constraint": settings.constraint,
    }
    options = [f"--{name}={value}" for name, value in values.items() if value is not None]
    return [*options, *["--exclusive"] * want.exclusive, *settings.options]


def holder_script(heartbeat: Path, file_delay: float, silent: int = _SILENT_SECONDS) -> str:
    path = shlex.quote(str(heartbeat))
    return _HOLDER.format(path=path, beat=_BEAT_SECONDS, silent=silent, first=silent + math.ceil(file_delay))


@contextmanager
def _beating(path: Path) -> Iterator[None]:
    ended = threading.Event()

    def beat() -> None:
        while not ended.wait(_BEAT_SECONDS):
            with suppress(OSError):  # In place, since a new file may show late.
                path.write_text(secrets.token_hex(8), encoding="utf-8")

    path.write_text("first", encoding="utf-8")
    threading.Thread(target=beat, daemon=True).start()
    try:
        yield
    finally:
        ended.set()


def _state_if_known(job: str) -> client.JobState:
    """A controller that restarts keeps its queue."""
    try:
        return client.state_of(job)
    except RunnerError:
        return client.JobState("PENDING", "Slurm does not answer")


def _await_start(job: str, patience: float, on_wait: Callable[[str], None]) -> None:
    left = patience + _SCHEDULING_SECONDS
    pause = 0.2
    while (state := _state_if_known(job)).is_waiting:
        started = time.monotonic()
        if state.can_never_start:
            raise RunnerError(
                f"Slurm can never start this job: {state.reason}.",
                "Make the case smaller, or change 'slurm' in the host settings.",
            )
        if left < 0:
            raise BusyError(
                f"Slurm did not start the job within {patience:g} s: {state.reason}.",
                "Run again later, or raise --gpu-wait.",
            )
        while time.monotonic() < started + min(pause, left + 0.1):
            checkpoint()
            on_wait(f"waiting in Slurm's queue as job {job}: {state.reason}")
            time.sleep(0.1)
        left -= 0 if _running else time.monotonic() - started
        pause = min(1.2 * pause, _LONGEST_PAUSE)
    if state.mishap:
        raise RunnerError(f"Slurm's job {job} {state.mishap}.", "Run again with --resume.")


def _await_end(job: str) -> None:
    with shielded(), suppress(RunnerError):
        client.settled_state_of(job, patience=_LEAVING_SECONDS, seconds=_LEAVING_SECONDS)


def _ensure_fit(allocation: Allocation, want: Want) -> None:
    cure = "Choose other nodes with 'gpu-type' or 'constraint' under 'slurm' in the host settings."
    if allocation.least_gpu_memory < want.gpu_memory:
        given = gibibytes(allocation.least_gpu_memory)
        raise RunnerError(
            f"The case needs GPUs of {gibibytes(want.gpu_memory)}, and got one of {given}.", cure
        )
    if want.gpu_model and (model := allocation.nodes[0].gpu_model) != want.gpu_model:
        raise RunnerError(f"The comparison needs another {want.gpu_model}, and Slurm gave a {model}.", cure)


@contextmanager
def allocate(
    applicant: Applicant,
    settings: Slurm,
    want: Want,
    python: Path,
    folder: Path,
    on_wait: Callable[[str], None],
) -> Iterator[Lease]:
    """`python` and `folder` must be on storage that the nodes share."""
    name = f"train-acceptance-{applicant.run}-{secrets.token_hex(3)}"
    agent = pack_agent(folder)
    own = [
        f"--job-name={name}",
        "--parsable",
        "--no-requeue",
        "--output=/dev/null",
        "--chdir=/",
        "--export=ALL",
    ]
    # Its keeper cancels the job, even if this process is killed.
    guard = Invocation(["sleep", "infinity"], client.variables(), folder, ["scancel", f"--name={name}"])
    with ExitStack() as leaving, running(guard, folder / "guard.log"), _beating(folder / "heartbeat"):
        script = holder_script(folder / "heartbeat", settings.file_delay)
        with shielded():
            said = client.ask("sbatch", *request_for(want, settings), *own, given=script)
            job = said.splitlines()[-1].partition(";")[0]
            leaving.callback(_await_end, job)
        _await_start(job, applicant.patience, on_wait)
        _running.add(job)
        leaving.callback(_running.discard, job)
        allocation = Allocation(job, settings, python, agent, want.nodes)
        allocation.survey(with_gpus=bool(want.gpus))
        _ensure_fit(allocation, want)
        yield Lease(
            id=job, gpus=[uuid for node in allocation.nodes for uuid in node.gpus], allocation=allocation
        )
