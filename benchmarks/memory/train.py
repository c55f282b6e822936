"""Two steps of LoRA on short rows. Prints the process's peak memory as it exits."""

import atexit
import json
import resource
import sys

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

atexit.register(lambda: print(json.dumps({"peak_kib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss})))
folder, output, rank = sys.argv[1:]
torch.manual_seed(0)
base = AutoModelForCausalLM.from_pretrained(folder)
model = get_peft_model(base, LoraConfig(r=int(rank), target_modules=["q_proj", "v_proj"])).train()
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
ids = torch.randint(256, (2, 48))
for _ in range(2):
    model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
model.save_pretrained(output)
