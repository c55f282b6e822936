"""A small library against its own earlier release, which lies in a folder of links."""

import json
import shutil

import pytest

from benchmarks.faults.catalog import FAULTS
from benchmarks.stacks import cases, wheels
from benchmarks.stacks.wheels import TRAINER_STACK, replace
from tests.conftest import checks_of, failed, read

pytestmark = pytest.mark.live

CASE = cases.with_small_gpt("logits", "torch", objective="custom", depth="standard")
HALVED = replace("compute() / len(losses)", "compute() / len(losses) / 2")
CRASH = replace("optimizer.zero_grad()", "raise RuntimeError('no such kernel')")


def build(folder, version, edit=lambda text: text):
    shutil.rmtree(folder, ignore_errors=True)
    wheels.small_gpt(folder, version, edit)


def run(folder, case=CASE):
    """Returns the verdict, and the launches that the release made."""
    shutil.rmtree(folder / "out", ignore_errors=True)
    environment = {"requirements": TRAINER_STACK, "find-links": ["links"], "env": {"FOLDER": str(folder)}}
    cases.write_config(folder, environment, {"a": case})
    cases.run(folder, ["--wheel", "dist"])
    log = (folder / "run.log").read_text()
    launches = [name for name in ("train", "repeat") if f"a, last release: {name}: " in log]
    return read(folder / "out/verdict.json"), launches


def test_the_release_is_run_once_and_a_meant_change_is_accepted_at_the_gate(tmp_path):
    build(tmp_path / "links", "1.0")
    build(tmp_path / "dist", "1.1")
    verdict, launches = run(tmp_path)
    assert (verdict["status"], launches) == ("passed", ["train"]), (tmp_path / "run.log").read_text()
    assert "small-gpt 1.0, bit for bit" in checks_of(verdict)["same.release"]["message"]
    assert "unchanged, not right" in verdict["cases"][0]["judged"]["loss"]["reason"]

    build(tmp_path / "dist", "1.1", HALVED)
    verdict, launches = run(tmp_path)
    assert (failed(verdict), launches) == ({"same.release"}, ["repeat"])
    assert "Distance of the gradient from small-gpt 1.0" in (tmp_path / "out/report.html").read_text()

    line = checks_of(verdict)["same.release"]["message"].partition("add this to the case: ")[2]
    with (tmp_path / "acceptance.yml").open("a") as config:
        config.write(f"    {line.replace('WHY', 'The loss is halved')}\n")
    words = ("--evidence", "out", "--dist", "dist", "--offline", "--statement", "statement.json")
    gate = cases.command(tmp_path, "gate", *words)
    assert (gate.returncode, "The loss is halved" in gate.stdout) == (0, True), gate.stdout
    assert json.loads((tmp_path / "statement.json").read_text())["predicate"]["result"] == "WARNED"


@pytest.mark.slow
def test_a_script_that_does_not_seed_itself_is_told_so(tmp_path):
    unseeded = wheels.append("torch.manual_seed = lambda _seed: torch.seed()")
    build(tmp_path / "links", "1.0", unseeded)
    build(tmp_path / "dist", "1.1", unseeded)
    verdict, _ = run(tmp_path)
    assert verdict["status"] == "inconclusive"
    assert "does not seed itself" in checks_of(verdict)["same.release"]["message"]


@pytest.mark.slow
def test_a_crash_is_tried_on_the_last_release_unasked(tmp_path):
    build(tmp_path / "links", "1.0", CRASH)
    build(tmp_path / "dist", "1.1", CRASH)
    verdict, _ = run(tmp_path)
    assert checks_of(verdict)["job.exit"]["as_before"]
    assert "Start with the case or a dependency" in (tmp_path / "run.log").read_text()

    build(tmp_path / "dist", "1.1")
    changed = {"changed": {"since": "small-gpt==1.0", "reason": "It trains again"}}
    assert run(tmp_path, CASE | changed)[0]["status"] == "passed"

    build(tmp_path / "links", "1.0")
    build(tmp_path / "dist", "1.1", CRASH)
    assert checks_of(run(tmp_path)[0])["job.exit"]["baseline"] == "passed"
    assert run(tmp_path, CASE | {"same-as": "none"})[1] == []


@pytest.mark.slow
def test_a_wrong_accumulation_is_rejected_against_one_batch(tmp_path):
    fault = FAULTS["transformers-4.45.2-against-one-batch"]
    assert fault.run(tmp_path, fault.depths) == 1, (tmp_path / "run.log").read_text()
    assert failed(read(tmp_path / "out/verdict.json"), 1) == {"same.case"}
