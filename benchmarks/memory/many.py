"""Two steps with an adapter of 20,000 tensors: 5,000 pairs of rank 1 on each of two MLPs."""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM


def adapt(mlp, args, result):
    return result + args[0] @ torch.stack([*mlp.lora_A]).T @ torch.stack([*mlp.lora_B]) / 100


torch.manual_seed(0)
model = AutoModelForCausalLM.from_pretrained(sys.argv[1]).requires_grad_(False).train()
for layer in model.model.layers:
    layer.mlp.lora_A = torch.nn.ParameterList(torch.randn(64) / 8 for _ in range(5000))
    layer.mlp.lora_B = torch.nn.ParameterList(torch.zeros(64) for _ in range(5000))
    layer.mlp.register_forward_hook(adapt)
adapter = {name: tensor for name, tensor in model.named_parameters() if tensor.requires_grad}
optimizer = torch.optim.AdamW(adapter.values(), lr=1e-3)
ids = torch.randint(256, (2, 48))
for _ in range(2):
    model(input_ids=ids, labels=ids).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
torch.save(adapter, Path(sys.argv[2], "adapter.pt"))
