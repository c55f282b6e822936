"""Runs tests/probe, in an environment that has the training stack."""

from pathlib import Path

import pytest

from benchmarks.stacks.bare import BareStack
from benchmarks.stacks.wheels import BITSANDBYTES, TRAINER_STACK

pytestmark = pytest.mark.live

FOLDER = Path(__file__).parents[1] / "probe"
FOR_THE_JUDGE = ["pydantic", "durationpy"]


def test_the_probe_in_the_trainers_process(tmp_path):
    stack = BareStack(
        tmp_path, [*TRAINER_STACK, *FOR_THE_JUDGE, "pillow", "pytest", "coverage", BITSANDBYTES]
    )
    variables = {"COVERAGE_FILE": str(tmp_path / "coverage")}
    tests = ["-m", "pytest", "--quiet", "-p", "no:cacheprovider", "--confcutdir", FOLDER, FOLDER]
    report = stack.run(
        "-m",
        "coverage",
        "run",
        "--source",
        FOLDER.parents[1] / "acceptance/probe",
        *tests,
        variables=variables,
    )
    assert (" passed" in report, "skipped" in report) == (True, False)
    assert float(stack.run("-m", "coverage", "report", "--format=total", variables=variables)) >= 80
