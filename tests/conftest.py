import json
import os
import shutil
import time
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import settings

from acceptance.cli.main import invoke
from acceptance.storage import count_fields
from benchmarks.snapshot import unpack
from benchmarks.stacks.slurm import two_nodes

collect_ignore = ["probe"]  # They need torch. tests/live/test_probe.py runs them.

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def outside_any_workflow():
    """The tests themselves may run in a GitHub job."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("GITHUB_")]:
            patch.delenv(name)
        yield


@dataclass
class Result:
    code: int
    text: str


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs the command in this process, in the test's own folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")

    def call(*words):
        code = invoke([str(word) for word in words])
        captured = capsys.readouterr()
        assert "Traceback" not in captured.err
        return Result(code, captured.out + captured.err)

    return call


@pytest.fixture(scope="session")
def format_1(tmp_path_factory):
    """Evidence of real runs, as the first release recorded it."""
    return unpack(1, tmp_path_factory.mktemp("format-1"))


@pytest.fixture(scope="session")
def format_3(tmp_path_factory):
    return unpack(3, tmp_path_factory.mktemp("format-3"))


@pytest.fixture(scope="session")
def format_4_earlier(tmp_path_factory):
    return unpack("4-earlier", tmp_path_factory.mktemp("format-4-earlier"))


@pytest.fixture(scope="session")
def format_4(tmp_path_factory):
    return unpack(4, tmp_path_factory.mktemp("format-4"))


@pytest.fixture(scope="session")
def format_5_earlier(tmp_path_factory):
    return unpack("5-earlier", tmp_path_factory.mktemp("format-5-earlier"))


@pytest.fixture(scope="session")
def format_5(tmp_path_factory):
    return unpack(5, tmp_path_factory.mktemp("format-5"))


@pytest.fixture(scope="session")
def recorded(tmp_path_factory, format_1, format_3, format_4_earlier, format_4, format_5_earlier, format_5):
    """Of each run of the benchmarks, the latest evidence."""
    folder = tmp_path_factory.mktemp("recorded")
    roots = (format_1, format_3, format_4_earlier, format_4, format_5_earlier, format_5)
    runs = {run.relative_to(root): run for root in roots for run in root.glob("*/*")}
    for name, run in runs.items():
        shutil.copytree(run, folder / name)
    return folder


@pytest.fixture
def release(recorded, tmp_path):
    """The test's folder holds a passed run in out/, with its config and its wheel in dist/."""
    shutil.copytree(recorded / "healthy/offload", tmp_path, dirs_exist_ok=True)
    return tmp_path


def need(program):
    """Skips on a developer's machine. .ci/run installs every such program, so there it fails."""
    if not shutil.which(program):
        (pytest.fail if os.environ.get("REQUIRE_PROGRAMS") else pytest.skip)(f"{program} is not installed.")


@pytest.fixture(scope="module")
def slurm():
    need("sbatch")
    with two_nodes() as cluster:
        yield cluster


@pytest.fixture
def cluster(slurm, monkeypatch):
    """A real Slurm with two idle nodes, which this process and its commands find."""
    for name, value in slurm.variables.items():
        monkeypatch.setenv(name, value)
    slurm.await_idle()
    return slurm


def eventually(condition, seconds=180):
    """Waits for something that must happen. The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def read(path):
    return json.loads(Path(path).read_text())


def edit(path, change):
    document = read(path)
    change(document)
    if "field_count" in document:
        document["field_count"] = count_fields(document)
    Path(path).write_text(json.dumps(document))


def checks_of(verdict, case=0):
    """The run's and one case's checks, by id, from verdict.json."""
    return {check["id"]: check for check in (*verdict["checks"], *verdict["cases"][case]["checks"])}


def failed(verdict, case=0):
    return {name for name, check in checks_of(verdict, case).items() if check["status"] == "failed"}


def unpassed(verdict, case=0):
    """A check that stands down opens the gate as one that passes does, so healthy cases pin these."""
    statuses = {name: check["status"] for name, check in checks_of(verdict, case).items()}
    return {name: status for name, status in statuses.items() if status != "passed"}
