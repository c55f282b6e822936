"""python -m benchmarks.leases.contender FOLDER SEED: leases GPUs and runs a job on them, for ever."""

import json
import os
import random
import sys
import time
from pathlib import Path

from acceptance.errors import RunnerError
from acceptance.planning.host_file import load_host
from acceptance.scheduling.leases import Applicant, lease
from acceptance.scheduling.needs import Want
from acceptance.scheduling.processes import Invocation, run_to_end
from benchmarks.stacks.wheels import COMMAND

# The job takes locks of its own, which the leases know nothing of. Finding one taken is a double booking.
# It ignores SIGTERM, and so outlives a killed controller.
JOB = """
import fcntl, os, signal, sys, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
files = [open(f"{uuid}.witness", "a") for uuid in os.environ["CUDA_VISIBLE_DEVICES"].split(",")]
try:
    for file in files:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
except BlockingIOError:
    print(file.name, file=open("double-bookings", "a"))
time.sleep(float(sys.argv[1]))
"""


PATIENCE = {"usual": 3600, "short": 2}


def main(folder: Path, seed: str) -> None:
    chance, limits = random.Random(seed), load_host().gpus
    events = os.open(folder / "events.jsonl", os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def note(event: str, **facts: object) -> None:
        os.write(events, f"{json.dumps({'event': event, 'who': seed, 'at': time.time()} | facts)}\n".encode())

    def as_a_run(count: int, patience: float, job: list[str]) -> None:
        note("asked", count=count, patience=patience)
        try:
            with lease(Applicant(seed, limits, patience), seed, Want(count), lambda _reason: None) as held:
                note("granted", gpus=held.gpus)
                variables = {"CUDA_VISIBLE_DEVICES": ",".join(held.gpus)}
                assert not run_to_end(Invocation(job, variables, folder), holds=held.holds).exit_code
                note("released", gpus=held.gpus)
        except RunnerError as error:
            assert "did not come free" in error.problem, error
            note("gave up")

    def as_a_person(count: int, job: list[str]) -> None:
        words = [*COMMAND, "lease", "--gpus", str(count), "--", *job]
        assert not run_to_end(Invocation(words, os.environ, folder)).exit_code
        note("leased by hand")

    is_a_person = int(seed) % 8 == 0
    while True:
        count = chance.choices([1, 2, 4, 8], [10, 5, 3, 2])[0]
        job = [sys.executable, "-I", "-S", "-c", JOB, str(chance.uniform(0.05, 0.4))]
        if is_a_person:
            as_a_person(count, job)
        else:
            as_a_run(count, PATIENCE["short" if chance.random() < 0.1 else "usual"], job)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
