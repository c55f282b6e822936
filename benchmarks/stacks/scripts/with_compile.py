"""python with_compile.py WHAT: LoRA in a plain loop, with `fullgraph` and inductor.

WHAT is compiled: the `model`, the model `in-place`, or single `functions`, which all layers share.
With `ddp` the model is within DDP, which is left to move the batch.
"""

import json
import os
import sys
from pathlib import Path

import torch
import transformers
from peft import LoraConfig, get_peft_model

MODEL, DATA, OUTPUT = (os.environ[f"TRAIN_ACCEPTANCE_{name}"] for name in ("MODEL", "DATA", "OUTPUT"))
ARGS, LORA = (json.loads(os.environ[f"TRAIN_ACCEPTANCE_{name}"]) for name in ("ARGS", "LORA"))
DEVICE = os.environ["TRAIN_ACCEPTANCE_DEVICE"]
WHAT = sys.argv[1]

transformers.set_seed(ARGS["seed"])
tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
base.config.use_cache = False
model = get_peft_model(base, LoraConfig(**{"task_type": "CAUSAL_LM"} | LORA)).to(DEVICE).train()
called = model
if WHAT == "model":
    called = torch.compile(model, fullgraph=True)
elif WHAT == "ddp":
    torch.distributed.init_process_group()
    model.compile(fullgraph=True)
    called = torch.nn.parallel.DistributedDataParallel(model, [0] if DEVICE == "cuda" else None)
elif WHAT == "in-place":
    model.compile(fullgraph=True)
else:
    torch._dynamo.config.recompile_limit = 1  # One graph serves every layer.
    mlp = type(base.model.layers[0].mlp)
    mlp.forward = torch.compile(mlp.forward, fullgraph=True)


def encode(row):
    options = {"return_dict": True, "return_assistant_tokens_mask": True}
    encoded = tokenizer.apply_chat_template(row["messages"], **options)
    pairs = zip(encoded["input_ids"], encoded["assistant_masks"], strict=True)
    return {"input_ids": encoded["input_ids"], "labels": [token if on else -100 for token, on in pairs]}


rows = [encode(json.loads(line)) for line in Path(DATA).read_text().splitlines()]
batch = transformers.DataCollatorForSeq2Seq(tokenizer)(rows).to("cpu" if WHAT == "ddp" else DEVICE)
trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
optimizer = torch.optim.AdamW(trained, lr=ARGS["learning_rate"], weight_decay=0.0)
for _ in range(ARGS.get("max_steps") or ARGS["num_train_epochs"]):
    called(**batch).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
model.save_pretrained(OUTPUT)
