import os
import subprocess
import sys
import time

import psutil
import pytest

from acceptance.pipeline.checkpoints import mark_complete, why_not_resumable
from acceptance.scheduling.processes import running
from acceptance.scheduling.supervisor import Supervisor
from benchmarks.stacks.nvml import stand_in_gpus

# A grandchild in a session of its own, with no parent and no environment, that ignores SIGTERM.
DAEMON = """
import os, signal, sys, time
if os.fork():
    os._exit(0)
os.setsid()
signal.signal(signal.SIGTERM, signal.SIG_IGN)
print(os.getpid(), flush=True)
time.sleep(120)
"""


def test_every_descendant_is_ended_and_no_stranger_is(tmp_path):
    log = tmp_path / "log"
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as stranger:
        with running([sys.executable, "-c", DAEMON], {}, tmp_path, log):
            while not log.read_text().endswith("\n"):
                time.sleep(0.01)
        assert not psutil.pid_exists(int(log.read_text()))
        assert stranger.poll() is None
        stranger.communicate(b"\n")


@pytest.mark.parametrize(
    ("beat", "timeout", "stall", "ending"),
    [("n", 3, 60, "timeout"), ("1", 60, 1, "stalled"), ("n", 3, 2, "timeout")],
)
def test_printing_is_not_progress_once_training_has_begun(tmp_path, beat, timeout, stall, ending):
    program = f"""
import json, os, time
for n in range(2000):
    with open("new", "w") as file:
        json.dump({{"stage": "step 1", "batches": 1, "beat": {beat}}}, file)
    os.replace("new", "rank-0.progress")
    print(n, flush=True)
    time.sleep(0.05)
"""
    with running([sys.executable, "-c", program], {}, tmp_path, tmp_path / "rank-0.log") as tree:
        assert Supervisor(tmp_path, 1, timeout, stall).watch(tree, lambda _stage: None) == ending


def test_only_a_complete_checkpoint_of_the_same_identity_is_resumed(tmp_path):
    assert mark_complete(tmp_path, "identity", 1) is None
    (tmp_path / "optimizer.pt").write_text("moments")
    assert "never written in full" in why_not_resumable(tmp_path, "identity")
    mark_complete(tmp_path, "identity", 1)
    assert why_not_resumable(tmp_path, "identity") is None
    assert "another training identity" in why_not_resumable(tmp_path, "other")
    (tmp_path / "optimizer.pt").write_text("mom")
    assert "changed after it was complete: optimizer.pt" in why_not_resumable(tmp_path, "identity")


LEASES = """
from acceptance.scheduling.gpus import lease
def give_up(stage):
    raise SystemExit(print(stage))
with lease(1, give_up) as first, lease(1, give_up) as second:
    print(*first, *second)
"""


@pytest.mark.parametrize(
    ("states", "visible", "expected"),
    [
        ("pmxii", None, "GPU-stand-in-3 GPU-stand-in-4"),
        ("iii", "2,GPU-stand-in-1", "GPU-stand-in-1 GPU-stand-in-2"),
        ("ipm", None, "waiting for 1 free GPU(s)"),
    ],
)
def test_leases_take_idle_gpus_that_no_one_holds(tmp_path, states, visible, expected):
    variables = os.environ | stand_in_gpus(tmp_path, states) | {"CUDA_VISIBLE_DEVICES": visible}
    variables = {name: value for name, value in variables.items() if value is not None}
    result = subprocess.run([sys.executable, "-c", LEASES], env=variables, capture_output=True, text=True)
    assert result.stdout.strip() == expected, result.stderr
