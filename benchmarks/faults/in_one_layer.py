"""Errors of 20% in a single layer, which one step must show."""

from benchmarks.faults.fault import Fault, after
from benchmarks.stacks.cases import QLORA
from benchmarks.stacks.wheels import BITSANDBYTES, PEFT, TRAINER_STACK, TRANSFORMERS, Edit, replace

_LLAMA = "transformers/models/llama/modeling_llama.py"
_FAMILIES = {"dense": ("llama", "llama", "Llama"), "moe": ("qwen3-moe", "qwen3_moe", "Qwen3Moe")}
# Each leaves the other direction right.
_ERRORS = {
    "forward": ("model.layers", "{0} + 0.2 * {0}.detach()"),
    "backward": ("grad.layers", "1.2 * {0} - 0.2 * {0}.detach()"),
}


def _in_mlp(prefix: str, layer: int, error: str) -> Edit:
    change = f"lambda _module, _args, output: {error.format('output')}"
    return after(
        f"{prefix}DecoderLayer.__init__",
        f"if args[2] == {layer}:\n    self.mlp.register_forward_hook({change})",
    )


def _faults(kind: str, direction: str, dtype: str) -> Fault:
    (model, module, prefix), (check, error) = _FAMILIES[kind], _ERRORS[direction]
    layer = int(dtype == "bf16")
    return Fault(
        f"{kind}-{direction}-off-in-{dtype}",
        check,
        TRANSFORMERS,
        {f"transformers/models/{module}/modeling_{module}.py": _in_mlp(prefix, layer, error)},
        {"model": f"tiny:{model}", "args": {"bf16": dtype == "bf16"}},
        only_at="smoke",
        says=f"In layers.{layer}, ",
    )


FAULTS = [
    *(_faults(kind, way, dtype) for kind in _FAMILIES for way in _ERRORS for dtype in ("fp32", "bf16")),
    Fault(
        "last-layer-skipped",
        "model.layers",
        TRANSFORMERS,
        {_LLAMA: replace("[: self.config.num_hidden_layers]", "[: self.config.num_hidden_layers - 1]")},
        only_at="smoke",
        says="where the model runs layers.1",
    ),
    Fault(
        "gradient-grows-between-layers",
        "grad.layers",
        TRANSFORMERS,
        {
            "transformers/modeling_layers.py": after(
                "GradientCheckpointingLayer.__call__", f"result = {_ERRORS['backward'][1].format('result')}"
            )
        },
        only_at="smoke",
    ),
    Fault(
        "adapter-too-strong-in-forward",
        "model.layers",
        PEFT,
        {
            "peft/tuners/lora/layer.py": after(
                "Linear.forward", "result = result + 0.5 * (result - self.base_layer(args[1])).detach()"
            )
        },
        {"args": {"bf16": True}},
        only_at="smoke",
    ),
    Fault(
        "four-bit-layer-off",
        "model.layers",
        PEFT,
        {
            "peft/tuners/lora/bnb.py": after(
                "Linear4bit.forward", "result = result * (1.2 if result.shape[-1] == 96 else 1)"
            )
        },
        QLORA,
        environment={"requirements": [*TRAINER_STACK[:3], BITSANDBYTES]},
        only_at="smoke",
        says="the output of mlp",
    ),
]
