"""Stands in for the native expert classes that KT builds only for CPUs with AVX512-BF16 or AMX.

Like them it is given raw addresses, rounds to bf16 between products, and computes with a packed copy of the
adapter until it is told of a change. All of KT's Python runs above it unchanged.
"""

import ctypes
import math
import sys

import torch

PARTS = ("gate", "up", "down")


def at(address, dtype, *shape):
    memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


def rounded(tensor):
    """Both the value and its gradient."""
    return tensor.bfloat16().float()


class Bf16:
    def __init__(self, config):
        self.config, self.cache, self.lora = config, [], None
        wide, narrow = config.hidden_size, config.intermediate_size
        self.shapes = {"gate": (narrow, wide), "up": (narrow, wide), "down": (wide, narrow)}

    def read(self, part):
        return at(
            getattr(self.config, f"{part}_proj"), torch.bfloat16, self.config.expert_num, *self.shapes[part]
        )

    def load_weights_task(self):
        order = at(self.config.physical_to_logical_map, torch.int64, self.config.expert_num)
        return lambda: setattr(self, "base", [self.read(part).float()[order] for part in PARTS])

    def factors(self, addresses):
        count, rank = self.config.expert_num, self.config.lora_rank
        shapes = [shape for rows, width in self.shapes.values() for shape in ((rank, width), (rows, rank))]
        return [at(address, torch.bfloat16, count, *s) for address, s in zip(addresses, shapes, strict=True)]

    def update_lora_weights(self, *addresses):
        self.lora = [factor.float() for factor in self.factors(addresses)]

    def compute(self, tokens, routes, shares, lora):
        scaling = self.config.lora_alpha / self.config.lora_rank

        def project(part, expert, rows):
            low = rounded(rows @ lora[2 * part][expert].T)
            return rounded(
                rounded(rows @ self.base[part][expert].T) + scaling * low @ lora[2 * part + 1][expert].T
            )

        total = torch.zeros_like(tokens)
        for expert in routes.unique().tolist():
            rows, slots = (routes == expert).nonzero(as_tuple=True)
            gate, up = (project(part, expert, tokens[rows]) for part in (0, 1))
            result = project(2, expert, rounded(torch.nn.functional.silu(gate) * up))
            total = total.index_add(0, rows, result * shares[rows, slots, None])
        return total

    def forward_sft_task(self, count, k, routes, shares, tokens, output, save_for_backward):
        def task():
            rows, width = int(at(count, torch.int32, 1)), self.config.hidden_size
            inputs = (
                at(tokens, torch.bfloat16, rows, width).float(),
                at(routes, torch.int64, rows, k).clone(),
                at(shares, torch.float32, rows, k).clone(),
            )
            at(output, torch.bfloat16, rows, width).copy_(self.compute(*inputs, self.lora))
            if save_for_backward:
                self.cache = [inputs]

        return task

    def backward_task(self, incoming, outgoing, *rest):
        addresses, of_shares, (accumulate, scale) = rest[:6], rest[6], rest[10:] or (False, 1.0)

        def task():
            tokens, routes, shares = self.cache.pop()
            leaves = [tensor.detach().requires_grad_() for tensor in (tokens, shares, *self.lora)]
            with torch.enable_grad():
                result = self.compute(leaves[0], routes, leaves[1], leaves[2:])
            gradients = torch.autograd.grad(
                result, leaves, at(incoming, torch.bfloat16, *tokens.shape).float()
            )
            at(outgoing, torch.bfloat16, *tokens.shape).copy_(gradients[0])
            at(of_shares, torch.float32, *shares.shape).copy_(gradients[1])
            for buffer, gradient in zip(self.factors(addresses), gradients[2:], strict=True):
                buffer.copy_(scale * gradient + (buffer if accumulate else 0))

        return task


class BlockFp8(Bf16):
    def read(self, part):
        rows, width = self.shapes[part]
        (weights,), (scales,) = (getattr(self.config, f"{part}_{kind}") for kind in ("projs", "scales"))
        block = torch.ones(128, 128)
        return torch.stack(
            [
                at(weight, torch.float8_e4m3fn, rows, width).float()
                * torch.kron(at(scale, torch.float32, rows // 128, width // 128), block)
                for weight, scale in zip(weights, scales, strict=True)
            ]
        )


class GroupInt4(Bf16):
    def read(self, part):
        count, (rows, width) = self.config.expert_num, self.shapes[part]
        pairs = at(getattr(self.config, f"{part}_proj"), torch.uint8, count, rows, width // 2)
        scales = at(getattr(self.config, f"{part}_scale"), torch.bfloat16, count, rows, width // 32, 1)
        levels = torch.stack([pairs & 15, pairs >> 4], dim=-1).float() - 8
        return (levels.view(count, rows, -1, 32) * scales.float()).flatten(2)


class RowInt4(Bf16):
    """Given bf16 weights, which it quantises itself."""

    def read(self, part):
        weights = super().read(part).float()
        step = weights.abs().amax(dim=-1, keepdim=True) / 7
        return (weights / step).round() * step


class Queue:
    """KT's thread pool takes native tasks only."""

    def __init__(self, pool):
        self.pool, self.backend_ = pool, pool.backend_

    def submit(self, task):
        if not callable(task):
            return self.pool.submit(task)
        with (
            torch.autocast("cpu", enabled=False),
            torch.autograd.graph.saved_tensors_hooks(*[lambda t: t] * 2),
        ):
            return task()

    def sync(self):
        self.pool.sync()


def fill_gaps(extension):
    """Does nothing on a CPU whose build of KT has the classes."""
    if hasattr(extension.moe, "AMXBF16_SFT_MOE"):
        return
    print("Standing in for KT's native expert classes, which this CPU cannot run.", file=sys.stderr)
    classes = {
        "AMXBF16": Bf16,
        "AMXFP8": BlockFp8,
        "AMXInt4_KGroup": GroupInt4,
        "AMXInt4": RowInt4,
        "AMXInt8": None,
    }
    for name, stand_in in classes.items():
        setattr(extension.moe, f"{name}_SFT_MOE", stand_in)
        setattr(extension.moe, f"{name}_SFT_MOE_SkipLoRA", None)
    extension.__fp8_kernel__, extension.__rawint4_kernel__ = "avx512-fp8-decode-bf16", "amx-int4-kgroup-g32"
    pool = extension.CPUInfer
    extension.CPUInfer = lambda settings: Queue(pool(settings))
