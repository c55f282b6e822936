"""Real wheels with a planted fault. benchmarks/faults has many more."""

import os
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from dataclasses import replace

import psutil
import pytest

from benchmarks.faults.catalog import FAULTS, LAYER, LEAK, PEFT_MODEL
from benchmarks.faults.fault import around
from benchmarks.stacks import cases
from benchmarks.stacks.wheels import COMMAND, PEFT, TRAINER_STACK, plant, released, small_wheel
from tests.conftest import checks_of, failed, read

pytestmark = pytest.mark.live

HANG = around(
    "Linear.forward",
    """
    import signal, subprocess, time
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    subprocess.Popen(["sh", "-c", "trap '' TERM; sleep 600 &"], start_new_session=True, env={})
    time.sleep(600)
    """,
)


def reject(fault, folder):
    """tests/live/test_comparing.py tries failures on the last release."""
    fault = replace(fault, case={**fault.case, "same-as": "none"})
    assert fault.run(folder, ("smoke",)) == 1, (folder / "run.log").read_text()
    return read(folder / "out/verdict.json")


def test_a_nan_on_rank_1_only(tmp_path):
    verdict = reject(FAULTS["nan-on-rank-1"], tmp_path)
    assert checks_of(verdict)["loss.finite"]["ranks"] == [1]
    assert read(tmp_path / "out/cases/smoke/train/rank-1.json")["non_finite"]["value"] == "NaN"
    assert read(tmp_path / "out/cases/smoke/train/launch.json")["ending"] == "exited"
    assert not (tmp_path / "out/cases/smoke/checkpoints").exists()
    log = (tmp_path / "run.log").read_text()
    for part in (
        "FAILED loss.finite in smoke, rank 1",
        "observed: nan, limit: finite",
        "  | ",
        "--case smoke",
    ):
        assert part in log


@pytest.mark.slow
@pytest.mark.parametrize("name", ["rank-exits-early-with-0", "missing-module", "kernels-never-switched-on"])
def test_the_right_check_rejects(tmp_path, name):
    assert FAULTS[name].check in failed(reject(FAULTS[name], tmp_path))


@pytest.mark.slow
def test_a_slowdown_and_a_leak_that_the_last_release_did_not_have(tmp_path):
    # So slow that no load on this machine could hide it.
    crawl = around(
        "PeftModelForCausalLM.forward", "import time; time.sleep(1)\nreturn original(*args, **kwargs)"
    )
    case = {"baseline": True, "perf": {"steps": 4, "warm-up": 1}, "budgets": {"max-step-time": "1s"}}
    fault = replace(
        FAULTS["keeps-every-batchs-logits"], edits={PEFT_MODEL: lambda text: crawl(LEAK(text))}, case=case
    )
    verdict = reject(fault, tmp_path)
    assert failed(verdict) == {"perf.throughput", "perf.memory", "baseline.drift"}
    assert checks_of(verdict)["perf.memory"]["baseline"] == "passed"
    assert (tmp_path / "out/baseline/cases/smoke/perf-256-again").is_dir()
    assert (tmp_path / "out/cases/smoke/perf-256-uncached").is_dir()


@pytest.mark.slow
def test_a_job_that_started_on_an_outdated_resolution_is_run_again(tmp_path):
    environment = {"requirements": [*TRAINER_STACK, "only-in-links"], "find-links": ["links"]}
    cases.write_config(tmp_path, environment, {"a": {"depth": "smoke"}})
    runs = []
    for version in ("1.0", "1.0", "2.0"):
        small_wheel(tmp_path / "links", "only_in_links", {}, version=version)
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        assert cases.run(tmp_path, ["--wheel", released(PEFT)]) == 0, (tmp_path / "run.log").read_text()
        lock = read(tmp_path / "out/run.json")["environments"]["a"]["installation"]["lock"]
        log = (tmp_path / "run.log").read_text()
        versions = [package["version"] for package in lock if package["name"] == "only-in-links"]
        runs.append((*versions, log.count("train: starting"), "importing" in log))
    assert runs[1:] == [("1.0", 1, False), ("2.0", 2, True)]


@pytest.mark.slow
def test_a_hang_keeps_each_ranks_stack(tmp_path):
    fault = replace(FAULTS["hangs-after-training"], edits={LAYER: HANG}, case={"ranks": 2, "stall": "45s"})
    assert failed(reject(fault, tmp_path)) == {"job.exit"}
    for rank in (0, 1):
        assert "in planted" in (tmp_path / f"out/cases/smoke/train/rank-{rank}.stack").read_text()


def sleepers_below(process):
    count = 0
    for child in process.children(recursive=True):
        with suppress(psutil.NoSuchProcess):  # The install's and the import's processes come and go.
            count += child.name() == "sleep"
    return count


def test_cancelling_ends_every_descendant_and_writes_the_verdict(tmp_path):
    plant(released(PEFT), {LAYER: HANG}, tmp_path / "dist")
    cases.write_config(tmp_path, {"requirements": TRAINER_STACK}, {"a": {"ranks": 2}})
    words = [*COMMAND, "run", "--wheel", "dist", "--output", "out"]
    with subprocess.Popen(words, cwd=tmp_path, stdout=subprocess.DEVNULL) as run:
        controller = psutil.Process(run.pid)
        while run.poll() is None and sleepers_below(controller) < 2:
            time.sleep(0.2)
        descendants = controller.children(recursive=True)
        # As GitHub does it, except that the second signal comes at once.
        os.kill(run.pid, signal.SIGINT)
        time.sleep(0.5)
        os.kill(run.pid, signal.SIGTERM)
    assert (run.returncode, len(descendants) >= 7) == (130, True)
    assert not [process for process in descendants if process.is_running()]
    assert read(tmp_path / "out/verdict.json")["status"] == "inconclusive"
