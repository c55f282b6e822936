"""Runs in each Python process of the server, to see whether the candidates' code does."""

import json
import os
import threading
import time
from pathlib import Path

from ..job import Job, replace_file
from ..observers.usage import Usage
from ..patching import Imports

WANTED = "usage-wanted"


def watch(job_file: str) -> None:
    job = Job.read(job_file)
    usage = Usage(job)

    def report() -> None:
        # Servers are killed, or leave through os._exit, so a report at exit would not come.
        while not Path(job.folder, WANTED).exists():
            time.sleep(0.05)
        replace_file(Path(job.folder, f"usage-{os.getpid()}.report"), json.dumps(vars(usage.stop())).encode())

    def start() -> None:
        threading.Thread(target=report, daemon=True).start()

    Imports()
    start()
    os.register_at_fork(after_in_child=start)
    usage.start()
