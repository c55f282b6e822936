"""Turns a weight that is stored in 4 or 8 bits into fp32."""

import json
from collections.abc import Callable

import torch

from ..weight_files import Stored
from .recording import FP8, CannotRebuildError

Lookup = Callable[[str], Stored | None]
"""A module's tensors, by their last names."""


def _scaled(codes: torch.Tensor, scales: torch.Tensor, block: list[int] | None) -> torch.Tensor:
    """One scale for the tensor, for each row, or for each block. The last block may be cut short."""
    scales = scales.float().reshape(len(scales) if scales.dim() else 1, -1)
    for axis, size in enumerate(codes.shape):
        count = scales.shape[axis]
        stated = block[axis] if block and -(-size // block[axis]) == count else None
        if count > 1 and not stated and size % count:
            raise CannotRebuildError("the blocks of its quantised weights are of no known size")
        if count > 1:
            scales = scales.repeat_interleave(stated or size // count, axis).narrow(axis, 0, size)
    return codes.float().mul_(scales)


def _unpacked(packed: torch.Tensor, width: int) -> torch.Tensor:
    """compressed-tensors: the low bits come first, and the middle code is zero."""
    octets = packed.view(torch.uint8)
    if octets.shape[1] >= width:
        return octets[:, :width].float() - 128
    return torch.stack([octets & 15, octets >> 4], dim=-1).flatten(1)[:, :width].float() - 8


def _bitsandbytes(need: Callable[[str], torch.Tensor], state: torch.Tensor) -> torch.Tensor:
    """The high bits come first, and index a table. The scales may be quantised in their turn."""
    settings = json.loads(bytes(state.tolist()))

    def looked_up(codes: torch.Tensor, prefix: str, scales: torch.Tensor) -> torch.Tensor:
        spread = scales.float().repeat_interleave(settings[f"{prefix}blocksize"])[: len(codes)]
        return need(f"weight.{prefix}quant_map").float()[codes.int()] * spread

    scales = need("weight.absmax")
    if "nested_blocksize" in settings:
        scales = looked_up(scales, "nested_", need("weight.nested_absmax")) + settings["nested_offset"]
    octets = need("weight").view(torch.uint8).flatten()
    shape = torch.Size(settings["shape"])
    codes = torch.stack([octets >> 4, octets & 15], dim=-1).flatten()[: shape.numel()]
    return looked_up(codes, "", scales).reshape(shape)


def read_weight(lookup: Lookup, module: str, block: list[int] | None) -> torch.Tensor:
    def need(name: str) -> torch.Tensor:
        if (stored := lookup(name)) is None:
            raise CannotRebuildError(f"the model's files have no {module}.{name}")
        return stored.load()

    for name in ("qweight", "weight_zero_point", "weight_g_idx"):
        if lookup(name):
            raise CannotRebuildError(f"{module} is quantised in a form that is not read (it has a {name})")
    for kind in ("nf4", "fp4"):
        if state := lookup(f"weight.quant_state.bitsandbytes__{kind}"):
            return _bitsandbytes(need, state.load())
    if lookup("weight_packed"):
        codes = _unpacked(need("weight_packed"), int(need("weight_shape")[1]))
        return _scaled(codes, need("weight_scale"), None)
    if (stored := lookup("weight")) is None or not stored.coded:
        return need("weight").float()
    if lookup("SCB"):
        return _scaled(stored.load(), need("SCB") / 127, None)
    # Despite its name, DeepSeek's is a factor too.
    return _scaled(
        stored.load(), need("weight_scale_inv" if lookup("weight_scale_inv") else "weight_scale"), block
    )


def rounded_to(weight: torch.Tensor, bits: int) -> torch.Tensor:
    """As the simplest quantiser would, with a scale for each row. Better ones lose less."""
    peak = weight.abs().amax(dim=-1, keepdim=True).clamp(min=1e-30)
    if bits == FP8:  # With a scale that is off the grid of weights which are in FP8 already.
        step = peak / 300
        return (weight / step).to(torch.float8_e4m3fn).float() * step
    step = peak / (2 ** (bits - 1) - 1)
    return (weight / step).round() * step
