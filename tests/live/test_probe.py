"""Runs tests/probe, in an environment that has the training stack."""

from pathlib import Path

import pytest

from benchmarks.stacks.bare import BareStack
from benchmarks.stacks.wheels import BITSANDBYTES, TRAINER_STACK

pytestmark = pytest.mark.live

FOLDER = Path(__file__).parents[1] / "probe"


def test_the_probe_in_the_trainers_process(tmp_path):
    stack = BareStack(tmp_path, [*TRAINER_STACK, "pytest", "pydantic", BITSANDBYTES])
    report = stack.run("-m", "pytest", "--quiet", "-p", "no:cacheprovider", "--confcutdir", FOLDER, FOLDER)
    assert " passed" in report
    assert "skipped" not in report
