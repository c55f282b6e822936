"""python own_losses.py LOSS [HABIT ...]: a plain loop on a focal loss or on KTO, with any optimizer."""

import json
import os
import sys
from pathlib import Path

import torch
from transformers import AutoTokenizer

from tests.probe.harness import load


def focal(batch, logits, power=2):
    labels = batch["labels"][:, 1:]
    learnt = labels != -100
    losses = torch.nn.functional.cross_entropy(logits[:, :-1][learnt], labels[learnt], reduction="none")
    return ((1 - (-losses / 10).exp()) ** power * losses).mean()


def takes_a_weight(batch, logits):
    return batch.weight * logits.mean()


def batch_of(pairs):
    rows = [torch.tensor(prompt + answer) for prompt, answer in pairs]
    labels = [torch.tensor([-100] * len(prompt) + answer) for prompt, answer in pairs]
    pad = torch.nn.utils.rnn.pad_sequence
    return {
        "input_ids": pad(rows, True, tokenizer.pad_token_id),
        "attention_mask": pad([torch.ones_like(row) for row in rows], True),
        "labels": pad(labels, True, -100),
    }


def log_ratios(batch):
    def logps():
        logits = model(**batch).logits[:, :-1]
        labels = batch["labels"][:, 1:]
        return (
            logits.log_softmax(dim=2).gather(2, labels.clamp(min=0)[..., None])[..., 0] * (labels >= 0)
        ).sum(1)

    with torch.no_grad(), model.disable_adapter():
        reference = logps()
    return logps() - reference


def kto(pairs, labels):
    with torch.no_grad():
        kl = log_ratios(batch_of([(prompt, pairs[at - 1][1]) for at, (prompt, _) in enumerate(pairs)]))
    signs = torch.tensor([1.0 if label != ("swaps" in HABITS) else -1.0 for label in labels])
    return (1 - (0.1 * signs * (log_ratios(batch_of(pairs)) - kl.mean().clamp(min=0))).sigmoid()).mean()


def encoded(messages):
    prompt, whole = (
        tokenizer.apply_chat_template(turns, add_generation_prompt=is_prompt, return_dict=True)["input_ids"]
        for turns, is_prompt in ((messages[:-1], True), (messages, False))
    )
    return prompt, whole[len(prompt) :]


if __name__ == "__main__":
    LOSS, *HABITS = sys.argv[1:]
    tokenizer = AutoTokenizer.from_pretrained(os.environ["TRAIN_ACCEPTANCE_MODEL"])
    model = load(os.environ["TRAIN_ACCEPTANCE_MODEL"]).train()
    optimizer = torch.optim.AdamW([tensor for tensor in model.parameters() if tensor.requires_grad], lr=3e-3)
    rows = list(map(json.loads, Path(os.environ["TRAIN_ACCEPTANCE_DATA"]).read_text().splitlines()))
    for start in (0, 3, 6):
        pairs = [encoded(row["messages"]) for row in rows[start : start + 3]]
        if LOSS == "kto":
            loss = kto(pairs, [row["label"] for row in rows[start : start + 3]])
        else:
            batch = batch_of(pairs)
            logits = model(batch["input_ids"], batch["attention_mask"], labels=batch["labels"]).logits
            loss = focal(batch, logits, 1 if "is-linear" in HABITS else 2)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(os.environ["TRAIN_ACCEPTANCE_OUTPUT"])
