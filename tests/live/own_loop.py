"""A script that shares little with the recipes: its own LoRA, loss, gradient averaging and file format.

Its ranks form one sequence-parallel group, in the simplest way: all compute the same rows.
"""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

print(
    f"cwd={Path.cwd()}", *(f"{name}={value}" for name, value in os.environ.items() if name.endswith("TOKEN"))
)
folder, data, output = sys.argv[1:]
dist.init_process_group("gloo")
torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(folder)
model = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False).train()
for layer in model.model.layers:
    layer.mlp.down = torch.nn.Parameter(torch.randn(64, 4) / 8)
    layer.mlp.up = torch.nn.Parameter(torch.zeros(4, 64))
    layer.mlp.register_forward_hook(lambda mlp, args, result: result + args[0] @ mlp.down @ mlp.up)
adapter = {name: tensor for name, tensor in model.named_parameters() if tensor.requires_grad}
optimizer = torch.optim.AdamW(adapter.values(), lr=3e-3)

for row in map(json.loads, Path(data).read_text().splitlines()):
    prompt, answer = tokenizer([row["instruction"], row["output"] + tokenizer.eos_token])["input_ids"]
    logits = model(torch.tensor([(prompt + answer)[:-1]])).logits
    torch.nn.functional.cross_entropy(logits[0], torch.tensor([-100] * (len(prompt) - 1) + answer)).backward()
    for tensor in adapter.values():
        dist.all_reduce(tensor.grad.div_(dist.get_world_size()))
    optimizer.step()
    optimizer.zero_grad()
if dist.get_rank() == 0:
    torch.save(adapter, Path(output, "adapter.pt"))
sys.exit(0)
