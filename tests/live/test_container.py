"""Real Podman, with an image that declares a health check, an entrypoint and a user."""

import json
import os
import secrets
import signal
import subprocess
from pathlib import Path

import pytest

from acceptance.contracts.config import Container
from acceptance.contracts.host import Containers
from acceptance.environment.container import ContainerSandbox
from acceptance.environment.engine import find_engine
from acceptance.environment.sandbox import Access, readable, writable
from acceptance.errors import RunnerError
from acceptance.scheduling.processes import run_to_end
from benchmarks.stacks import cases
from benchmarks.stacks.wheels import COMMAND, PEFT, TRAINER_STACK, released
from tests.conftest import eventually, need, read
from tests.podman import private_podman

pytestmark = [
    pytest.mark.live,
    pytest.mark.container,
    pytest.mark.xdist_group("container"),
]


@pytest.fixture(scope="module")
def podman():
    need("podman")
    with private_podman() as podman:
        yield podman


def sandbox(podman, folder, image=None, run="0"):
    engine = find_engine(Containers(engine=podman.command, options=podman.options), folder)
    return ContainerSandbox(engine, Container(image=image or podman.image), run, folder, pull=False)


def job_of(podman, case):
    names = podman("ps", "--no-trunc", "--format", "{{.Names}} {{.Command}}").splitlines()
    return next((line.split()[0] for line in names if f"cases/{case}/jobs/train/job.json" in line), None)


@pytest.mark.slow
def test_a_lora_case_passes_and_cancelling_the_next_leaves_no_container(podman, tmp_path):
    (tmp_path / "mailbox").mkdir()
    guest = [Path(__file__).with_name("gpu_guest.py"), "/mailbox", "guest"]
    environment = {
        "requirements": TRAINER_STACK,
        "container": {"image": podman.image},
        "mounts": ["mailbox:/mailbox:rw"],
    }
    chosen = {"lora": {"ranks": 2, "depth": "standard"}, "guest": {"recipe": "script", "script": guest}}
    cases.write_config(tmp_path, environment | {"env": {"CUDA_LAUNCH_BLOCKING": "not-in-argv"}}, chosen)
    words = [*COMMAND, "run", "--wheel", released(PEFT), "--output", "out", "--keep-checkpoints"]
    variables = os.environ | {"TRAIN_ACCEPTANCE_HOST": str(podman.host_file)}
    with subprocess.Popen(words, cwd=tmp_path, env=variables) as run:
        try:
            eventually(lambda: (tmp_path / "mailbox/guest.started").exists() or run.poll() is not None, 900)
            assert run.poll() is None
            (found,) = json.loads(podman("inspect", job_of(podman, "guest")))
        finally:
            run.send_signal(signal.SIGINT)
    assert (run.returncode, podman.containers()) == (130, [])
    assert json.loads(podman("image", "inspect", podman.image))[0]["Healthcheck"]["Test"] == [
        "CMD-SHELL",
        "exit 1",
    ]
    assert found["Config"]["Healthcheck"]["Test"] == ["NONE"]
    host = found["HostConfig"]
    assert (host["Init"], host["ReadonlyRootfs"], host["NetworkMode"], host["ShmSize"]) == (
        True,
        True,
        "none",
        2**34,
    )
    assert not found["EffectiveCaps"]
    assert (host["PidsLimit"] or 0) <= 0
    assert [mount["RW"] for mount in found["Mounts"] if "tiny-llama" in mount["Destination"]] == [False]
    assert "not-in-argv" not in json.dumps(found)
    verdict = read(tmp_path / "out/verdict.json")
    others = {check["id"] for check in verdict["cases"][0]["checks"] if check["status"] != "passed"}
    assert others == {"same.release", "same.case", "eval.replay"}
    assert verdict["cases"][1]["status"] == "inconclusive"
    assert read(tmp_path / "out/run.json")["environments"]["lora"]["image"] == podman.image
    assert {path.stat().st_uid for path in (tmp_path / "out").rglob("*")} == {os.getuid()}


PROGRAM = """
import json, os, socket, sys
def writes(path):
    try:
        open(path, "w").close()
        return True
    except OSError:
        return False
print(json.dumps({
    "writes": [writes(path) for path in sys.argv[1:4]],
    "sees": os.path.exists(sys.argv[4]),
    "interfaces": [name for _, name in socket.if_nameindex()],
    "variables": [os.environ.get(name) for name in ("TEXT", "OF_THE_IMAGE", "PYTHONPATH", "HF_TOKEN")],
}))
"""


def test_a_job_has_what_it_is_given_and_no_more(podman, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "not-for-jobs")
    own, model, private = (tmp_path / name for name in ('a, "b": c', "model", "private"))
    for folder in (own, model, private):
        folder.mkdir()
    text = "it's $(two)\nlines"
    python = next(path.name for path in podman.host_file.parent.glob("image/root/usr/local/bin/*"))
    words = [python, "-c", PROGRAM, own / "file", model / "file", "/file", private]
    access = Access([*writable(own), *readable([model])])
    outcome = run_to_end(sandbox(podman, tmp_path).invocation(words, {"TEXT": text}, own, access))
    expected = {"writes": [True, False, False], "sees": False, "interfaces": ["lo"]}
    assert json.loads(outcome.tail(1)[0]) == expected | {"variables": [text, "kept", None, None]}
    assert podman.containers() == []


def test_a_failure_of_the_engine_blames_no_wheel(podman, tmp_path):
    with pytest.raises(RunnerError, match="not on this machine"):
        sandbox(podman, tmp_path, "0" * 64)
    start = sandbox(podman, tmp_path).invocation(
        ["true"], {}, tmp_path, Access(writable(tmp_path), ["GPU-absent"])
    )
    with pytest.raises(RunnerError, match=r"engine failed.*GPU-absent"):
        run_to_end(start)
    assert podman.containers() == []


def test_clean_removes_the_containers_of_our_dead_runs_and_no_others(podman, tmp_path):
    for folder in (tmp_path / "ours", tmp_path / "theirs"):
        folder.mkdir()
        words = list(
            sandbox(podman, folder, run=secrets.token_hex(8)).invocation([], {}, Path("/"), Access([])).words
        )
        words[words.index("run", len(podman.command))] = "create"
        subprocess.run(words, check=True)
    theirs = next(word for word in words if word.startswith("--name=")).removeprefix("--name=")
    variables = {
        "TRAIN_ACCEPTANCE_HOST": str(podman.host_file),
        "TRAIN_ACCEPTANCE_CACHE": str(tmp_path / "ours"),
    }
    assert "Removed the container" in cases.command(tmp_path, "runner", "clean", variables=variables).stdout
    assert podman.containers() == [theirs]
    podman("rm", theirs)


def test_doctor_starts_the_image(podman, tmp_path):
    cases.write_config(tmp_path, {"container": {"image": podman.image}}, {"a": {}})
    result = cases.command(tmp_path, "doctor", variables={"TRAIN_ACCEPTANCE_HOST": str(podman.host_file)})
    assert (result.returncode, f"{podman.image} starts." in result.stdout) == (0, True), result.stdout
