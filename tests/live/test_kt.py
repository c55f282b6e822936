"""The five released wheels of KTransformers, through LLaMA-Factory and FSDP2."""

import json
from pathlib import Path

import pytest

from benchmarks.faults.__main__ import caught
from benchmarks.faults.catalog import FAULTS
from benchmarks.stacks import cases, kt
from benchmarks.stacks.bare import BareStack
from tests.conftest import checks_of, read

pytestmark = [pytest.mark.live, pytest.mark.slow, pytest.mark.xdist_group("kt")]


@pytest.mark.parametrize(("depth", "ranks"), [("smoke", 1), ("full", 2)])
def test_the_gate_opens_for_them(tmp_path, depth, ranks):
    cases.write_config(tmp_path, kt.ENVIRONMENT, {"kt": kt.case({"depth": depth, "ranks": ranks})})
    assert cases.run(tmp_path, ["--wheel", kt.lay_out(tmp_path)]) == 0, (tmp_path / "run.log").read_text()
    assert checks_of(read(tmp_path / "out/verdict.json"))["grad.layers"]["status"] == "passed"
    compared = read(tmp_path / "out/cases/kt/layers/rank-0.json")["layers"]["parts"][1]["backward"]
    assert all(any(word in one["module"] for one in compared) for word in ("mlp.gate.", "down_lora_b"))
    result = cases.command(tmp_path, "gate", "--evidence", "out", "--dist", "dist", "--offline")
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize("name", ["kt-experts-in-reverse", "kt-stale-pointer"])
def test_one_step_shows_a_fault_in_the_experts(tmp_path, name):
    fault = FAULTS[name]
    fault.run(tmp_path, fault.depths)
    assert fault.check in caught(fault, tmp_path)[-1]


def test_the_stand_in_for_native_experts_agrees_with_a_native_kernel(tmp_path):
    stack = BareStack(tmp_path, [kt.KERNEL, *kt.ENVIRONMENT["requirements"]])
    said = stack.run(Path(__file__).with_name("kt_native.py"), variables={"PYTHONPATH": str(kt.SHIM)})
    errors = json.loads(next(line for line in said.splitlines() if line.startswith("{")))
    assert (len(errors), max(errors.values()) < 0.02) == (9, True), errors
