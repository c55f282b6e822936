"""DPO with a beta of 0.3, in a loop of its own. Rejected answers come first, and arguments end each."""

import json
import os
import sys
from pathlib import Path

import torch
import transformers
from peft import LoraConfig, get_peft_model

MODEL, DATA = (os.environ[f"TRAIN_ACCEPTANCE_{name}"] for name in ("MODEL", "DATA"))
tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
tokenizer.chat_template += "{% generation %}" + "".join(sys.argv[1:]) + "{% endgeneration %}"
model = get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(MODEL), LoraConfig()).train()
optimizer = torch.optim.AdamW([one for one in model.parameters() if one.requires_grad], lr=1e-2)


def scores(batch):
    logits = model(**batch).logits[:, :-1].transpose(1, 2)
    return -torch.nn.functional.cross_entropy(logits, batch["labels"][:, 1:], reduction="none").sum(1)


rows = [json.loads(line) for line in Path(DATA).read_text().splitlines()]
for start in range(0, len(rows), 2):
    chats = [row["prompt"] + row[side] for side in ("rejected", "chosen") for row in rows[start : start + 2]]
    options = {"padding": True, "return_tensors": "pt", "return_dict": True}
    batch = tokenizer.apply_chat_template(chats, return_assistant_tokens_mask=True, **options)
    batch["labels"] = batch["input_ids"].masked_fill(batch.pop("assistant_masks") == 0, -100)
    with torch.no_grad(), model.disable_adapter():
        reference = scores(batch)
    rejected, chosen = (scores(batch) - reference).chunk(2)
    (-torch.nn.functional.logsigmoid(0.3 * (chosen - rejected)).mean()).backward()
    optimizer.step()
    optimizer.zero_grad()
