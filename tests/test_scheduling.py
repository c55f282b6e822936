import os
import subprocess
import sys

import psutil
import pytest

from acceptance.pipeline.checkpoints import mark_complete, why_not_resumable
from acceptance.scheduling.processes import Invocation, running
from acceptance.scheduling.supervisor import Supervisor
from tests.conftest import eventually

# A grandchild in a session of its own, with no parent and no environment, that ignores SIGTERM.
DAEMON = """
import os, signal, sys, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
if os.fork():
    time.sleep(120)
if os.fork():
    os._exit(0)
os.setsid()
print(os.getpid(), flush=True)
time.sleep(120)
"""


def test_every_descendant_is_ended_and_no_stranger_is(tmp_path):
    log = tmp_path / "log"
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as stranger:
        with running(Invocation([sys.executable, "-c", DAEMON], {}, tmp_path), log):
            eventually(lambda: log.read_text().endswith("\n"))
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
    with running(Invocation([sys.executable, "-c", program], {}, tmp_path), tmp_path / "rank-0.log") as tree:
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


HOLDER = """
import sys, time
from pathlib import Path
from acceptance.scheduling.processes import Invocation, running
with running(Invocation([sys.executable, "-c", sys.argv[1]], {}, Path()), Path("log")):
    time.sleep(120)
"""


def test_descendants_end_when_the_controller_is_killed(tmp_path):
    log = tmp_path / "log"
    with subprocess.Popen([sys.executable, "-c", HOLDER, DAEMON], cwd=tmp_path) as controller:
        eventually(lambda: log.exists() and log.read_text().endswith("\n"))
        controller.kill()
    eventually(lambda: not psutil.pid_exists(int(log.read_text())))


def test_what_a_job_leaves_is_read_only_as_a_regular_file(tmp_path):
    (tmp_path / "secret").write_text("secret")
    (tmp_path / "rank-0.log").symlink_to("secret")
    os.mkfifo(tmp_path / "rank-1.log")
    (tmp_path / "rank-0.progress").write_text("[1]")
    os.mkfifo(tmp_path / "rank-1.exit")
    exits = Supervisor(tmp_path, 2, 1, 1).exits(str)
    assert [(rank.log_tail, rank.stage, rank.exit_code) for rank in exits] == [([], None, None)] * 2
    (tmp_path / "saved").mkdir()
    (tmp_path / "saved/link").symlink_to("../secret")
    assert mark_complete(tmp_path / "saved", "identity", 1) is None
