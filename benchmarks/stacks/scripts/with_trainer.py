"""python with_trainer.py [VARIANT]: LoRA through a Trainer and the model's chat template.

The variants are loraplus, pissa, idle-adapter and router-loss.
"""

import json
import os
import sys
from pathlib import Path

import torch
import transformers
from peft import LoraConfig, get_peft_model
from peft.optimizers import create_loraplus_optimizer

MODEL, DATA, OUTPUT = (os.environ[f"TRAIN_ACCEPTANCE_{name}"] for name in ("MODEL", "DATA", "OUTPUT"))
ARGS, LORA = (json.loads(os.environ[f"TRAIN_ACCEPTANCE_{name}"]) for name in ("ARGS", "LORA"))
VARIANT = "".join(sys.argv[1:])

quiet = {
    "use_cpu": not torch.cuda.is_available(),
    "report_to": "none",
    "logging_steps": 1,
    "save_strategy": "no",
}
arguments = transformers.TrainingArguments(OUTPUT, label_names=["labels"], **quiet | ARGS)
tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)


def encode(row):
    options = {"return_dict": True, "return_assistant_tokens_mask": True}
    encoded = tokenizer.apply_chat_template(row["messages"], **options)
    pairs = zip(encoded["input_ids"], encoded["assistant_masks"], strict=True)
    return {"input_ids": encoded["input_ids"], "labels": [token if on else -100 for token, on in pairs]}


class Export(transformers.TrainerCallback):
    """Converts each checkpoint to a plain LoRA adapter."""

    def on_save(self, _arguments, state, _control, **_others):
        model.save_pretrained(
            f"plain-{state.global_step}", path_initial_model_for_weight_conversion="initial"
        )


transformers.set_seed(arguments.seed)
routed = {"output_router_logits": True, "router_aux_loss_coef": 0.5} if VARIANT == "router-loss" else {}
lora = {"r": 8, "lora_alpha": 24, "target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"} | LORA
start = {"init_lora_weights": "pissa"} if VARIANT == "pissa" else {}
base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, **routed)
model, extras = get_peft_model(base, LoraConfig(**lora | start)), {}
if VARIANT == "idle-adapter":
    model.add_adapter("spare", LoraConfig(**lora))
    model.set_adapter("default")
elif VARIANT == "loraplus":
    rates = {"lr": arguments.learning_rate, "loraplus_lr_ratio": 4, "loraplus_lr_embedding": 1e-4}
    extras["optimizers"] = create_loraplus_optimizer(model, torch.optim.AdamW, **rates), None
elif VARIANT == "pissa":
    model.peft_config["default"].init_lora_weights = True
    model.save_pretrained("initial")
    model.peft_config["default"].init_lora_weights = "pissa"
    extras["callbacks"] = [Export()]
rows = [encode(json.loads(line)) for line in Path(DATA).read_text().splitlines()]
trainer = transformers.Trainer(
    model, arguments, transformers.DataCollatorForSeq2Seq(tokenizer), rows, **extras
)
trainer.train()
trainer.save_model()
