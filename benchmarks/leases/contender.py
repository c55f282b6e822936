"""python -m benchmarks.leases.contender FOLDER SEED: leases GPUs and runs a job on them, for ever."""

import json
import os
import random
import sys
import time
from pathlib import Path

from acceptance.planning.host_file import load_host
from acceptance.scheduling.leases import Applicant, lease
from acceptance.scheduling.needs import Want
from acceptance.scheduling.processes import Invocation, run_to_end

# The job takes locks of its own, which the leases know nothing of. Finding one taken is a double booking.
# It ignores SIGTERM, and so outlives a killed controller.
JOB = """
import fcntl, signal, sys, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
files = [open(f"{uuid}.witness", "a") for uuid in sys.argv[2:]]
try:
    for file in files:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
except BlockingIOError:
    print(file.name, file=open("double-bookings", "a"))
time.sleep(float(sys.argv[1]))
"""


def main(folder: Path, seed: str) -> None:
    chance, applicant = random.Random(seed), Applicant(seed, load_host().gpus, patience=3600)
    events = os.open(folder / "events.jsonl", os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def note(event: str, **facts: object) -> None:
        os.write(events, f"{json.dumps({'event': event, 'who': seed, 'at': time.time()} | facts)}\n".encode())

    while True:
        count = chance.choices([1, 2, 4, 8], [10, 5, 3, 2])[0]
        note("asked", count=count)
        with lease(applicant, seed, Want(count), lambda _reason: None) as held:
            note("granted", gpus=held.gpus)
            job = [sys.executable, "-I", "-S", "-c", JOB, str(chance.uniform(0.05, 0.4)), *held.gpus]
            assert not run_to_end(Invocation(job, {}, folder), holds=held.holds).exit_code
            note("released", gpus=held.gpus)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
