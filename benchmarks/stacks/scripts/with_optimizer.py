"""python with_optimizer.py NAME [bf16]: LoRA under transformers' Trainer, with an optimizer of the script's.

With `bf16`, the adapter itself has 16 bits.
"""

import json
import os
import sys
from functools import partial
from importlib import import_module

import torch
import transformers
from peft import LoraConfig, get_peft_model

MODEL, DATA, OUTPUT = (os.environ[f"TRAIN_ACCEPTANCE_{name}"] for name in ("MODEL", "DATA", "OUTPUT"))
ARGS, LORA = (json.loads(os.environ[f"TRAIN_ACCEPTANCE_{name}"]) for name in ("ARGS", "LORA"))
OPTIMIZERS = {
    "sgd": partial(torch.optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.1),
    "adam": partial(torch.optim.Adam, weight_decay=0.1, amsgrad=True),
    "adamw": torch.optim.AdamW,
    "adafactor": partial(torch.optim.Adafactor, weight_decay=0.1),
    "muon": torch.optim.Muon,
    "lion": lambda *args, **kwargs: import_module("lion_pytorch").Lion(*args, weight_decay=0.1, **kwargs),
}


def encode(tokenizer, messages):
    prompt, whole = (
        tokenizer.apply_chat_template(turns, add_generation_prompt=is_prompt, return_dict=True)["input_ids"]
        for turns, is_prompt in ((messages[:-1], True), (messages, False))
    )
    return {"input_ids": whole, "labels": [-100] * len(prompt) + whole[len(prompt) :]}


usual = {
    "use_cpu": not torch.cuda.is_available(),
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
}
arguments = transformers.TrainingArguments(OUTPUT, label_names=["labels"], **usual | ARGS)
transformers.set_seed(arguments.seed)
tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
with open(DATA, encoding="utf-8") as lines:  # noqa: PTH123
    rows = [encode(tokenizer, json.loads(line)["messages"]) for line in lines]
dtype = torch.bfloat16 if "bf16" in sys.argv else torch.float32
base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
lora = LoraConfig(
    **{"r": 8, "lora_alpha": 24, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | LORA
)
model = get_peft_model(base, lora, autocast_adapter_dtype=False)
trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
optimizer = OPTIMIZERS[sys.argv[1]](trained, lr=arguments.learning_rate)
collator = transformers.DataCollatorForSeq2Seq(tokenizer)
trainer = transformers.Trainer(model, arguments, collator, rows, optimizers=(optimizer, None))
trainer.train()
trainer.save_model()
