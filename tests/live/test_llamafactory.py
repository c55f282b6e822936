import pytest

from benchmarks.stacks import cases
from benchmarks.stacks.wheels import LLAMAFACTORY, LLAMAFACTORY_STACK
from tests.conftest import checks_of, read

pytestmark = pytest.mark.live


def test_the_released_wheel_trains_on_two_ranks_and_serves_an_adapter(tmp_path):
    chosen = {
        "llama": {
            "recipe": "llamafactory",
            "ranks": 2,
            "depth": "standard",
            "args": {"lora_target": "q_proj,v_proj"},
        },
        "chat": cases.serving_adapter_of("adapter"),
        "adapter": {"model": cases.SMOL, "depth": "smoke", "args": {"learning_rate": 1e-4}},
    }
    cases.write_config(tmp_path, {"requirements": LLAMAFACTORY_STACK}, chosen)
    assert cases.run(tmp_path, ["--from-index", LLAMAFACTORY]) == 0, (tmp_path / "run.log").read_text()
    verdict = read(tmp_path / "out/verdict.json")
    assert checks_of(verdict)["adapter.saved"]["observed"] == 8
    assert "Paris" in checks_of(verdict, 1)["serve.answer"]["message"]
    assert "Loaded adapter(s)" in (tmp_path / "out/cases/chat/serve/rank-0.log").read_text()
    assert "llamafactory" in read(tmp_path / "out/cases/chat/serve/rank-0.json")["usage"]["ran"]
