"""Evidence of format 1 is judged as its own release judged it."""

import shutil

import pytest
import yaml

from acceptance.checks.judge import judge_run
from acceptance.storage import read_evidence
from benchmarks.faults.__main__ import caught
from benchmarks.faults.catalog import FAULTS
from tests.conftest import edit

GATE = ("gate", "--evidence", "out", "--dist", "dist", "--offline")


@pytest.fixture
def earlier(format_1, tmp_path):
    shutil.copytree(format_1 / "healthy/offload", tmp_path, dirs_exist_ok=True)
    return tmp_path


def test_every_healthy_case_still_passes(format_1):
    verdicts = [judge_run(read_evidence(folder)) for folder in format_1.glob("healthy/*/out")]
    assert {verdict.status for verdict in verdicts} == {"passed"}
    assert sum(len(verdict.cases) for verdict in verdicts) == 37


def test_every_fault_is_still_caught(format_1):
    faults = {folder: FAULTS[folder.name] for folder in format_1.glob("faults/*")}
    del faults[format_1 / "faults/depends-on-a-url"]  # It needs its wheel.
    assert len(faults) == 74
    assert [
        fault.name for folder, fault in faults.items() if fault.check not in caught(fault, folder)[-1]
    ] == []


def test_it_opens_the_gate_which_names_the_checks_that_it_lacks(cli, earlier):
    result = cli(*GATE)
    assert result.code == 0, result.text
    assert (
        "an earlier release, and lacks these newer checks: eval.replay, grad.layers, model.layers"
        in result.text
    )


def test_a_smoke_case_lacks_one_more(format_1):
    notes = judge_run(read_evidence(format_1 / "healthy/serving/out")).notes
    assert any(
        "case adapter" in note and "adapter.moved, grad.layers, model.layers" in note for note in notes
    )


def test_requiring_a_newer_check_asks_for_a_new_run(cli, earlier):
    config = yaml.safe_load((earlier / "acceptance.yml").read_text())
    config["cases"]["offload"]["require"] = ["model.layers"]
    (earlier / "acceptance.yml").write_text(yaml.safe_dump(config))
    result = cli(*GATE)
    assert (result.code, "A new run would get it" in result.text) == (3, True)


def test_newer_evidence_cannot_pose_as_older(cli, release):
    for path in (release / "out").rglob("*.json"):
        edit(path, lambda facts: facts.update(format=1))
    assert cli(*GATE).code == 1
