"""A pass does not outlive what its case ran with. tests/live/test_attribution.py has a script's modules."""

import pytest

from benchmarks.stacks.cases import write_config
from tests.conftest import read
from tests.small_server import case, command, server_wheel
from tests.test_resuming_a_run import GATE, RESUME, launch_of

PASSED = {"KERNEL_MODE": "careful-mode"}


def configure(folder, key="first-secret"):
    environment = {"mounts": ["data"], "pass-env": ["KERNEL_*"], "env": {"SERVICE_API_KEY": key}}
    write_config(folder, environment, {"a": case(folder / "data/table.json")})


@pytest.fixture
def project(tmp_path):
    server_wheel(tmp_path)
    (tmp_path / "data").mkdir()
    for name in ("table.json", "unnamed.json"):
        (tmp_path / "data" / name).write_text("{}")
    configure(tmp_path)
    result = command(tmp_path, *RESUME, **PASSED)
    assert result.returncode == 0, result.stdout
    return tmp_path


def change_the_file(folder):
    (folder / "data/table.json").write_text("[]")
    return PASSED


def change_the_passed_value(_folder):
    return {"KERNEL_MODE": "reckless-mode"}


def change_the_key(folder):
    configure(folder, "second-secret")
    return PASSED


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (change_the_file, "data/table.json"),
        (change_the_passed_value, "KERNEL_MODE"),
        (change_the_key, "SERVICE_API_KEY"),
    ],
)
def test_the_gate_refuses_the_pass_and_resume_runs_the_case_again(project, change, named):
    first, variables = launch_of(project, "a"), change(project)
    refusal = command(project, *GATE, **variables)
    assert (refusal.returncode, named in refusal.stdout) == (1, True), refusal.stdout
    assert command(project, *RESUME, **variables).returncode == 0
    assert launch_of(project, "a") != first
    assert command(project, *GATE, **variables).returncode == 0


def test_a_pass_stands_where_nothing_that_it_used_has_changed(project):
    first = launch_of(project, "a")
    (project / "data/unnamed.json").write_text("[]")
    assert command(project, *GATE).returncode == 0  # The gate's own step has no KERNEL_MODE.
    assert (command(project, *RESUME, **PASSED).returncode, launch_of(project, "a")) == (0, first)
    recorded = str(read(project / "out/run.json"))
    assert ("first-secret" in recorded, "careful-mode" in recorded) == (False, False)
