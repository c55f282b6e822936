"""Prints how far the stand-in for KT's native experts is from the one native class that runs on any CPU.

That class takes MXFP4 weights, so the stand-in is given the same values in bf16.
"""

import json

import kt_kernel  # noqa: F401
import torch
from kt_kernel.sft import amx
from native_experts import PARTS, Bf16, Queue

EXPERTS, WIDTH, INNER, RANK, TOKENS = 4, 64, 96, 8, 32
SHAPES = {"gate": (INNER, WIDTH), "up": (INNER, WIDTH), "down": (WIDTH, INNER)}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
LEVELS, SCALE = torch.cat([E2M1, -E2M1]), 2.0**-5

torch.manual_seed(0)
codes = {part: torch.randint(16, (EXPERTS, *shape), dtype=torch.uint8) for part, shape in SHAPES.items()}
lora = {
    f"{part}_lora_{factor}": (0.05 * torch.randn(EXPERTS, *shape)).bfloat16()
    for part, (rows, width) in SHAPES.items()
    for factor, shape in (("a", (RANK, width)), ("b", (rows, RANK)))
}
tokens, incoming = torch.randn(2, TOKENS, WIDTH).bfloat16()
shares, routes = torch.randn(TOKENS, EXPERTS).softmax(-1).topk(2)


def experts(method, **options):
    sizes = (EXPERTS, 2, WIDTH, INNER)
    return amx.AMXSFTMoEWrapper(0, *sizes, 0, 1, 1, "", 64, RANK, 24.0, method=method, **options)


def native():
    made = experts("MXFP4_SFT", group_size=32, zero_point=False, swiglu_limit=1e4)
    packed = {part: list(code[..., ::2] | code[..., 1::2] << 4) for part, code in codes.items()}
    scales = {
        f"{part}_scale": list(torch.full_like(code[..., ::32], SCALE, dtype=torch.bfloat16).contiguous())
        for part, code in codes.items()
    }
    made.load_mxfp4_weights(packed | scales, torch.arange(EXPERTS))
    return made


def stand_in():
    made = experts("AMXBF16_SFT")
    made._moe_class, made.cpu_infer = Bf16, Queue(made.cpu_infer)
    weights = [(LEVELS[codes[part].long()] * SCALE).bfloat16() for part in PARTS]
    made.load_weights_from_tensors(*weights, torch.arange(EXPERTS))
    return made


def results(made):
    own = {name: torch.nn.Parameter(value.clone()) for name, value in lora.items()}
    made.init_lora_weights(**own, **{f"grad_{name}": torch.zeros_like(value) for name, value in lora.items()})
    for _ in range(2):  # The second pass accumulates.
        output = made.forward(tokens, routes, shares)
        outgoing, of_shares = made.backward(incoming, optimizer_grad_scale=0.5)
    found = {"output": output, "outgoing": outgoing, "shares": of_shares}
    return found | {name: tensor.grad.clone() for name, tensor in own.items()}


real, ours = results(native()), results(stand_in())
print(
    json.dumps(
        {
            name: float((ours[name].float() - value.float()).norm() / value.float().norm())
            for name, value in real.items()
        }
    )
)
