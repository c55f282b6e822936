"""TRL 0.20.0 joins the packs of a padding-free batch into one sequence."""

import pytest

from benchmarks.stacks import cases
from benchmarks.stacks.wheels import TORCH
from tests.conftest import checks_of, read

pytestmark = [pytest.mark.live, pytest.mark.slow]


def test_two_packs_in_one_sequence_are_not_longer_than_the_limit(tmp_path):
    case = cases.with_trl(
        "messages",
        offers=["model", "data", "peft", "shuffle", "chat"],
        supervise="all",
        model="tiny:qwen2",
        depth="standard",
        args={"packing": True, "max_length": 256, "padding_free": True},
    )
    requirements = [TORCH, "transformers==4.55.4", "accelerate==1.10.0", "peft==0.17.1"]
    cases.write_config(tmp_path, {"requirements": requirements}, {"a": case})
    cases.run(tmp_path, ["--from-index", "trl==0.20.0"])
    labels = checks_of(read(tmp_path / "out/verdict.json"))["data.labels"]
    assert labels["status"] == "passed", labels["message"]
