import pytest

from benchmarks.stacks import cases
from benchmarks.stacks.wheels import LLAMAFACTORY, LLAMAFACTORY_STACK
from tests.conftest import checks_of, read

pytestmark = [pytest.mark.live, pytest.mark.xdist_group("healthy")]


def test_the_released_wheel_passes_on_two_ranks(tmp_path):
    case = {
        "recipe": "llamafactory",
        "ranks": 2,
        "depth": "standard",
        "args": {"lora_target": "q_proj,v_proj"},
    }
    cases.write_config(tmp_path, {"requirements": LLAMAFACTORY_STACK}, {"llama": case})
    assert cases.run(tmp_path, ["--from-index", LLAMAFACTORY]) == 0, (tmp_path / "run.log").read_text()
    assert checks_of(read(tmp_path / "out/verdict.json"))["adapter.saved"]["observed"] == 8
