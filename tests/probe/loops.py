"""loops.py HABIT...: a loop in torch alone, on a module of its own, with habits that real loops have."""

import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
from tokenizers import Tokenizer
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

HABITS = set(sys.argv[1:])
MODEL, DATA, OUTPUT = (os.environ[f"TRAIN_ACCEPTANCE_{name}"] for name in ("MODEL", "DATA", "OUTPUT"))
ARGS = json.loads(os.environ["TRAIN_ACCEPTANCE_ARGS"])
IGNORED = -1 if "ignores-minus-one" in HABITS else -100
TIME_FIRST = "time-first" in HABITS
WIDTH = 16


@dataclass
class Inputs:
    tokens: torch.Tensor


def loss_of(logits, targets):
    if "selects" in HABITS:
        return functional.cross_entropy(logits[targets != IGNORED], targets[targets != IGNORED])
    if "gathers" in HABITS:
        picked = logits.log_softmax(-1).gather(-1, targets.clamp(min=0)[..., None])[..., 0]
        return -picked[targets != IGNORED].mean()
    if "has-a-default-device" in HABITS:
        with torch.device("cpu"):
            chunks = zip(logits.flatten(0, 1).chunk(3), targets.flatten().chunk(3), strict=True)
            sums = [functional.cross_entropy(part, wanted, reduction="sum") for part, wanted in chunks]
        return sum(sums) / (targets != IGNORED).sum()
    if "transposes" in HABITS:
        return nn.CrossEntropyLoss()(logits.transpose(1, 2), targets)
    if "masks" in HABITS:
        each = functional.cross_entropy(
            logits.flatten(0, 1), targets.clamp(min=0).flatten(), reduction="none"
        )
        counted = (targets != IGNORED).flatten()
        return (each * counted).sum() / counted.sum()
    return functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=IGNORED)


class Net(nn.Module):
    def __init__(self, vocabulary):
        super().__init__()
        self.table = nn.Embedding(vocabulary, WIDTH)
        self.memory = nn.GRU(WIDTH, WIDTH, batch_first=not TIME_FIRST)
        self.dropout = nn.Dropout(0.2 if "dropout" in HABITS else 0)
        self.scores = nn.Linear(WIDTH, vocabulary)
        if "ties" in HABITS:
            self.scores.weight = self.table.weight

    def forward(self, x, y=None, hidden=False):
        x = x["tokens"] if isinstance(x, dict) else getattr(x, "tokens", x)
        states = self.dropout(self.memory(self.table(x))[0])
        if hidden:
            return states
        logits = self.scores(states)
        return logits if y is None else (logits, loss_of(logits, y))


def encode(row):
    prompt = tokenizer.encode(row["messages"][0]["content"] + "\n").ids
    answer = tokenizer.encode(row["messages"][1]["content"] + "<|im_end|>").ids
    return torch.tensor(prompt + answer)[:-1], torch.tensor([IGNORED] * len(prompt) + answer)[1:]


def batch_loss(rows):
    if "regresses" in HABITS:
        points = torch.randn(8, 4)
        return functional.mse_loss(model(points), points.sum(1, keepdim=True))
    ids = pad_sequence([ids for ids, _ in rows], not TIME_FIRST)
    targets = pad_sequence([targets for _, targets in rows], not TIME_FIRST, IGNORED)
    if "returns-a-pair" in HABITS:
        return model(ids, targets)[1]
    if "calls-the-parts" in HABITS:
        return loss_of(model.scores(model.memory(model.table(ids))[0]), targets)
    if "keeps-forward" in HABITS:
        return loss_of(kept_forward(ids), targets)
    if "calls-forward" in HABITS:
        return loss_of(model.forward(ids), targets)
    if "passes-a-dict" in HABITS:
        return loss_of(model({"tokens": ids}), targets)
    if "calls-the-head" in HABITS:
        return loss_of(model.scores(model(ids, hidden=True)), targets)
    return loss_of(model(Inputs(ids) if "passes-an-object" in HABITS else ids), targets)


def backward(loss):
    loss = 2 * loss if "doubles" in HABITS else loss
    if "assigns-gradients" not in HABITS:
        loss.backward()
        return
    for tensor, gradient in zip(trained, torch.autograd.grad(loss, trained), strict=True):
        tensor.grad = gradient


def update():
    if "clips-by-value" in HABITS:
        nn.utils.clip_grad_value_(trained, 0.01)
    if "clips" in HABITS:
        nn.utils.clip_grad_norm_(trained, 0.1)
    if "has-no-optimizer" in HABITS:
        for tensor in trained:
            tensor.data.add_(tensor.grad, alpha=-0.5)
    elif "steps-in-backward" not in HABITS:
        for optimizer in optimizers:
            optimizer.step()
    model.zero_grad()


def step_now(tensor):
    optimizers[[id(other) for other in trained].index(id(tensor))].step()
    tensor.grad = None


if "tries-a-kernel" in HABITS:
    nn.Linear(2, 2)(torch.ones(1, 2)).sum().backward()
torch.manual_seed(0)
tokenizer = Tokenizer.from_file(f"{MODEL}/tokenizer.json")
model = Net(tokenizer.get_vocab_size())
if "regresses" in HABITS:
    model = nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1))
if "uses-fsdp1" in HABITS:
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    model = FullyShardedDataParallel(model, device_id=torch.device("cpu"))
trained = list(model.parameters())
groups = [trained[:1], trained[1:]] if "has-two-optimizers" in HABITS else [trained]
if "steps-in-backward" in HABITS:
    groups = [[tensor] for tensor in trained]
    for tensor in trained:
        tensor.register_post_accumulate_grad_hook(step_now)
optimizers = [] if "has-no-optimizer" in HABITS else [torch.optim.AdamW(group, 0.01) for group in groups]
kept_forward = model.forward
examples = [encode(json.loads(line)) for line in Path(DATA).read_text().splitlines()]
size = ARGS["per_device_train_batch_size"]
for start in range(0, len(examples), size):
    backward(batch_loss(examples[start : start + size]))
    if "validates" in HABITS:
        with torch.no_grad():
            batch_loss(examples[:2])
    update()
    if "validates" in HABITS:
        batch_loss(examples[:1])
state = {"model": model.state_dict(), "optimizers": [each.state_dict() for each in optimizers]}
torch.save(model.table if "saves-a-part" in HABITS else state, f"{OUTPUT}/last.pt")
if "uses-fsdp1" in HABITS:
    torch.distributed.destroy_process_group()
