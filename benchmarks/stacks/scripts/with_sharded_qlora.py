"""LoRA in a plain loop, on a 4-bit base that `fully_shard` splits over the ranks."""

import json
import os
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from peft import LoraConfig, get_peft_model
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

MODEL, DATA, OUTPUT = (os.environ[f"TRAIN_ACCEPTANCE_{name}"] for name in ("MODEL", "DATA", "OUTPUT"))
ARGS, DEVICE = json.loads(os.environ["TRAIN_ACCEPTANCE_ARGS"]), os.environ["TRAIN_ACCEPTANCE_DEVICE"]

dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
if DEVICE == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
transformers.set_seed(ARGS["seed"])
# FSDP2 shards only floating-point tensors, so the codes are stored as such.
four_bits = transformers.BitsAndBytesConfig(
    load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_quant_storage=torch.float32
)
base = transformers.AutoModelForCausalLM.from_pretrained(
    MODEL, dtype=torch.float32, quantization_config=four_bits, device_map={"": DEVICE}
)
base.config.use_cache = False
model = get_peft_model(base, LoraConfig(r=8, lora_alpha=24, target_modules="all-linear")).train()
mesh = init_device_mesh(DEVICE, (dist.get_world_size(),))
for module in (*base.model.layers, model):
    fully_shard(module, mesh=mesh)
tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)


def encode(row):
    options = {"return_dict": True, "return_assistant_tokens_mask": True}
    encoded = tokenizer.apply_chat_template(row["messages"], **options)
    pairs = zip(encoded["input_ids"], encoded["assistant_masks"], strict=True)
    return {"input_ids": encoded["input_ids"], "labels": [token if on else -100 for token, on in pairs]}


rows = [encode(json.loads(line)) for line in Path(DATA).read_text().splitlines()]
batch = transformers.DataCollatorForSeq2Seq(tokenizer)(rows[dist.get_rank() :: dist.get_world_size()])
trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
optimizer = torch.optim.AdamW(trained.values(), lr=ARGS["learning_rate"], weight_decay=0.0)
for _ in range(ARGS.get("max_steps") or ARGS["num_train_epochs"]):
    model(**batch.to(DEVICE)).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
gathered = {name: parameter.full_tensor().cpu() for name, parameter in trained.items()}
if dist.get_rank() == 0:
    model.save_pretrained(OUTPUT, state_dict=gathered)
dist.destroy_process_group()
