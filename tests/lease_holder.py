"""python -m tests.lease_holder NAME WANT PATIENCE [COMMAND...]: leases GPUs until its input closes."""

import json
import os
import sys
from contextlib import nullcontext
from pathlib import Path

from acceptance.errors import Cancelled, RunnerError
from acceptance.planning.host_file import load_host
from acceptance.scheduling.leases import Applicant, lease
from acceptance.scheduling.needs import Want
from acceptance.scheduling.processes import Invocation, running
from acceptance.scheduling.signals import cancellable

name, want, patience, *command = sys.argv[1:]
applicant = Applicant(name, load_host().gpus, float(patience))
if user := os.environ.get("BECOME_USER"):
    import encodings.idna  # noqa: F401 - the checkout may be closed to that user

    os.umask(0o077)
    os.setuid(int(user))
try:
    with cancellable(), lease(applicant, name, Want(**json.loads(want)), print) as held:
        job = (
            running(Invocation(command, {}, Path()), Path(os.devnull), held.holds)
            if command
            else nullcontext()
        )
        with job:
            print("leased", *(uuid.partition("stand-in-")[2] for uuid in held.gpus))
            sys.stdin.read()
except (RunnerError, Cancelled) as error:
    print("error:", error)
