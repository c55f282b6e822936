"""What a CPU cannot show: FSDP2 through Trainer, real leases, and 16-bit CUDA kernels."""

import pytest

from acceptance.errors import RunnerError
from acceptance.scheduling.gpus import ensure_gpus
from benchmarks.stacks import cases
from benchmarks.stacks.wheels import LLAMAFACTORY, LLAMAFACTORY_STACK, TRANSFORMERS

pytestmark = [pytest.mark.live, pytest.mark.cuda, pytest.mark.xdist_group("cuda")]

FSDP2 = {
    "distributed_type": "FSDP",
    "fsdp_config": {
        "fsdp_version": 2,
        "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
        "fsdp_state_dict_type": "FULL_STATE_DICT",
        "fsdp_reshard_after_forward": True,
    },
}
VARIANTS = {
    "fp32": {},
    "bf16": {"bf16": True, "gradient_checkpointing": True},
    "fp16": {"fp16": True, "max_grad_norm": 0.5},
}


@pytest.mark.parametrize(("recipe", "pin"), [("trainer", TRANSFORMERS), ("llamafactory", LLAMAFACTORY)])
@pytest.mark.parametrize(
    "layout", [{"ranks": 1}, {"ranks": 2}, {"ranks": 2, "accelerate": FSDP2}], ids=["one", "ddp", "fsdp2"]
)
def test_healthy_stacks_pass_on_gpus(tmp_path, recipe, pin, layout):
    try:
        ensure_gpus(layout["ranks"])
    except RunnerError as error:
        pytest.skip(str(error))
    chosen = {
        name: {"recipe": recipe, "device": "cuda", "args": args} | layout for name, args in VARIANTS.items()
    }
    cases.write_config(tmp_path, {"requirements": LLAMAFACTORY_STACK}, chosen)
    assert cases.run(tmp_path, ["--from-index", pin]) == 0, (tmp_path / "run.log").read_text()
