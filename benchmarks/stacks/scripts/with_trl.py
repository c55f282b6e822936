"""python with_trl.py FORM: LoRA through one of TRL's trainers.

For SFTTrainer the form is messages, completion or text. The others are kto, grpo, dpo, reward,
orpo and simpo. With `all` after the form, the model's own weights are trained.
"""

import json
import os
import sys
from importlib import import_module
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoTokenizer, set_seed

MODEL, OUTPUT = (os.environ[f"TRAIN_ACCEPTANCE_{name}"] for name in ("MODEL", "OUTPUT"))
ARGS, LORA = (json.loads(os.environ[f"TRAIN_ACCEPTANCE_{name}"]) for name in ("ARGS", "LORA"))
FORM = sys.argv[1]


def shaped(number, row):
    if "chosen" in row:
        return row
    if FORM in ("text", "messages"):
        return {FORM: row[FORM]}
    prompt, completion = {"prompt": row["messages"][:-1]}, {"completion": row["messages"][-1:]}
    return (
        prompt | {"completion": completion, "kto": completion | {"label": number % 2 == 0}, "grpo": {}}[FORM]
    )


def dataset(name):
    lines = Path(os.environ[f"TRAIN_ACCEPTANCE_{name}"]).read_text().splitlines()
    return Dataset.from_list([shaped(number, json.loads(line)) for number, line in enumerate(lines)])


def letters(completions, **_others):
    return [float(sum(map(str.isalpha, completion[0]["content"]))) for completion in completions]


kinds = {"kto": "KTO", "grpo": "GRPO", "dpo": "DPO", "reward": "Reward", "orpo": "ORPO", "simpo": "CPO"}
kind = kinds.get(FORM, "SFT")
home = import_module(f"trl.experimental.{kind.lower()}" if kind in ("ORPO", "CPO") else "trl")
usual = {"use_cpu": not torch.cuda.is_available(), "bf16": False, "gradient_checkpointing": False}
usual |= {"logging_steps": 1, "save_strategy": "no", "report_to": "none"}
config = getattr(home, f"{kind}Config")(OUTPUT, **usual | ARGS)
set_seed(config.seed)
task = "SEQ_CLS" if FORM == "reward" else "CAUSAL_LM"
lora = {"r": 8, "lora_alpha": 24, "target_modules": "all-linear", "task_type": task} | LORA
trainer = getattr(home, f"{kind}Trainer")(
    model=MODEL,
    args=config,
    processing_class=AutoTokenizer.from_pretrained(MODEL),
    train_dataset=dataset("DATA"),
    eval_dataset=dataset("HOLDOUT") if "eval_strategy" in ARGS else None,
    peft_config=None if sys.argv[2:] else LoraConfig(**lora),
    **{"reward_funcs": letters} if FORM == "grpo" else {},
)
trainer.train()
trainer.save_model()
