"""`run --resume`, after the run was killed and with `--case`."""

import os
import subprocess

import pytest

from acceptance.storage import RESERVE
from benchmarks.stacks.cases import write_config
from benchmarks.stacks.wheels import COMMAND
from tests import small_server
from tests.conftest import eventually, read
from tests.small_server import case, command, server_wheel

RESUME = ("run", "--wheel", "dist", "--output", "out", "--offline", "--resume")
GATE = ("gate", "--evidence", "out", "--dist", "dist", "--offline")


@pytest.fixture
def project(tmp_path):
    server_wheel(tmp_path)
    write_config(tmp_path, {}, {"a": case(), "b": case(tmp_path / "b")})
    return tmp_path


def launch_of(project, name):
    return read(project / f"out/cases/{name}/serve/launch.json")


def kill_during_b(project):
    (project / "b.hold").touch()
    variables = os.environ | small_server.variables(project)
    with subprocess.Popen([*COMMAND, *RESUME], cwd=project, env=variables) as run:
        eventually((project / "b.held").exists)
        assert "still going" in command(project, *RESUME).stdout
        run.kill()
    (project / "b.hold").unlink()
    (project / "b.held").unlink()


def test_a_pass_survives_two_kills_and_a_retry_of_another_case(project):
    kill_during_b(project)
    first = launch_of(project, "a")
    kill_during_b(project)
    result = command(project, *RESUME, "--case", "b")
    assert result.returncode == 0, result.stdout
    assert launch_of(project, "a") == first
    assert command(project, *GATE).returncode == 0


def test_a_kill_before_anything_was_recorded(project):
    (project / "out").mkdir()
    (project / "out" / RESERVE).touch()
    assert command(project, *RESUME).returncode == 0


def test_a_kill_while_the_last_try_was_being_set_aside(project):
    assert command(project, *RESUME).returncode == 0
    first = launch_of(project, "a")
    (project / "out/earlier/001").mkdir(parents=True)
    (project / "out/cases").rename(project / "out/earlier/001/cases")
    result = command(project, *RESUME)
    assert (result.returncode, launch_of(project, "a")) == (0, first), result.stdout


def test_a_changed_case_that_is_not_named_loses_its_pass_and_is_not_run(project):
    assert command(project, *RESUME).returncode == 0
    write_config(project, {}, {"a": case("changed"), "b": case(project / "b")})
    command(project, *RESUME, "--case", "b")
    assert [plan["name"] for plan in read(project / "out/run.json")["cases"]] == ["b"]
    assert command(project, *GATE).returncode == 1
