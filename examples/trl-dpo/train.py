"""LoRA with TRL's DPOTrainer. With `objective: dpo`, the rows have `prompt`, `chosen` and `rejected`."""

import json
import os

import torch
from datasets import load_dataset
from peft import LoraConfig
from transformers import set_seed
from trl import DPOConfig, DPOTrainer

model, data, output = (os.environ[f"TRAIN_ACCEPTANCE_{name}"] for name in ("MODEL", "DATA", "OUTPUT"))
settings = {"bf16": False} | json.loads(os.environ["TRAIN_ACCEPTANCE_ARGS"])
config = DPOConfig(
    output,
    use_cpu=not torch.cuda.is_available(),
    logging_steps=1,
    save_strategy="no",
    report_to="none",
    **settings,
)
set_seed(config.seed)  # DPOTrainer draws the adapter before it seeds.
trainer = DPOTrainer(
    model=model,
    args=config,
    train_dataset=load_dataset("json", data_files=data, split="train"),
    peft_config=LoraConfig(r=8, lora_alpha=24, target_modules="all-linear", task_type="CAUSAL_LM"),
)
trainer.train()
trainer.save_model()
