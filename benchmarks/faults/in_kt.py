"""Faults in the Python of the released KTransformers wheels."""

from benchmarks.faults.fault import Fault, after, around
from benchmarks.stacks import kt
from benchmarks.stacks.wheels import Edit, replace

_AMX, _LAYER, _LORA = (f"kt_kernel/sft/{name}.py" for name in ("amx", "layer", "lora"))
_AUTOGRAD = "kt_kernel/sft/autograd.py"
_LOAD = "AMXSFTMoEWrapper.load_weights_from_tensors"


def _fault(
    name: str,
    check: str,
    file: str,
    edit: Edit,
    case: dict | None = None,
    depth: str = "smoke",
    says: str = "",
) -> Fault:
    wheel = kt.KERNEL if file.startswith("kt_kernel/") else kt.TRANSFORMERS
    return Fault(
        f"kt-{name}",
        check,
        wheel,
        {file: edit},
        case or kt.case(),
        kt.ENVIRONMENT,
        only_at=depth,
        says=says,
    )


FAULTS = [
    _fault(
        "experts-in-reverse",
        "model.layers",
        _AMX,
        around(
            _LOAD, "return original(self, **{k: v.flip(0) if 'proj' in k else v for k, v in kwargs.items()})"
        ),
        says="the output of mlp",
    ),
    _fault(
        "gate-and-up-swapped",
        "model.layers",
        _AMX,
        around(
            _LOAD,
            "kwargs['gate_proj'], kwargs['up_proj'] = kwargs['up_proj'], kwargs['gate_proj']\n"
            "return original(self, **kwargs)",
        ),
    ),
    _fault(
        "routing-weights-not-normalised", "model.layers", _LAYER, replace("if norm_topk_prob:", "if False:")
    ),
    _fault(
        "quantises-unasked",
        "model.layers",
        "kt_kernel/sft/wrapper.py",
        replace('"AMXBF16": "AMXBF16_SFT"', '"AMXBF16": "AMXINT4_SFT"'),
    ),
    _fault(
        "lora-scaling-off",
        "grad.layers",
        _AMX,
        replace("config.lora_alpha = self.lora_alpha", "config.lora_alpha = 0.8 * self.lora_alpha"),
    ),
    _fault(
        "router-gets-no-gradient",
        "grad.layers",
        _AUTOGRAD,
        replace(
            "            grad_weights,\n            None,", "            0 * grad_weights,\n            None,"
        ),
    ),
    _fault(
        "input-gradient-not-handed-back",
        "grad.layers",
        _AUTOGRAD,
        replace("        return (\n            grad_input,", "        return (\n            None,"),
        says="that mlp passes back",
    ),
    _fault(
        "stale-pointer",
        "grad.layers",
        _LORA,
        replace("_lora_pointers_dirty = True", "_lora_pointers_dirty = False"),
    ),
    _fault(
        "trainer-never-refreshes",
        "grad.layers",
        "transformers/trainer.py",
        replace("update_kt_lora_pointers(model)", "pass"),
    ),
    _fault(
        "gradient-summed-over-ranks",
        "grad.layers",
        _AUTOGRAD,
        replace("optimizer_grad_scale=1.0 / world_size", "optimizer_grad_scale=1.0"),
        kt.case({"ranks": 2}),
    ),
    _fault(
        "fp8-weights-of-another-expert",
        "model.layers",
        _AMX,
        replace("for tensor in weights.down_proj]]", "for tensor in weights.down_proj[::-1]]]"),
        kt.FP8,
    ),
    _fault(
        "int4-scales-swapped",
        "model.layers",
        _AMX,
        replace("self.gate_scale = weights.gate_scale", "self.gate_scale = weights.up_scale"),
        kt.INT4,
    ),
    _fault(
        "accumulation-overwrites",
        "grad.replay",
        _AMX,
        replace("                bool(accumulate_optimizer_grads),\n", "                False,\n"),
        depth="standard",
    ),
    _fault(
        "saves-experts-in-reverse",
        "adapter.saved",
        _LORA,
        replace("tensors[key] = param.data.clone()", "tensors[key] = param.data.flip(0)"),
    ),
    _fault(
        "resume-loses-the-experts",
        "resume.state",
        _LORA,
        after(
            "_load_fused_expert_lora",
            "for layer in args[0]:\n    layer._fused_expert_lora_params[1].data.zero_()",
        ),
        depth="full",
    ),
]
