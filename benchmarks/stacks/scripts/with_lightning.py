"""with_lightning.py VARIANT: a peft model under Lightning.

VARIANT is one of:
  trainer   a LightningModule under Lightning's Trainer
  forward   the same, whose training_step goes through its own forward, and which leaves only a checkpoint
  fabric    a loop of its own under Fabric
"""

import json
import os
import sys
from pathlib import Path

import lightning
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq

VARIANT = sys.argv[1]
MODEL, DATA, OUTPUT = (os.environ[f"TRAIN_ACCEPTANCE_{name}"] for name in ("MODEL", "DATA", "OUTPUT"))
ARGS = json.loads(os.environ["TRAIN_ACCEPTANCE_ARGS"])
RANKS = int(os.environ["TRAIN_ACCEPTANCE_RANKS"])
HARDWARE = {
    "accelerator": os.environ["TRAIN_ACCEPTANCE_DEVICE"],
    "devices": RANKS,
    "strategy": "ddp" if RANKS > 1 else "auto",
    "precision": "bf16-mixed" if ARGS.get("bf16") else "32-true",
}


def make_loader():
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    examples = []
    for row in map(json.loads, Path(DATA).read_text().splitlines()):
        prompt = tokenizer(row["instruction"] + "\n", add_special_tokens=False)["input_ids"]
        answer = tokenizer(row["output"] + tokenizer.eos_token, add_special_tokens=False)["input_ids"]
        examples.append({"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer})
    size = ARGS["per_device_train_batch_size"]
    return torch.utils.data.DataLoader(
        examples, size, shuffle=True, collate_fn=DataCollatorForSeq2Seq(tokenizer)
    )


def make_model():
    config = LoraConfig(r=8, lora_alpha=24, target_modules="all-linear")
    return get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL), config).train()


def make_optimizer(model):
    return torch.optim.AdamW([one for one in model.parameters() if one.requires_grad], ARGS["learning_rate"])


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = make_model()

    def forward(self, **batch):
        return self.model(**batch)

    def training_step(self, batch, _index):
        return (self if VARIANT == "forward" else self.model)(**batch).loss

    def configure_optimizers(self):
        return make_optimizer(self)


def with_trainer():
    module = Module()
    trainer = lightning.Trainer(
        **HARDWARE,
        max_epochs=ARGS["num_train_epochs"],
        max_steps=ARGS.get("max_steps", -1),
        accumulate_grad_batches=ARGS["gradient_accumulation_steps"],
        gradient_clip_val=ARGS["max_grad_norm"],
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(module, make_loader())
    if VARIANT == "forward":
        trainer.save_checkpoint(Path(OUTPUT, "last.ckpt"))
    elif trainer.is_global_zero:
        module.model.save_pretrained(OUTPUT)


def with_fabric():
    fabric = lightning.Fabric(**HARDWARE)
    fabric.launch()
    adapted = make_model()
    model, optimizer = fabric.setup(adapted, make_optimizer(adapted))
    loader = fabric.setup_dataloaders(make_loader())
    accumulation = ARGS["gradient_accumulation_steps"]
    steps = 0
    for _ in range(ARGS["num_train_epochs"]):
        for number, batch in enumerate(loader, 1):
            if steps == ARGS.get("max_steps"):
                break
            ends_a_step = number % accumulation == 0 or number == len(loader)
            with fabric.no_backward_sync(model, enabled=not ends_a_step):
                fabric.backward(model(**batch).loss / accumulation)
            if ends_a_step:
                fabric.clip_gradients(model, optimizer, max_norm=ARGS["max_grad_norm"])
                optimizer.step()
                optimizer.zero_grad()
                steps += 1
    if fabric.is_global_zero:
        adapted.save_pretrained(OUTPUT)


lightning.seed_everything(ARGS["seed"])
if VARIANT == "fabric":
    with_fabric()
else:
    with_trainer()
