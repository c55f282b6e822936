"""LoRA with TRL's SFTTrainer. Nothing in here is for the probe's sake: it resumes any Trainer by itself."""

import argparse
import json
import os

import torch
from datasets import load_dataset
from peft import LoraConfig
from transformers import set_seed
from trl import SFTConfig, SFTTrainer


def as_prompt_and_completion(row):
    return {"prompt": row["messages"][:-1], "completion": row["messages"][-1:]}


def main():
    parser = argparse.ArgumentParser()
    for name in ("model", "data", "output"):
        parser.add_argument(f"--{name}", required=True)
    paths = parser.parse_args()

    # The case's `args`, over the gate's defaults. A script is free to ignore them.
    settings = {"bf16": False} | json.loads(os.environ.get("TRAIN_ACCEPTANCE_ARGS", "{}"))
    settings["max_length"] = int(os.environ.get("TRAIN_ACCEPTANCE_LENGTH", 1024))
    config = SFTConfig(
        output_dir=paths.output,
        use_cpu=not torch.cuda.is_available(),
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        **settings,
    )
    rows = load_dataset("json", data_files=paths.data, split="train")
    set_seed(config.seed)  # SFTTrainer draws the adapter before it seeds.
    trainer = SFTTrainer(
        model=paths.model,
        args=config,
        train_dataset=rows.map(as_prompt_and_completion, remove_columns=rows.column_names),
        peft_config=LoraConfig(r=8, lora_alpha=24, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
