"""with_small_gpt.py RETURNS FORM [lbfgs]: trains small_gpt's model on the given rows, and saves it in a form.

RETURNS is what the model returns: logits, hidden or loss. FORM is torch, module, safetensors or distributed.
"""

import json
import os
import sys
from functools import partial
from pathlib import Path

import small_gpt
import torch
from tokenizers import Tokenizer
from torch.nn.utils.rnn import pad_sequence

RETURNS, FORM, *OPTIMIZER = sys.argv[1:]
MODEL, DATA, OUTPUT = (os.environ[f"TRAIN_ACCEPTANCE_{name}"] for name in ("MODEL", "DATA", "OUTPUT"))
ARGS = json.loads(os.environ["TRAIN_ACCEPTANCE_ARGS"])

torch.manual_seed(ARGS["seed"])
tokenizer = Tokenizer.from_file(f"{MODEL}/tokenizer.json")
model = small_gpt.Gpt(tokenizer.get_vocab_size())


def encode(row):
    prompt = tokenizer.encode(row["instruction"] + "\n").ids
    answer = tokenizer.encode(row["output"] + "<|im_end|>").ids
    return torch.tensor(prompt + answer), torch.tensor([-100] * len(prompt) + answer)


def loss_of(rows):
    text = pad_sequence([ids for ids, _ in rows], batch_first=True)
    wanted = pad_sequence([labels for _, labels in rows], batch_first=True, padding_value=-100)
    if RETURNS == "loss":
        return model(wanted=wanted, text=text, returns="loss")
    if RETURNS == "hidden":
        return small_gpt.chunked_loss(model(text=text, returns="hidden"), wanted, model.scores)
    return small_gpt.chunked_loss(model(text=text), wanted)


def in_groups(items, size):
    return [items[start : start + size] for start in range(0, len(items), size)]


trained = [tensor for tensor in model.parameters() if tensor.requires_grad]
if OPTIMIZER:
    optimizer = torch.optim.LBFGS(trained, lr=0.1, max_iter=3)
else:
    optimizer = torch.optim.AdamW(trained, ARGS["learning_rate"])
examples = [encode(json.loads(line)) for line in Path(DATA).read_text().splitlines()]
batches = in_groups(examples, ARGS["per_device_train_batch_size"])
windows = in_groups(batches, ARGS["gradient_accumulation_steps"]) * ARGS["num_train_epochs"]
for window in windows[: ARGS.get("max_steps")]:
    small_gpt.step(optimizer, [partial(loss_of, rows) for rows in window])
small_gpt.save(model, OUTPUT, FORM)
