"""An environment is checked beside its first case. The wheels have no torch, so each job fails at once."""

import pytest

from acceptance.storage import read_evidence
from benchmarks.stacks.cases import command, write_config
from benchmarks.stacks.nvml import ScriptedGpus
from benchmarks.stacks.wheels import small_wheel
from tests.conftest import checks_of, failed, read
from tests.index_server import serving

OPENS_A_GPU = "import os\nassert os.environ['CUDA_VISIBLE_DEVICES']"


@pytest.fixture
def run(tmp_path):
    def call(output, *, source="", device="cpu", gpus="i", helpers=("1.0",)):
        write_config(tmp_path, {}, {"a": {"recipe": "llamafactory", "device": device}})
        files = {"llamafactory/__init__.py": source, "llamafactory/train/tuner.py": ""}
        small_wheel(tmp_path / "dist", "lib", files, metadata="Requires-Dist: helper\n")
        with serving([small_wheel(tmp_path, "helper", {}, version=one) for one in helpers]) as address:
            variables = ScriptedGpus(tmp_path, gpus).variables | {
                "TRAIN_ACCEPTANCE_CACHE": str(tmp_path / "cache"),
                "UV_DEFAULT_INDEX": f"http://{address}/simple",
            }
            command(
                tmp_path,
                "run",
                "--wheel",
                "dist",
                "--gpu-wait",
                "1s",
                "--output",
                output,
                variables=variables,
            )
        return read(tmp_path / output / "verdict.json"), read_evidence(tmp_path / output)

    return call


@pytest.mark.parametrize(
    ("source", "gpus", "status"),
    [("", "m", "passed"), (OPENS_A_GPU, "i", "passed"), ("import absent", "i", "failed")],
    ids=["takes no GPU", "is given one if it needs one", "fails with one too"],
)
def test_an_import(run, source, gpus, status):
    verdict, evidence = run("out", source=source, device="cuda", gpus=gpus)
    assert checks_of(verdict)["env.imports"]["status"] == status
    assert bool(evidence.cases.get("a")) == (source == OPENS_A_GPU)


def test_the_launch_beside_a_failed_import_is_thrown_away(run):
    verdict, evidence = run("out", source="import time\ntime.sleep(1)\nimport absent")
    assert (failed(verdict), evidence.cases.get("a", {})) == ({"env.imports"}, {})


def test_a_start_on_outdated_versions_is_made_again(run):
    run("first")
    _, evidence = run("second", helpers=("1.0", "2.0"))
    (plan,) = evidence.run.cases
    assert any(span.subject.endswith("resolved again") for span in evidence.run.timeline)
    assert "helper==2.0" in evidence.run.pins_of("a")
    assert evidence.cases["a"]["train"].launch.identity == evidence.run.identity_of(plan)
