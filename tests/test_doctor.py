import json

import pytest

from acceptance.contracts.host import Containers
from acceptance.environment.engine import Engine
from acceptance.planning.tiny import build_tiny_model
from benchmarks.stacks import cases
from benchmarks.stacks.nvml import ScriptedGpus
from benchmarks.stacks.wheels import small_wheel
from tests.index_server import closed_address, serving


@pytest.fixture
def doctor(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    gpus = ScriptedGpus(tmp_path, "ix")
    host = {"containers": {"engine": "no-such-engine"}, "models": {"big": "../model", "gone": "nowhere"}}
    (gpus.folder / "host.yml").write_text(json.dumps(host))
    build_tiny_model("llama", tmp_path / "model")

    def call(index, *words):
        own = {
            "TRAIN_ACCEPTANCE_CACHE": str(tmp_path / "cache"),
            "UV_DEFAULT_INDEX": index,
            "UV_HTTP_RETRIES": "0",
        }
        return cases.command(tmp_path, "doctor", *words, variables=gpus.variables | own)

    return call


def findings(result):
    found = json.loads(result.stdout[result.stdout.index("{\n") :])["findings"]
    assert all(finding["fix"] for finding in found if finding["status"] != "ok")
    return {(finding["topic"], finding["status"]): finding["message"] for finding in found}


def test_a_fit_host_and_its_record(doctor, tmp_path):
    cases.write_config(tmp_path, {}, {"a": {"model": "big", "device": "cuda"}})
    with serving([small_wheel(tmp_path, "packaging", {})]) as address:
        result = doctor(f"http://{address}/simple", "--json", "--markdown", "record.md")
    found = findings(result)
    problems = {topic for topic, status in found if status == "problem"}
    assert problems <= {"shared memory"}  # It is this machine's own.
    assert result.returncode == (3 if problems else 0)
    assert "1 of 2 GPU(s) usable" in found["driver", "ok"]
    assert "GPU 1: it is lost" in found["driver", "warning"]
    assert {("engine", "warning"), ("lock folder", "ok"), ("index", "ok"), ("models", "ok")} <= found.keys()
    assert "| driver | warning | GPU 1: it is lost" in (tmp_path / "record.md").read_text()


def test_every_problem_is_found_in_one_go(doctor, tmp_path):
    contained = {"environment": {"container": {"image": "0" * 63 + "a"}}}
    cases.write_config(tmp_path, {}, {"a": {"model": "gone", "device": "cuda", "ranks": 2}, "b": contained})
    (tmp_path / "gpus/locks").touch()
    result = doctor(f"http://me:s3cret-pass@{closed_address()}/simple", "--json")
    problems = {topic for topic, status in findings(result) if status == "problem"}
    assert problems - {"shared memory"} == {"engine", "lock folder", "index", "models", "case a"}
    assert (result.returncode, "s3cret-pass" in result.stdout) == (3, False)


@pytest.mark.parametrize(
    ("version", "access", "options"),
    [
        ("Docker version 28", None, ["--gpus", '"device=GPU-a,GPU-b"']),
        ("Docker version 28", "cdi", ["--device=nvidia.com/gpu=GPU-a", "--device=nvidia.com/gpu=GPU-b"]),
        ("podman version 4", None, ["--device=nvidia.com/gpu=GPU-a", "--device=nvidia.com/gpu=GPU-b"]),
    ],
)
def test_each_engine_is_asked_for_the_leased_gpus_alone(tmp_path, version, access, options):
    engine = Engine(["engine"], Containers.model_validate({"gpu-access": access}), tmp_path, version)
    assert engine.gpu_options(["GPU-a", "GPU-b"])[-2:] == options
    assert engine.gpu_options([]) == ["--env=NVIDIA_VISIBLE_DEVICES=void"]


def test_an_old_driver_and_a_missing_compiler_are_pointed_out(tmp_path):
    variables = ScriptedGpus(tmp_path, "i", old_driver=True).variables | {"PATH": str(tmp_path)}
    variables["TRAIN_ACCEPTANCE_CACHE"] = str(tmp_path / "cache")
    found = findings(cases.command(tmp_path, "doctor", "--json", "--offline", variables=variables))
    assert "470.256.02 is too old for CUDA 13" in found["driver", "warning"]
    assert "A C compiler is missing" in found["compiler", "warning"]
