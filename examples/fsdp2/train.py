"""LoRA in a plain torch loop, sharded with `fully_shard`. It reads the TRAIN_ACCEPTANCE_* variables."""

import json
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from peft import LoraConfig, get_peft_model
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq

MODEL, DATA, DEVICE = (os.environ[f"TRAIN_ACCEPTANCE_{name}"] for name in ("MODEL", "DATA", "DEVICE"))
OUTPUT = Path(os.environ["TRAIN_ACCEPTANCE_OUTPUT"])
ARGS = json.loads(os.environ["TRAIN_ACCEPTANCE_ARGS"])
LENGTH = int(os.environ.get("TRAIN_ACCEPTANCE_LENGTH", 2048))
DTYPE = torch.bfloat16 if ARGS.get("bf16") else torch.float16 if ARGS.get("fp16") else torch.float32


def encode(tokenizer, row):
    ids, labels = [], []
    for message in row["messages"]:
        answer = message["role"] == "assistant"
        text = message["content"] + (tokenizer.eos_token if answer else "\n")
        tokens = tokenizer(text, add_special_tokens=False)["input_ids"]
        ids += tokens
        labels += tokens if answer else [-100] * len(tokens)
    return {"input_ids": ids[:LENGTH], "labels": labels[:LENGTH]}


def windows():
    """The micro-batches of each optimizer step."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    rows = [encode(tokenizer, json.loads(line)) for line in Path(DATA).read_text().splitlines()]
    sampler = DistributedSampler(rows, seed=ARGS["seed"])
    size, accumulation = ARGS["per_device_train_batch_size"], ARGS["gradient_accumulation_steps"]
    loader = DataLoader(rows, size, sampler=sampler, collate_fn=DataCollatorForSeq2Seq(tokenizer))
    for epoch in range(ARGS["num_train_epochs"]):
        sampler.set_epoch(epoch)
        batches = list(loader)
        yield from (batches[start : start + accumulation] for start in range(0, len(batches), accumulation))


def build_model():
    torch.manual_seed(ARGS["seed"])
    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=DTYPE)
    base.config.use_cache = False
    if ARGS.get("gradient_checkpointing"):
        base.gradient_checkpointing_enable({"use_reentrant": False})
    model = get_peft_model(base, LoraConfig(r=8, lora_alpha=24, target_modules="all-linear"))
    mesh = init_device_mesh(DEVICE, (dist.get_world_size(),))
    for module in base.modules():
        if type(module).__name__ in base._no_split_modules:
            fully_shard(module, mesh=mesh)
    return fully_shard(model, mesh=mesh).train()


def training_state(model, optimizer, scheduler, scaler):
    return {
        "adapter": {name: p.detach() for name, p in model.named_parameters() if p.requires_grad},
        "optimizer": get_optimizer_state_dict(model, optimizer),
        "scheduler": scheduler.state_dict(),
        "scaler": scaler.state_dict(),
    }


def main():
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
    if DEVICE == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    model, steps = build_model(), list(windows())[: ARGS.get("max_steps")]
    adapter = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(adapter, lr=ARGS["learning_rate"], weight_decay=0.0)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / len(steps))
    scaler = torch.amp.GradScaler(DEVICE, init_scale=1024, enabled=torch.float16 == DTYPE)

    if checkpoint := os.environ.get("TRAIN_ACCEPTANCE_RESUME"):
        state = training_state(model, optimizer, scheduler, scaler)
        dcp.load(state, checkpoint_id=checkpoint)
        set_optimizer_state_dict(model, optimizer, state["optimizer"])
        scheduler.load_state_dict(state["scheduler"])
        scaler.load_state_dict(state["scaler"])

    for step, batches in list(enumerate(steps, 1))[scheduler.last_epoch :]:
        tokens = sum((batch["labels"][:, 1:] != -100).sum() for batch in batches).to(DEVICE)
        dist.all_reduce(tokens)
        for batch in batches:
            with torch.autocast(DEVICE, DTYPE, enabled=torch.float32 != DTYPE):
                loss = model(**batch.to(DEVICE), num_items_in_batch=tokens).loss
            # FSDP averages gradients over ranks, and this loss is already a share of the whole.
            scaler.scale(loss * dist.get_world_size()).backward()
        scaler.unscale_(optimizer)
        if ARGS["max_grad_norm"]:
            torch.nn.utils.clip_grad_norm_(adapter, ARGS["max_grad_norm"])
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        optimizer.zero_grad()
        if str(step) == os.environ.get("TRAIN_ACCEPTANCE_SAVE_STEP"):
            dcp.save(
                training_state(model, optimizer, scheduler, scaler),
                checkpoint_id=OUTPUT / f"checkpoint-{step}",
            )

    gathered = {name: p.full_tensor().cpu() for name, p in model.named_parameters() if p.requires_grad}
    if dist.get_rank() == 0:
        model.save_pretrained(OUTPUT, state_dict=gathered)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
