"""The example workflows under act, with real builds, real training and a real index."""

import os
import shutil
import subprocess
import sys

import pytest
import yaml

from acceptance.storage import sha256_of
from benchmarks.faults.catalog import FAULTS
from benchmarks.stacks import cases
from benchmarks.stacks.wheels import PEFT, TRAINER_STACK, replace
from tests.act import ROOT, Act, pypiserver
from tests.conftest import checks_of, failed, need, read
from tests.live.test_first_hour import unpacked

pytestmark = [pytest.mark.live, pytest.mark.slow]

RELEASE = ROOT / "examples/workflows/release.yml"
TAG = {"ref": "refs/tags/v1.0"}
PYPROJECT = """
[build-system]
requires = ["flit_core>=3.9"]
build-backend = "flit_core.buildapi"
[project]
name = "offload_trainer"
version = "1.0"
description = "A small trainer"
dependencies = ["peft"]
"""
SMOKE = cases.OFFLOAD | {"depth": "smoke", "ranks": 1}


@pytest.fixture
def act(tmp_path):
    need("act")
    return Act(tmp_path)


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "project"
    cases.write_config(folder, {"requirements": TRAINER_STACK}, {"llama": SMOKE})
    shutil.copy(ROOT / "benchmarks/stacks/offload_trainer/offload_trainer.py", folder)
    (folder / "pyproject.toml").write_text(PYPROJECT)
    return folder


@pytest.fixture
def index(tmp_path):
    with pypiserver(tmp_path / "packages") as url:
        yield url


def test_a_healthy_wheel_is_uploaded_verified_and_accepted_again(act, project, index, tmp_path):
    result = act.run(project, "push", RELEASE, payload=TAG, index=index)
    assert result.returncode == 0, result.stdout
    uploaded = {path.name: sha256_of(path) for path in (tmp_path / "packages").iterdir()}
    (candidate,), (public,) = act.evidence(), act.evidence("index")
    assert uploaded == {
        file["filename"]: file["sha256"] for file in read(candidate / "verdict.json")["candidates"]
    }
    assert sorted(uploaded) == ["offload_trainer-1.0-py2.py3-none-any.whl", "offload_trainer-1.0.tar.gz"]
    assert read(candidate / "run.json")["origin"]["repository"] == "org/lib"
    verdict = read(public / "verdict.json")
    assert (verdict["status"], verdict["notes"]) == (
        "passed",
        ["Case llama resolved exactly as in the earlier run."],
    )


def test_a_faulty_wheel_never_arrives_even_if_the_publish_job_runs(act, project, index, tmp_path):
    source = project / "offload_trainer.py"
    source.write_text(FAULTS["second-file-holds-zeros"].edits[source.name](source.read_text()))
    workflow = yaml.safe_load(RELEASE.read_text().replace("\non:", '\n"on":'))
    workflow["jobs"]["publish"]["if"] = "always()"
    (project / "release.yml").write_text(yaml.safe_dump(workflow))
    result = act.run(project, "push", "release.yml", payload=TAG, index=index)
    assert (result.returncode, list((tmp_path / "packages").iterdir())) == (1, []), result.stdout
    assert "adapter.saved" in failed(read(act.evidence()[0] / "verdict.json"))
    assert result.stdout.count("FAILED adapter.saved in llama") == 2  # By the run, and again by the gate.


def test_a_wheel_rebuilt_after_acceptance_never_arrives(act, project, index, tmp_path):
    workflow = yaml.safe_load(RELEASE.read_text().replace("\non:", '\n"on":'))
    rebuild = f"SOURCE_DATE_EPOCH=1700000000 {sys.executable} -m build --installer uv --wheel"
    workflow["jobs"]["publish"]["steps"].insert(2, {"run": rebuild})
    (project / "release.yml").write_text(yaml.safe_dump(workflow))
    result = act.run(project, "push", "release.yml", payload=TAG, index=index)
    assert (result.returncode, list((tmp_path / "packages").iterdir())) == (1, []), result.stdout
    assert read(act.evidence()[0] / "verdict.json")["status"] == "passed"
    assert "none-any.whl has changed" in result.stdout


def test_manual_dispatch_rehearses_a_model_that_the_config_lacks_and_opens_no_gate(act, project, index):
    workflow = ROOT / "examples/workflows/dispatch.yml"
    result = act.run(
        project, "workflow_dispatch", workflow, payload={"inputs": {"model": "tiny:qwen2"}}, index=index
    )
    assert (result.returncode, "This is a rehearsal" in result.stdout) == (0, True), result.stdout
    (evidence,) = act.evidence()
    assert [case["name"] for case in read(evidence / "verdict.json")["cases"]] == ["tiny-qwen2"]
    gate = cases.command(project, "gate", "--evidence", evidence, "--dist", ".", "--offline")
    assert (gate.returncode, "no evidence of case llama" in gate.stdout) == (1, True)


EXTENSION = """
#include <Python.h>
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "_native"};
PyMODINIT_FUNC PyInit__native(void) { return PyModuleDef_Init(&module); }
"""


@pytest.fixture
def compiled(tmp_path):
    """peft, with a C extension that it imports, and with what `init` writes."""
    project = unpacked(PEFT, tmp_path)
    (project / "src/peft/_native.c").write_text(EXTENSION)
    with (project / "src/peft/__init__.py").open("a") as source:
        source.write("from . import _native\n")
    extension = "Extension('peft._native', ['src/peft/_native.c'])"
    with_extension = replace(
        "\nsetup(", f"\nfrom setuptools import Extension\nsetup(ext_modules=[{extension}],"
    )
    (project / "setup.py").write_text(with_extension((project / "setup.py").read_text()))
    assert cases.command(project, "init", variables={"CUDA_VISIBLE_DEVICES": ""}).returncode == 0
    return project


def test_a_compiled_project_goes_from_init_to_a_verified_release(act, compiled, index, tmp_path):
    tag = {"ref": f"refs/tags/v{PEFT.partition('==')[2]}"}
    result = act.run(compiled, "push", ".github/workflows/acceptance.yml", payload=tag, index=index)
    assert result.returncode == 0, result.stdout
    uploaded = sorted(path.name.rpartition("_28_")[2] for path in (tmp_path / "packages").iterdir())
    assert uploaded == ["aarch64.whl", f"{PEFT.replace('==', '-')}.tar.gz", "x86_64.whl"]
    assert "PASSED: 3 checks passed" in result.stdout  # By verify.
    statement = read(next(act.artifacts.glob("acceptance-statement-*/statement.json")))
    assert (len(statement["subject"]), statement["predicate"]["result"]) == (2, "WARNED")
    assert [file["name"][-11:] for file in statement["predicate"]["untestedFiles"]] == ["aarch64.whl"]
    checks = checks_of(read(act.evidence()[0] / "verdict.json"))
    assert [name for name, check in checks.items() if check["status"] != "passed"] == ["eval.replay"]
    assert "env.as-user" in checks


def test_its_rehearsal_runs_the_gate_and_uploads_nothing(act, compiled, index, tmp_path):
    inputs = {"inputs": {"model": "tiny:qwen2"}}
    result = act.run(
        compiled, "workflow_dispatch", ".github/workflows/acceptance.yml", payload=inputs, index=index
    )
    assert (result.returncode, "This is a rehearsal" in result.stdout) == (0, True), result.stdout
    assert [case["name"] for case in read(act.evidence()[0] / "verdict.json")["cases"]] == ["tiny-qwen2"]
    assert list((tmp_path / "packages").iterdir()) == []


def test_the_action_installs_from_a_wheelhouse_with_no_index(tmp_path):
    download = [
        "download",
        "--quiet",
        "--no-deps",
        "-r",
        ROOT / "action/requirements.lock",
        "--dest",
        "my wheels",
    ]
    subprocess.run([sys.executable, "-m", "pip", *download], cwd=tmp_path, check=True)
    variables = {"RUNNER_TEMP": str(tmp_path), "GITHUB_OUTPUT": "outputs", "ACCEPT_WHEELHOUSE": "my wheels"}
    variables |= {"PATH": os.environ["PATH"], "PIP_NO_INDEX": "1"}
    subprocess.run([ROOT / "action/install.sh"], cwd=tmp_path, env=variables, check=True)
    python = (tmp_path / "outputs").read_text().strip().removeprefix("python=")
    assert (
        subprocess.run([python, "-I", "-m", "acceptance", "schema"], stdout=subprocess.DEVNULL).returncode
        == 0
    )
