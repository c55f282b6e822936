"""python with_trl.py FORM: LoRA through one of TRL's trainers.

For SFTTrainer the form is messages, completion or text. The others are kto, grpo, rloo, dpo, reward,
orpo and simpo. With `all` after the form, the model's own weights are trained. Other words there name
the reward functions.
"""

import json
import os
import sys
from importlib import import_module
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from train_acceptance import reward
from transformers import AutoTokenizer, set_seed

MODEL, OUTPUT = (os.environ[f"TRAIN_ACCEPTANCE_{name}"] for name in ("MODEL", "OUTPUT"))
ARGS, LORA = (json.loads(os.environ[f"TRAIN_ACCEPTANCE_{name}"]) for name in ("ARGS", "LORA"))
FORM = sys.argv[1]


def shaped(number, row):
    if "chosen" in row:
        return row
    if "kto_tag" in row:
        return {key: row[key] for key in ("prompt", "completion", "label")}
    if FORM in ("grpo", "rloo") and "prompt" in row:
        return {key: value for key, value in row.items() if key in ("prompt", "letter")}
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


def asked_letter(completions, letter, **_others):
    pairs = zip(completions, letter, strict=True)
    return [completion.count(wanted) or None for completion, wanted in pairs]


def length(completion_ids, **_others):
    return [len(ids) / 10 + sum(ids) % 7 for ids in completion_ids]


def constant(completions, **_others):
    return [1.0] * len(completions)


has_prompts = "prompt" in json.loads(Path(os.environ["TRAIN_ACCEPTANCE_DATA"]).read_text().splitlines()[0])
rewards = [globals()[name] for name in sys.argv[2:] if name != "all"] or [reward if has_prompts else letters]
kinds = {"kto": "KTO", "grpo": "GRPO", "rloo": "RLOO"}
kinds |= {"dpo": "DPO", "reward": "Reward", "orpo": "ORPO", "simpo": "CPO"}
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
    peft_config=None if "all" in sys.argv else LoraConfig(**lora),
    **{"reward_funcs": rewards} if FORM in ("grpo", "rloo") else {},
)
trainer.train()
trainer.save_model()
