"""The entry point of each rank.

It forks: the child trains, and the parent records how the child ended. No launcher reports that
for every rank, and a rank that crashes cannot report it itself.
"""

import faulthandler
import fcntl
import json
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import FrameType

from .following import IN_RANK
from .job import Job, replace_file
from .late_files import look_again
from .leased import keep_to_what_is_given
from .recorder import Recorder

_STOPS = (signal.SIGTERM, signal.SIGINT)


def _redirect_output(job: Job) -> None:
    log = os.open(job.rank_file("log"), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.close(log)


def _await_stack_request(job: Job) -> None:
    while not Path(job.folder, "stacks-wanted").exists():
        time.sleep(1 if job.file_delay else 0.1)
        if job.file_delay:
            look_again(Path(job.folder))


def _relay_stack_request(job: Job, child: int) -> None:
    """The supervisor asks through a file: in a container, process ids mean nothing to it."""
    _await_stack_request(job)
    with suppress(ProcessLookupError):
        os.kill(child, signal.SIGUSR1)


def _watch(job: Job, child: int) -> int:
    stopped = False

    def forward(number: int, _frame: FrameType | None) -> None:
        nonlocal stopped
        stopped = True
        with suppress(ProcessLookupError):
            os.kill(child, number)

    for number in _STOPS:
        signal.signal(number, forward)
    threading.Thread(target=_relay_stack_request, args=(job, child), daemon=True).start()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOPS)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    replace_file(job.rank_file("exit"), json.dumps({"code": code, "stopped": stopped}).encode())
    return code if code >= 0 else 128 - code


def _dump_stacks_when_asked(job: Job) -> None:
    _await_stack_request(job)
    with job.rank_file("stack").open("a") as file:
        faulthandler.dump_traceback(file)


def main() -> None:
    if sys.argv[1] == "--warm":
        from .warm.waiting import wait_for_a_job

        sys.argv[1:] = [wait_for_a_job(*sys.argv[2:])]
    job = replace(Job.read(sys.argv[1]), followed=sys.argv[2:])
    if job.followed:
        keep_to_what_is_given()
    if job.followed and IN_RANK in os.environ:
        from .session import run_rank

        faulthandler.enable()
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        threading.Thread(target=_dump_stacks_when_asked, args=(job,), daemon=True).start()
        run_rank(job)
        return
    if job.starts_ranks:
        os.environ.setdefault("NPROC_PER_NODE", str(job.ranks_per_node))
    if job.starts_ranks and job.world_size > 1 and not job.followed:
        from .recipes.script import launch

        launch(job)
    os.environ[IN_RANK] = "1"
    _redirect_output(job)
    for path in job.holds:
        fcntl.flock(os.open(path, os.O_RDONLY), fcntl.LOCK_SH)
    faulthandler.enable()
    # A bare descriptor outlives the interpreter's shutdown, where hangs also happen.
    stacks = os.open(job.rank_file("stack"), os.O_WRONLY | os.O_CREAT, 0o644)
    faulthandler.register(signal.SIGUSR1, file=stacks, all_threads=True)
    signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)
    if child := os.fork():
        os._exit(_watch(job, child))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOPS)

    from .session import run_rank

    if job.followed:
        Recorder(replace(job, followed=[])).write()
        Recorder(replace(job, followed=[])).heartbeat("loading")
    run_rank(job)
