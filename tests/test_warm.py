"""Ranks that are forked from a warm process. A library of a few lines stands where torch would."""

import json
import subprocess
import venv
from contextlib import ExitStack

import psutil
import pytest

from acceptance.environment.provenance import site_packages
from acceptance.pipeline.workspace import PROBE_PACKAGE, install_probe
from acceptance.scheduling.processes import Invocation
from acceptance.scheduling.warm import forked, warm_process
from tests.conftest import eventually

ENTRY = f"""
import os, sys, time
from functools import partial
from pathlib import Path
from {PROBE_PACKAGE}.patching import Imports
from {PROBE_PACKAGE}.warm.listing import listed_in
from {PROBE_PACKAGE}.warm.waiting import wait_for_a_job

if sys.argv[1] == "--warm":
    job = wait_for_a_job(*sys.argv[2:])
else:
    job = sys.argv[1]
    Imports().observers.append(partial(listed_in, Path("listing")))
exec(Path(job).read_text())
"""
LIBRARIES = {
    "ranked": "import os\nRANK, PID, ALL = os.environ['RANK'], os.getpid(), dict(os.environ)\n"
    "os.get_exec_path(os.environ)",
    "ported": "import os\nPORT = os.environ.get('MASTER_PORT')",
    "threaded": "import threading\nthreading.Thread(target=threading.Event().wait, daemon=True).start()",
}


@pytest.fixture
def ranks(tmp_path):
    """Returns a function that runs a job once for real, and gives two warm processes for it."""
    venv.create(tmp_path / "venv", symlinks=True)
    for name, source in LIBRARIES.items():
        (site_packages(tmp_path / "venv") / f"{name}.py").write_text(source)
    (entry := install_probe(tmp_path / "probe")).write_text(ENTRY)
    words = [str(tmp_path / "venv/bin/python"), str(entry)]

    def warm(rank, job):
        (folder := tmp_path / str(rank)).mkdir()
        variables = {"RANK": str(rank)}
        subprocess.run([*words, job], env=variables | {"MASTER_PORT": "1"}, cwd=folder, check=True)
        start = Invocation(words, variables, folder)
        return started.enter_context(warm_process(start, folder / "listing", folder / "log", []))

    def call(source):
        (job := tmp_path / "first.py").write_text(source)
        return [warm(rank, job) for rank in (0, 1)]

    with ExitStack() as started:
        yield call


def launch(parents, folder, source):
    assert all(parent.is_ready(60) for parent in parents)
    (folder / "job.py").write_text(source)
    with forked(parents, folder / "job.py", folder, {"MASTER_PORT": "2"}) as tree:
        eventually(lambda: tree.wait(0.1))
    return tree.exit_code


def test_each_rank_finds_what_its_own_import_would_have_read(ranks, tmp_path):
    parents = ranks("import ranked, ported")
    job = """
import json, ranked, ported
found = [ranked.RANK, ranked.PID == os.getppid(), ported.PORT]
Path("found-" + os.environ["RANK"]).write_text(json.dumps(found))
"""
    assert launch(parents, tmp_path, job) == 0
    found = [json.loads((tmp_path / f"found-{rank}").read_text()) for rank in (0, 1)]
    assert found == [["0", True, "2"], ["1", True, "2"]]
    assert "ported reads MASTER_PORT" in (tmp_path / "0/log").read_text()


def test_a_launch_leaves_nothing_to_the_next(ranks, tmp_path):
    parents = ranks("import ranked")
    job = "import ranked\nassert not hasattr(ranked, 'used')\nranked.used = True"
    assert [launch(parents, tmp_path, job) for _ in range(2)] == [0, 0]


def test_a_rank_that_fails_ends_the_others_though_they_ignore_sigterm(ranks, tmp_path):
    parents = ranks("import ranked")
    job = """
import signal
if os.environ["RANK"] == "0":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    Path("draft").write_text(str(os.getpid()))
    Path("draft").rename("pid")
    time.sleep(600)
while not Path("pid").exists():
    time.sleep(0.01)
sys.exit(3)
"""
    assert launch(parents, tmp_path, job) == 1
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))
    assert launch(parents, tmp_path, "") == 0


def test_imports_that_start_a_thread_are_not_forked_from(ranks):
    assert [parent.is_ready(60) for parent in ranks("import threaded")] == [False, False]
