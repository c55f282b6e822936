"""A training library in plain torch, with a model, an adapter, a loss and files of its own."""

from pathlib import Path

import torch
import torch.distributed.checkpoint as checkpoint
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional

WIDTH = 32
CHUNK = 13


class LowRankLinear(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        self.frozen = nn.Linear(before, after).requires_grad_(False)
        self.down = nn.Parameter(torch.randn(4, before) / before**0.5)
        self.up = nn.Parameter(torch.zeros(after, 4))

    def forward(self, hidden):
        return self.frozen(hidden) + 4 * hidden @ self.down.T @ self.up.T


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = LowRankLinear(WIDTH, 3 * WIDTH)
        self.feed = LowRankLinear(WIDTH, WIDTH)

    def forward(self, hidden):
        query, key, value = self.mix(functional.layer_norm(hidden, (WIDTH,))).chunk(3, dim=-1)
        hidden = hidden + functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        return hidden + self.feed(hidden).tanh()


class Gpt(nn.Module):
    def __init__(self, vocabulary):
        super().__init__()
        self.table = nn.Embedding(vocabulary, WIDTH).requires_grad_(False)
        self.blocks = nn.Sequential(Block(), Block())
        self.scores = nn.Linear(WIDTH, vocabulary).requires_grad_(False)

    def forward(self, *, wanted=None, text, returns="logits"):
        """`returns` is logits, hidden, or loss."""
        hidden = self.blocks(self.table(text))
        if returns == "loss":
            return chunked_loss(self.scores(hidden), wanted)
        return hidden if returns == "hidden" else self.scores(hidden)


def chunked_loss(states, wanted, head=lambda logits: logits):
    """The mean cross-entropy of the next tokens, a few positions at a time."""
    chunks = zip(states[:, :-1].split(CHUNK, dim=1), wanted[:, 1:].split(CHUNK, dim=1), strict=True)
    sums = [
        functional.cross_entropy(head(chunk).flatten(0, 1), targets.flatten(), reduction="sum")
        for chunk, targets in chunks
    ]
    return sum(sums) / (wanted[:, 1:] != -100).sum()


def step(optimizer, losses):
    """`losses` are functions, one for each micro-batch."""

    def closure():
        optimizer.zero_grad()
        total = 0.0
        for compute in losses:
            loss = compute() / len(losses)
            loss.backward()
            total += loss.detach()
        return total

    optimizer.step(closure)


def save(model, folder, form):
    state = {name: tensor.detach() for name, tensor in model.named_parameters() if tensor.requires_grad}
    if form == "safetensors":
        save_file(state, Path(folder, "weights.safetensors"))
    elif form == "distributed":
        checkpoint.save({"model": state}, checkpoint_id=Path(folder, "final"))
    else:
        torch.save(model if form == "module" else {"state": state, "epoch": 1}, Path(folder, "model.ckpt"))
