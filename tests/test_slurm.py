"""Allocations and steps on a real Slurm, with commands that train nothing. tests/live has whole runs."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from acceptance.contracts.host import GpuLimits, Slurm
from acceptance.errors import BusyError, RunnerError
from acceptance.scheduling.leases import Applicant
from acceptance.scheduling.needs import Want
from acceptance.scheduling.processes import Invocation
from acceptance.scheduling.slurm import client, queueing
from acceptance.scheduling.slurm.queueing import allocate, holder_script, request_for
from acceptance.scheduling.slurm.steps import run_on_nodes, step
from benchmarks.stacks import cases
from benchmarks.stacks.nvml import ScriptedGpus
from benchmarks.stacks.slurm import on_every_node, showing_files_late
from benchmarks.stacks.wheels import small_wheel
from tests.conftest import eventually, read
from tests.index_server import serving

pytestmark = pytest.mark.xdist_group("slurm")

BOTH = Want(0, ranks=2, nodes=2)
_HOLD = """
import sys, time
from pathlib import Path
from tests.test_slurm import allocated
with allocated(Path(sys.argv[1])):
    print("granted", flush=True)
    time.sleep(600)
"""


@contextmanager
def allocated(folder, want=BOTH, patience=60, python=sys.executable, **settings):
    applicant, own = Applicant("run", GpuLimits(), patience), Slurm.model_validate(settings)
    with allocate(applicant, own, want, Path(python), folder, lambda _stage: None) as lease:
        yield lease


def shell(folder, script):
    return Invocation(["/bin/sh", "-c", script], {"PATH": os.defpath, "HOME": str(folder)}, folder)


def trouble_after(folder, lease, mishap):
    waiting = shell(folder, "touch $TRAIN_ACCEPTANCE_NODE; sleep 600")
    with step(lease.allocation, waiting, folder / "log", nodes=2, has_gpus=False, shared=folder) as started:
        eventually(lambda: (folder / "n1").exists() and (folder / "n2").exists())
        mishap()
        eventually(lambda: started.wait(0.1))
    return started.trouble()


def test_the_request_follows_the_case_and_the_host_settings():
    stated = {"partition": "gpu", "gpu-type": "h100", "time-limit": "90s", "cpus-per-rank": 8}
    settings = Slurm.model_validate(stated | {"memory-per-rank": "1GiB", "options": "--nice=5"})
    assert request_for(Want(8, host_memory=2**30, exclusive=True, ranks=8, nodes=2), settings) == [
        *("--nodes=2", "--ntasks-per-node=1", "--cpus-per-task=32", "--gres=gpu:h100:4", "--mem=4096M"),
        *("--time=2", "--partition=gpu", "--exclusive", "--nice=5"),
    ]


def test_each_node_gets_its_gpu_and_no_secret(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", on_every_node(tmp_path, ScriptedGpus(tmp_path, "i").variables)["PATH"])
    monkeypatch.setenv("GITHUB_TOKEN", "secret")
    with allocated(tmp_path, Want(2, ranks=2, nodes=2)) as lease:
        assert [(node.name, node.gpus) for node in lease.allocation.nodes] == [
            ("n1", ["GPU-stand-in-0"]),
            ("n2", ["GPU-stand-in-0"]),
        ]
        assert "gres:gpu:1" in cluster("scontrol", "show", "job", lease.id).replace("gres/", "gres:")
        run_on_nodes(lease.allocation, shell(tmp_path, "env > $NODE_RANK"), 60, nodes=2, has_gpus=True)
    first, second = (dict(one.split("=", 1) for one in (tmp_path / n).read_text().splitlines()) for n in "01")
    assert (first["CUDA_VISIBLE_DEVICES"], first["MASTER_PORT"]) == ("0", second["MASTER_PORT"])
    assert first["HOME"] != second["HOME"]
    assert not [name for name in (*first, *client.variables()) if name.startswith(("SLURM_JOB", "GITHUB"))]
    assert cluster.jobs() == []
    too_large = Want(1, gpu_memory=2**50)
    with pytest.raises(RunnerError, match="needs GPUs of"), allocated(tmp_path, too_large):
        pass


def test_a_command_that_fails_on_one_node_is_stopped_on_the_other(cluster, tmp_path):
    with allocated(tmp_path) as lease:
        failing = shell(tmp_path, "[ $NODE_RANK = 1 ] && exit 7; sleep 600")
        assert run_on_nodes(lease.allocation, failing, 600, nodes=2, has_gpus=False).exit_code == 7
        assert (
            run_on_nodes(lease.allocation, shell(tmp_path, ":"), 60, nodes=1, has_gpus=False).exit_code == 0
        )


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("scancel {job}", "was cancelled from outside the run. Run again with --resume."),
        ("scancel --signal=TERM {job}", "was stopped from outside the run"),
        ("scancel {job}.1", "its step was killed from outside the run"),
        ("sbatch --partition=urgent --nodes=2 --exclusive --output=/dev/null --wrap=true", "was pre-empted"),
    ],
)
def test_what_the_cluster_does_to_a_job_is_trouble(cluster, tmp_path, words, said):
    with allocated(tmp_path) as lease:
        assert said in trouble_after(tmp_path, lease, lambda: cluster(*words.format(job=lease.id).split()))


def test_a_node_that_lacks_an_input_starts_nothing(cluster, tmp_path):
    keys = {"nodes": 2, "has_gpus": False, "shared": tmp_path, "inputs": [tmp_path / "model"]}
    with allocated(tmp_path, **{"file-delay": 1}) as lease:
        with step(lease.allocation, shell(tmp_path, "touch ran"), tmp_path / "log", **keys) as started:
            eventually(lambda: started.wait(0.1))
        assert f"did not see {tmp_path}/model" in started.trouble()
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_a_time_limit_is_trouble(cluster, tmp_path):
    with allocated(tmp_path, **{"time-limit": "1m"}) as lease:
        assert "reached its time limit. Raise 'time-limit'" in trouble_after(tmp_path, lease, lambda: None)


def test_a_wait_in_the_queue_ends_with_the_patience(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(queueing, "_SCHEDULING_SECONDS", 0)
    other = cluster("sbatch", "--parsable", "--exclusive", "--output=/dev/null", "--wrap=sleep 600").strip()
    with pytest.raises(BusyError, match=r"within 1 s.*--gpu-wait"), allocated(tmp_path, patience=1):
        pass
    assert cluster.jobs() == [other]
    cluster("scancel", other)


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"partition": "none"}, "Slurm refused sbatch: .*invalid partition"),
        ({"want": Want(0, ranks=3, nodes=3)}, "can never start this job: Partition"),
        ({"python": "/not/shared/python", "file-delay": 1}, "cannot run /not/shared/python.*nodes share"),
    ],
)
def test_a_cluster_that_cannot_serve_says_why(cluster, tmp_path, keys, said):
    with pytest.raises(RunnerError, match=said), allocated(tmp_path, **keys):
        pass
    eventually(lambda: not cluster.jobs())


def test_a_killed_controller_leaves_no_job(cluster, tmp_path):
    words, root = [sys.executable, "-c", _HOLD, tmp_path], Path(__file__).parents[1]
    with subprocess.Popen(words, cwd=root, stdout=subprocess.PIPE, text=True) as controller:
        assert (controller.stdout.readline(), len(cluster.jobs())) == ("granted\n", 1)
        controller.kill()
    eventually(lambda: not cluster.jobs(), 30)


def test_the_batch_script_ends_once_the_heartbeat_does(tmp_path, monkeypatch):
    monkeypatch.setattr(queueing, "_BEAT_SECONDS", 1)
    heartbeat = tmp_path / "it's beating"
    heartbeat.touch()
    with subprocess.Popen(["/bin/sh", "-c", holder_script(heartbeat, 0, silent=2)]) as holder:
        for beat in range(30):
            heartbeat.write_text(str(beat))
            time.sleep(0.1)
        assert holder.poll() is None
        assert holder.wait(60) == 0


def test_files_that_show_late_are_waited_for(cluster, tmp_path):
    shared = tmp_path / "runs/shared"
    shared.mkdir(parents=True)
    late = showing_files_late(tmp_path, 0.5)
    program = f"""
from pathlib import Path
from tests.test_slurm import *
shared = Path({str(shared)!r})
def on_both(code):
    command = Invocation([sys.executable, "-c", code], {late!r} | {{"HOME": str(shared)}}, shared)
    return run_on_nodes(lease.allocation, command, 60, nodes=2, has_gpus=False).exit_code
with allocated(shared) as lease:
    (shared / "given").write_text("x")
    own = f"'{{shared}}/' + os.environ['NODE_RANK']"
    assert not on_both(f"import os; open({{own}}, 'w').write(open('{{shared}}/given').read())")
    print((shared / "0").read_text() + (shared / "1").read_text())
"""
    root = Path(__file__).parents[1]
    ended = subprocess.run(
        [sys.executable, "-c", program], cwd=root, env=os.environ | late, capture_output=True, check=False
    )
    assert ended.stdout == b"xx\n", ended.stderr
    assert len(list((tmp_path / "notes").iterdir())) > 3  # The stand-in saw them being made.


def test_doctor_examines_the_cluster(cluster, tmp_path):
    cases.write_config(tmp_path, {}, {"wide": {"nodes": 2, "ranks": 2}, "huge": {"ranks": 8}})
    with serving([small_wheel(tmp_path, "packaging", {})]) as address:
        own = {
            "UV_DEFAULT_INDEX": f"http://{address}/simple",
            "TRAIN_ACCEPTANCE_CACHE": str(tmp_path / "cache"),
        }
        result = cases.command(tmp_path, "doctor", "--executor", "slurm", "--json", variables=own)
    found = json.loads(result.stdout[result.stdout.index("{\n") :])["findings"]
    said = {(finding["topic"], finding["status"]): finding["message"] for finding in found}
    assert "2 of 2 node(s) are up" in said["slurm", "ok"]
    assert "Slurm gave n1, n2" in said["trial", "ok"]
    assert [topic for topic, status in said if status == "problem"] == ["case huge"]
    assert (result.returncode, cluster.jobs()) == (3, [])


def test_several_nodes_need_the_executor(cli, tmp_path):
    wheel = small_wheel(tmp_path, "nothing", {"nothing.py": ""})
    cases.write_config(tmp_path, {}, {"a": {"nodes": 2, "ranks": 3}})
    assert "must be a multiple of 'nodes'" in cli("run", "--wheel", wheel).text
    cases.write_config(tmp_path, {}, {"a": {"nodes": 2, "ranks": 2, "same-as": "none"}})
    assert cli("run", "--wheel", wheel, "--output", "out", "--offline").code == 3
    assert "Run it with --executor slurm" in read(tmp_path / "out/run.json")["cases"][0]["trouble"]
