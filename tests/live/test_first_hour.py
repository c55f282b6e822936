"""A new user's path, on real projects: `init`, a typo, a cancelled run, and a dependency that breaks."""

import os
import shutil
import signal
import subprocess
import tarfile
from pathlib import Path

import pytest
import requests
from uv import find_uv_bin

from acceptance.release.index import Index
from benchmarks.stacks import cases, wheels
from benchmarks.stacks.nvml import ScriptedGpus
from tests.conftest import checks_of, eventually, failed, read

pytestmark = pytest.mark.live

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
SMOKE = {"depth": "smoke"}


def unpacked(pin, folder):
    name, version = pin.split("==")
    sdist = f"{name}-{version}.tar.gz"
    (folder / sdist).write_bytes(requests.get(Index(None).files(name)[sdist].url, timeout=180).content)
    with tarfile.open(folder / sdist) as archive:
        archive.extractall(folder, filter="data")
    return folder / f"{name}-{version}"


def build(project):
    subprocess.run([find_uv_bin(), "build", "--quiet"], cwd=project, check=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "pin", [wheels.PEFT, wheels.TRL, wheels.ACCELERATE, wheels.LLAMAFACTORY, wheels.LIGHTNING, wheels.LITGPT]
)
def test_init_run_and_gate_pass_with_no_edit(tmp_path, pin):
    project = unpacked(pin, tmp_path)
    assert cases.command(project, "init", variables=NO_GPU).returncode == 0
    build(project)
    assert cases.run(project, ["--wheel", "dist"]) == 0, (project / "run.log").read_text()
    assert checks_of(read(project / "out/verdict.json"))["candidate.exercised"]["status"] == "passed"
    gate = cases.command(project, "gate", "--evidence", "out", "--dist", "dist", "--offline")
    assert gate.returncode == 0, gate.stdout


@pytest.mark.slow
def test_the_tutorial_on_a_loop_of_ones_own(tmp_path):
    project = shutil.copytree(Path(__file__).parents[2] / "examples/own-loop", tmp_path / "project")
    build(project)
    assert cases.run(project, ["--wheel", "dist"]) == 0, (project / "run.log").read_text()
    shutil.rmtree(project / "out")
    library = project / "src/minitrain/__init__.py"
    library.write_text(library.read_text().replace("optimizer.zero_grad()", ""))
    build(project)
    assert cases.run(project, ["--wheel", "dist"]) == 1
    assert "grad.replay" in failed(read(project / "out/verdict.json"))


@pytest.mark.slow
def test_the_script_to_fill_in_lacks_only_the_projects_code(tmp_path):
    (tmp_path / "pyproject.toml").write_text('[project]\nname = "kernels-of-mine"\n')
    wheels.small_wheel(
        tmp_path / "dist", "kernels_of_mine", {"mine.py": "def apply(model):\n    return model\n"}
    )
    cases.command(tmp_path, "init", variables=NO_GPU)
    config = (tmp_path / "acceptance.yml").read_text().replace("depth: full", "depth: standard")
    (tmp_path / "acceptance.yml").write_text(
        config.replace("as-user: true", f"requirements: [{wheels.TORCH}]")
    )
    cases.run(tmp_path, ["--wheel", "dist"])
    assert failed(read(tmp_path / "out/verdict.json")) == {"candidate.exercised"}


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (
            {"args": {"learning_rte": 1e-3}},
            "a.args: unknown argument 'learning_rte'. Did you mean 'learning_rate'?",
        ),
        pytest.param({"lora": {"use_rslroa": True}}, "Did you mean 'use_rslora'?", marks=pytest.mark.slow),
        pytest.param({"model": "tiny:lama"}, "Did you mean 'tiny:llama'", marks=pytest.mark.slow),
    ],
)
def test_a_typo_is_named_before_any_gpu_is_asked_for(tmp_path, case, message):
    """Every GPU is taken, so a run that asked for one would end as inconclusive."""
    cases.write_config(tmp_path, {"requirements": wheels.TRAINER_STACK}, {"a": case | {"device": "cuda"}})
    words = ("run", "--wheel", wheels.released(wheels.PEFT), "--gpu-wait", "1s", "--output", "out")
    result = cases.command(tmp_path, *words, variables=ScriptedGpus(tmp_path, "m").variables)
    assert (result.returncode, message in result.stdout, (tmp_path / "out").exists()) == (2, True, False)


@pytest.mark.slow
def test_a_cancelled_run_is_finished_without_its_passed_cases(tmp_path):
    cases.write_config(tmp_path, {"requirements": wheels.TRAINER_STACK}, {"a": SMOKE, "b": SMOKE, "c": SMOKE})
    words = ["run", "--wheel", wheels.released(wheels.PEFT), "--output", "out", "--resume"]

    def begun(case):
        plans = read(tmp_path / "out/run.json")["cases"] if (tmp_path / "out/run.json").exists() else ()
        return any(plan["name"] == case and plan["identity"] for plan in plans)

    with subprocess.Popen([*wheels.COMMAND, *words], cwd=tmp_path) as first:
        eventually(lambda: begun("c"), 600)
        assert "still going" in cases.command(tmp_path, *words).stdout
        os.kill(first.pid, signal.SIGTERM)
    launches = {name: read(tmp_path / f"out/cases/{name}/train/launch.json") for name in "ab"}
    changed = {"a": SMOKE, "b": SMOKE | {"args": {"seed": 1}}, "c": SMOKE}
    cases.write_config(tmp_path, {"requirements": wheels.TRAINER_STACK}, changed)
    result = cases.command(tmp_path, *words)
    assert (first.returncode, result.returncode) == (143, 0), result.stdout
    assert [read(tmp_path / f"out/cases/{name}/train/launch.json") == launches[name] for name in "ab"] == [
        True,
        False,
    ]
    assert (tmp_path / "out/earlier/001/cases/b/train/rank-0.json").exists()


@pytest.mark.slow
def test_blame_names_transformers_among_harmless_changes(tmp_path):
    """transformers 5.9.0 counts a label that is never predicted."""
    harmless = [
        "certifi==2025.8.3",
        "idna==3.10",
        "jinja2==3.1.4",
        "psutil==6.1.1",
        "pyyaml==6.0.2",
        "tqdm==4.67.1",
    ]
    case = {"depth": "standard", "data": "builtin:unmasked"}
    candidate = ["--wheel", wheels.released(wheels.PEFT)]
    for name, pins in (("passed", [wheels.TRANSFORMERS]), ("failed", ["transformers==5.9.0", *harmless])):
        cases.write_config(tmp_path / name, {"requirements": [wheels.TORCH, *pins]}, {"a": case})
        assert cases.run(tmp_path / name, candidate) == (name == "failed")
    cases.write_config(tmp_path, {"requirements": [wheels.TORCH]}, {"a": case})
    result = cases.command(
        tmp_path, "blame", *candidate, "--evidence", "failed/out", "--against", "passed/out"
    )
    assert (result.returncode, "a: transformers 5.27.1 -> 5.9.0 makes it fail" in result.stdout) == (
        0,
        True,
    ), result.stdout
    assert not any(pin.partition("==")[0] in result.stdout.splitlines()[-1] for pin in harmless)
