"""How gradients meet across ranks: under real DeepSpeed, and with a wrong average planted."""

import pytest

from benchmarks.faults.catalog import FAULTS
from benchmarks.stacks import cases
from benchmarks.stacks.wheels import PEFT, ZERO_STACK, released
from tests.conftest import checks_of, failed, read, unpassed

pytestmark = pytest.mark.live


@pytest.mark.slow
def test_zero_3_shards_a_tiny_model_and_clips_it_by_default(tmp_path):
    config = cases.zero(3)
    del config["zero_optimization"]["stage3_param_persistence_threshold"]
    case = {"ranks": 2, "depth": "standard", "args": {"deepspeed": config}}
    cases.write_config(tmp_path, {"requirements": ZERO_STACK}, {"a": case})
    assert cases.run(tmp_path, ["--wheel", released(PEFT)]) == 0, (tmp_path / "run.log").read_text()
    verdict, facts = read(tmp_path / "out/verdict.json"), read(tmp_path / "out/cases/a/train/rank-0.json")
    assert unpassed(verdict) == dict.fromkeys(("eval.replay", "same.release", "same.case"), "not-applicable")
    assert (facts["setup"]["sharding"], facts["setup"]["persistent_tensors"]) == ("zero3", 0)
    assert max(step["reported_norm"] for step in facts["steps"]) > facts["steps"][0]["clip"] == 0.5
    assert verdict["cases"][0]["judged"]["ranks"]["extent"] == "full"


@pytest.mark.slow
def test_a_sum_over_ranks_is_rejected_though_clipping_hides_its_size(tmp_path):
    fault = FAULTS["gradients-summed-over-ranks"]
    assert fault.run(tmp_path, fault.depths) == 1, (tmp_path / "run.log").read_text()
    verdict = read(tmp_path / "out/verdict.json")
    assert failed(verdict) == {"grad.replay"}
    assert checks_of(verdict)["ranks.in-sync"]["status"] == "passed"
