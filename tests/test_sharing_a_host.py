"""The queue under accidents, beside strangers, and with people in it. Real processes, on scripted GPUs."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest

from acceptance.contracts.host import GpuLimits
from acceptance.errors import RunnerError
from acceptance.scheduling.lock_folder import Claim, LockFolder
from benchmarks.stacks.wheels import COMMAND
from tests.conftest import eventually
from tests.test_leases import ME, machine  # noqa: F401

# ruff: noqa: F811

STRANGER = f"i {ME}"


def test_a_lease_and_the_queue_outlast_the_lock_folder(machine):
    first = machine.ask("first").says("leased 0")
    second = machine.ask("second").says("leased to first")
    shutil.rmtree(machine.folder / "locks", ignore_errors=True)
    third = machine.ask("third")
    third.still_says("leased to")
    second.still_says("leased to")
    first.release()
    second.says("leased 0")
    third.says("leased to second")


def test_a_lease_outlasts_a_link_to_the_lock_folder(tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "locks").symlink_to("elsewhere")
    monkeypatch.setenv("TRAIN_ACCEPTANCE_LOCKS", str(tmp_path / "locks"))
    with ExitStack() as locks:
        assert LockFolder().take("GPU-0", locks)
        (tmp_path / "locks").unlink()
        assert (LockFolder().is_held("GPU-0"), LockFolder().take("GPU-0", locks)) == (True, None)


WITH_A_HUNG_DRIVER = """
import pynvml, threading
from acceptance.cli.main import invoke
from acceptance.scheduling import inventory

inventory._HUNG_SECONDS = 1
pynvml.nvmlDeviceGetCount = threading.Event().wait
raise SystemExit(invoke(["lease", "--", "true"]))
"""


def test_a_driver_that_hangs_ends_the_wait(machine):
    words = [sys.executable, "-c", WITH_A_HUNG_DRIVER]
    result = subprocess.run(
        words, env=os.environ | machine.variables, capture_output=True, text=True, timeout=120
    )
    assert (result.returncode, "NVML has not answered" in result.stdout + result.stderr) == (3, True)


IN_ONE_RUN = """
import os
from acceptance.contracts.host import GpuLimits
from acceptance.scheduling.leases import Applicant, lease
from acceptance.scheduling.needs import Want
import shutil

applicant = Applicant("run", GpuLimits(settle=0), 0.3)
with lease(applicant, "first", Want(1), print) as held:
    shutil.rmtree(os.environ["TRAIN_ACCEPTANCE_LOCKS"])
    held.restore()
    assert all(path.exists() for path in held.files)
    stuck_keeper = [os.dup(descriptor) for descriptor in held.holds]
with lease(applicant, "second", Want(1), print):
    pass
"""


def test_a_stuck_keeper_of_ones_own_run_counts_against_the_wait(machine):
    words = [sys.executable, "-c", IN_ONE_RUN]
    result = subprocess.run(
        words, env=os.environ | machine.variables, capture_output=True, text=True, timeout=120
    )
    assert "did not come free within 0.3 s: GPU 0: leased to first" in result.stderr


@pytest.mark.parametrize("failure", ["c", "n", "r", "t"])
@pytest.mark.parametrize("visible", [{}, {"CUDA_VISIBLE_DEVICES": "GPU-stand-in-0"}], ids=["all", "by UUID"])
def test_nvml_is_asked_again(machine, failure, visible):
    machine.set(failure)
    waiter = machine.ask("a", gpu_memory=70 * 2**30, variables=visible)
    waiter.still_says("waiting")
    machine.set("i")
    waiter.says("leased 0")


def test_a_gpu_that_is_lost_for_a_moment_ends_no_wait(machine):
    machine.set("m")
    waiter = machine.ask("a").says("40.0 GiB in use")
    machine.set("h")
    waiter.says("it is lost")
    machine.set("i")
    waiter.says("leased 0")


@pytest.mark.parametrize("failure", ["cc", "nn"])
def test_a_case_that_joins_while_nvml_fails_keeps_its_place(machine, failure):
    machine.set("ii")
    first = machine.ask("first").says("leased 0")
    machine.set(failure)
    large = machine.ask("large", 2).says("waiting")
    machine.set("ii")
    machine.ask("small").still_says("large of")
    first.release()
    large.says("leased 0 1")


def test_the_order_holds_when_the_clock_is_set_back(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAIN_ACCEPTANCE_LOCKS", str(tmp_path))
    folder, now = LockFolder(), time.time_ns()
    with ExitStack() as tickets:
        for hours, case in ((0, "first"), (-1, "second"), (1, "third")):
            monkeypatch.setattr(time, "time_ns", lambda hours=hours: now + hours * 3600 * 10**9)
            ticket = tickets.enter_context(folder.queued())
            ticket.show(Claim(case=case))
            os.utime(ticket.path, (0, 0))
        assert [claim.case for claim in folder.waiters()] == ["first", "second", "third"]


def test_a_suspended_waiter_is_passed(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAIN_ACCEPTANCE_LOCKS", str(tmp_path))
    folder, now = LockFolder(), time.monotonic()
    with folder.queued() as ticket:
        ticket.show(Claim())
        assert len(list(folder.waiters())) == 1
        monkeypatch.setattr(time, "monotonic", lambda: now + 3600)
        assert list(folder.waiters()) == []


NO_ROOM = """
import resource, signal
from acceptance.scheduling.lock_folder import Claim, LockFolder

signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (8, 8))
with LockFolder().queued() as ticket:
    ticket.show(Claim())
"""


def test_a_write_that_fails_leaves_no_file(machine):
    result = subprocess.run(
        [sys.executable, "-B", "-c", NO_ROOM], env=os.environ | machine.variables, capture_output=True
    )
    assert (b"File too large" in result.stderr, list((machine.folder / "locks").iterdir())) == (True, [])


@pytest.mark.parametrize(
    ("code", "cure"), [(28, "Free some space"), (30, "Mount it for writing"), (13, "chmod 0777")]
)
def test_the_cure_fits_the_cause(code, cure):
    refusal = LockFolder().refusal(OSError(code, os.strerror(code)))
    assert isinstance(refusal, RunnerError)
    assert (os.strerror(code) in refusal.problem, cure in refusal.fix, "chmod" in refusal.fix) == (
        True,
        True,
        code == 13,
    )


@pytest.mark.skipif(os.geteuid() != 0, reason="Only root can start processes as two other users.")
def test_folders_made_under_a_strict_umask_are_shared(machine):
    machine.folder.chmod(0o1777)
    deep = {"TRAIN_ACCEPTANCE_LOCKS": str(machine.folder / "new/deeper/locks")}
    first = machine.ask("first", variables=deep | {"BECOME_USER": "61001"}).says("leased 0")
    second = machine.ask("second", variables=deep | {"BECOME_USER": "61002"}).says("leased to first of 61001")
    first.release()
    second.says("leased 0")


def test_small_cases_use_idle_gpus_while_a_stranger_keeps_a_large_one_waiting(machine):
    machine.set([STRANGER, "i", "i"])
    large = machine.ask("large", 3).says("GPU 0: used by")
    small = machine.ask("small").says("leased 1")
    machine.set("iii")
    large.still_says("GPU(s): GPU 1: leased to small")
    late = machine.ask("late")
    late.still_says("is ahead in the queue")
    # It has now missed a turn, so it lends nothing more, however often the stranger returns.
    machine.set([STRANGER, "i", "i"])
    small.release()
    for _ in range(8):
        late.still_says("is ahead in the queue")
    machine.set("iii")
    large.says("leased 0 1 2")


def test_runs_keep_to_the_gpus_for_ci_and_people_do_not(machine):
    machine.set("iii")
    machine.limit(ci=[2, "GPU-stand-in-1"])
    assert GpuLimits(ci=[0]).for_people.ci is None
    assert [gpu["for_ci"] for gpu in machine.state()["gpus"]] == [False, True, True]
    machine.ask("three", 3).says("2 are visible and under gpus.ci")
    machine.ask("two", 2).says("leased 1 2")
    assert machine.command("lease", "printenv", "CUDA_VISIBLE_DEVICES").stdout == "GPU-stand-in-0\n"


def lease(machine, *words, **settings):
    return subprocess.Popen(
        [*COMMAND, "lease", *words],
        env=os.environ | machine.variables,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        **settings,
    )


def test_a_persons_command_waits_in_the_queue_and_keeps_its_streams_and_exit_code(machine):
    machine.set("iii")
    first = machine.ask("first", 2).says("leased 0 1")
    script = 'read line; echo "$line $CUDA_VISIBLE_DEVICES $1"; exit 7'
    person = lease(machine, "--gpus", "2", "--numbers", "--", "sh", "-c", script, "--token=s3cret", "--gpus")
    assert "leased to first" in person.stderr.readline()
    later = machine.ask("later").says("sh of")
    assert "s3cret" not in json.dumps(machine.state())
    first.release()
    later.says("leased 2")
    assert (person.communicate("typed\n")[0], person.returncode) == ("typed 0,1 --gpus\n", 7)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_reaches_the_command(machine, number):
    with lease(machine, "sh", "-c", "echo started; exec sleep 600") as person:
        person.stdout.readline()
        eventually(lambda: machine.state()["gpus"][0]["state"] == "leased")
        person.send_signal(number)
    assert (person.returncode, machine.state()["gpus"][0]["state"]) == (128 + number, "free")


def test_the_gpus_stay_leased_while_the_command_outlives_a_killed_lease(machine):
    with lease(machine, "sh", "-c", "echo started; read line") as person:
        person.stdout.readline()
        person.kill()
        waiter = machine.ask("next")
        waiter.still_says("leased to sh of")
    waiter.says("leased 0")


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        (["no-such-command"], 2, "There is no command"),
        (["--gpus", "2", "true"], 3, "needs 2 GPU(s)"),
        (["--gpu-wait", "0.1", "true"], 3, "did not come free"),
    ],
)
def test_a_lease_that_cannot_be_had(machine, words, code, message):
    machine.set("m")
    result = machine.command("lease", *words)
    assert (result.returncode, message in result.stdout) == (code, True), result.stdout
