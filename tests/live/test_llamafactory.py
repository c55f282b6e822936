import pytest

from benchmarks.stacks import cases
from benchmarks.stacks.wheels import LLAMAFACTORY, LLAMAFACTORY_STACK
from tests.conftest import checks_of, read

pytestmark = [pytest.mark.live, pytest.mark.slow]  # test_kt.py trains through its fork.


def accept(folder, chosen):
    cases.write_config(folder, {"requirements": LLAMAFACTORY_STACK}, chosen)
    assert cases.run(folder, ["--from-index", LLAMAFACTORY]) == 0, (folder / "run.log").read_text()
    return read(folder / "out/verdict.json")


def test_the_released_wheel_trains_on_two_ranks(tmp_path):
    case = {
        "recipe": "llamafactory",
        "ranks": 2,
        "depth": "standard",
        "args": {"lora_target": "q_proj,v_proj"},
    }
    assert checks_of(accept(tmp_path, {"llama": case}))["adapter.saved"]["observed"] == 8


def test_the_released_wheel_serves_the_adapter_of_another_case(tmp_path):
    chosen = {
        "chat": cases.serving_adapter_of("adapter"),
        "adapter": {"model": cases.SMOL, "depth": "smoke", "args": {"learning_rate": 1e-4}},
    }
    assert "Paris" in checks_of(accept(tmp_path, chosen))["serve.answer"]["message"]
    assert "Loaded adapter(s)" in (tmp_path / "out/cases/chat/serve/rank-0.log").read_text()
    assert "llamafactory" in read(tmp_path / "out/cases/chat/serve/rank-0.json")["usage"]["ran"]
