"""python qlora.py MODEL DATA OUTPUT: one step of LoRA on a base that bitsandbytes quantises to 4 bits."""

import json
import sys
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

folder, data, output = sys.argv[1:]
torch.manual_seed(0)
four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
base = AutoModelForCausalLM.from_pretrained(folder, quantization_config=four_bits)
model = get_peft_model(base, LoraConfig(r=8, lora_alpha=24, target_modules="all-linear")).train()
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
row = json.loads(Path(data).read_text().splitlines()[1])
ids = AutoTokenizer.from_pretrained(folder)(row["instruction"] + row["output"], return_tensors="pt").input_ids
model(input_ids=ids.to(base.device), labels=ids.to(base.device)).loss.backward()
optimizer.step()
model.save_pretrained(output)
