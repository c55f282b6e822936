"""`run` on scripted GPUs. Real ranks are launched, and with no real GPU to train on, they wait and fail."""

import json
import os
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from benchmarks.stacks import cases
from benchmarks.stacks.nvml import WORKING, ScriptedGpus
from benchmarks.stacks.wheels import COMMAND, PEFT, TRAINER_STACK
from tests.conftest import checks_of, eventually, read

pytestmark = pytest.mark.live

STRANGER = os.getpid()


@contextmanager
def running(folder, gpus, keys, *options):
    def case(name):
        script = [Path(__file__).with_name("gpu_guest.py"), str(folder), name]
        # Running out of memory is the wheel's fault only on GPUs of a size that the case states.
        on_gpus = {"device": "cuda", "needs": {"gpu-memory": "1GiB"}}
        return {"recipe": "script", "script": script, "depth": "smoke"} | on_gpus | keys[name]

    cases.write_config(folder, {"requirements": TRAINER_STACK} | WORKING, {name: case(name) for name in keys})
    words = [*COMMAND, "run", "--from-index", PEFT, "--output", "out", *options]
    variables = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(words, cwd=folder, env=variables | gpus.that_work(), stdout=log, stderr=log) as run,
    ):
        try:
            yield run
        finally:
            run.terminate()


def before_the_verdict(folder, condition):
    eventually(lambda: condition() or (folder / "out/verdict.json").exists(), 400)
    assert condition(), (folder / "log").read_text()


def started(folder, name):
    before_the_verdict(folder, (folder / f"{name}.started").exists)
    pid, gpu = (folder / f"{name}.started").read_text().split()
    return int(pid), int(gpu[-1])


def logged(folder, text):
    before_the_verdict(folder, lambda: text in (folder / "log").read_text())


def test_cases_share_a_host_with_each_other_and_with_a_stranger(tmp_path):
    gpus = ScriptedGpus(tmp_path, "mm")
    keys = {
        "a": {},
        "b": {},
        "alone": {"exclusive": True},
        "huge": {"ranks": 8},
        "fat": {"needs": {"disk": "1EiB"}},
    }
    with running(tmp_path, gpus, keys) as run:
        logged(tmp_path, "a: waiting for 1 GPU(s): GPU 0, 1: 40.0 GiB in use")
        logged(tmp_path, "b: waiting for 1 GPU(s)")  # So the install and the imports are done.
        gpus.set("ii")
        (pid_a, gpu_a), (pid_b, gpu_b) = started(tmp_path, "a"), started(tmp_path, "b")
        assert {gpu_a, gpu_b} == {0, 1}
        states = {gpu_a: f"i {pid_a}", gpu_b: f"i {pid_b} {STRANGER}"}
        gpus.set([states[0], states[1]])
        time.sleep(1.5)  # Long enough for a look at the GPUs; a slow machine only looks later.
        for name in "ab":
            (tmp_path / f"{name}.end").touch()
        # The stranger is still there between two cases.
        logged(tmp_path, "alone: waiting for 2 GPU(s)")
        assert not (tmp_path / "alone.started").exists()
        gpus.set("ii")
        started(tmp_path, "alone")
        state = json.loads(cases.command(tmp_path, "gpus", "--json", variables=gpus.variables).stdout)
        assert [gpu["holder"]["case"] for gpu in state["gpus"]] == ["alone", "alone"]
        (tmp_path / "alone.end").touch()
        assert run.wait() == 1
    verdict = read(tmp_path / "out/verdict.json")
    statuses = ["rejected", "inconclusive", "rejected", "inconclusive", "inconclusive"]
    assert [case["status"] for case in verdict["cases"]] == statuses
    for case, reason in (
        (1, f"(pid {STRANGER}) was on the leased"),
        (3, "needs 8 GPU(s)"),
        (4, "GiB of disk"),
    ):
        assert reason in checks_of(verdict, case)["job.exit"]["message"]
    a, b = (read(tmp_path / f"out/cases/{name}/train/launch.json")["strangers"] for name in "ab")
    assert read(tmp_path / "out/cases/a/train/launch.json")["control"] == "passed"
    assert (a, [stranger["pid"] for stranger in b]) == ([], [STRANGER])


@pytest.mark.slow
def test_fail_fast_stops_the_running_and_the_waiting(tmp_path):
    gpus = ScriptedGpus(tmp_path, "ii")
    with running(tmp_path, gpus, {name: {} for name in "abc"}, "--fail-fast") as run:
        # The three ask at once, so any two may get the GPUs.
        eventually(lambda: len(list(tmp_path.glob("*.started"))) == 2, 400)
        failing, other = (path.stem for path in tmp_path.glob("*.started"))
        pid, _ = started(tmp_path, other)
        (tmp_path / f"{failing}.end").touch()
        assert run.wait() == 1
    assert not psutil.pid_exists(pid)
    verdict, (waiting,) = read(tmp_path / "out/verdict.json"), set("abc") - {failing, other}
    statuses = {case["name"]: case["status"] for case in verdict["cases"]}
    assert statuses == {failing: "rejected", other: "inconclusive", waiting: "inconclusive"}
    assert (
        f"--fail-fast, since case {failing}"
        in checks_of(verdict, "abc".index(waiting))["job.exit"]["message"]
    )
    assert not list(gpus.folder.glob("locks/queue-*"))
