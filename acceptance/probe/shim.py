"""The entry point of each rank.

It forks: the child trains, and the parent records how the child ended. No launcher reports that
for every rank, and a rank that crashes cannot report it itself.
"""

import faulthandler
import json
import os
import signal
import sys
from contextlib import suppress
from types import FrameType

from .job import Job, replace_file

_STOPS = (signal.SIGTERM, signal.SIGINT)


def _redirect_output(job: Job) -> None:
    log = os.open(job.rank_file("log"), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.close(log)


def _watch(job: Job, child: int) -> int:
    stopped = False

    def forward(number: int, _frame: FrameType | None) -> None:
        nonlocal stopped
        stopped = True
        with suppress(ProcessLookupError):
            os.kill(child, number)

    for number in _STOPS:
        signal.signal(number, forward)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOPS)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    replace_file(job.rank_file("exit"), json.dumps({"code": code, "stopped": stopped}).encode())
    return code if code >= 0 else 128 - code


def main() -> None:
    job = Job.read(sys.argv[1])
    _redirect_output(job)
    signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)
    if child := os.fork():
        os._exit(_watch(job, child))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOPS)
    faulthandler.enable()
    # A bare descriptor outlives the interpreter's shutdown, where hangs also happen.
    stacks = os.open(job.rank_file("stack"), os.O_WRONLY | os.O_CREAT, 0o644)
    faulthandler.register(signal.SIGUSR1, file=stacks, all_threads=True)
    replace_file(job.rank_file("pid"), str(os.getpid()).encode())

    from .session import run_rank

    run_rank(job)
