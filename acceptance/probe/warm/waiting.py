"""A process that imports once, and then forks a rank for each job that the controller sends it."""

import gc
import importlib
import json
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from ..editing import index_functions
from .listing import import_again

_GRACE_SECONDS = 2.5
_POLL_SECONDS = 0.01


def _can_fork() -> bool:
    """A child gets no thread of its parent's, and cannot use a GPU that its parent has opened."""
    opened = (os.path.realpath(path) for path in Path("/proc/self/fd").iterdir())
    has_gpu = any(path.startswith(("/dev/nvidia", "/dev/kfd", "/dev/dri")) for path in opened)
    return threading.active_count() == 1 and not has_gpu


def _signal_group(leader: int, number: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(leader, number)


def _exit_code(child: int, line: Connection) -> int:
    """Anything that the controller says meanwhile means that the rank is to stop."""
    deadline = None
    while not os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        if deadline is None and line.poll(_POLL_SECONDS):
            deadline = time.monotonic() + _GRACE_SECONDS
            _signal_group(child, signal.SIGTERM)
        elif deadline is not None:
            time.sleep(_POLL_SECONDS)
            if time.monotonic() > deadline:
                _signal_group(child, signal.SIGKILL)
    _signal_group(child, signal.SIGKILL)  # What it has left behind.
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def _serve(line: Connection) -> str:
    while True:
        order = json.loads(line.recv_bytes())
        if order is None:  # It was for a rank that has ended.
            continue
        if child := os.fork():
            line.send_bytes(json.dumps(_exit_code(child, line)).encode())
            continue
        os.setsid()
        line.close()
        os.chdir(order["cwd"])
        os.environ.update(order["variables"])
        return str(order["job"])


def wait_for_a_job(descriptor: str, listing: str) -> str:
    """Returns only in a forked child, with the path of its job."""
    line = Connection(int(descriptor))
    os.set_inheritable(line.fileno(), False)
    gc.disable()
    importlib.import_module("..session", __package__)
    import_again(Path(listing))
    if not _can_fork():
        sys.exit("The imports have started a thread or opened a GPU.")
    index_functions()
    gc.freeze()
    gc.enable()
    try:
        line.send_bytes(b"null")
        return _serve(line)
    except (EOFError, ConnectionError):
        os._exit(0)
