"""What the loss is meant to be. It owes nothing to the wheel's own kernel."""

import os
from functools import cache

import torch
from transformers import AutoModelForCausalLM

TEMPERATURE = 2.0
SOFT_SHARE = 0.5


@cache
def teacher(device):
    """Here the student's own base model, with its last layer left out. Load yours in the same way."""
    model = AutoModelForCausalLM.from_pretrained(os.environ["TRAIN_ACCEPTANCE_MODEL"], num_hidden_layers=1)
    return model.to(device).eval().requires_grad_(False)


def distillation(batch, logits):
    """Hinton et al. 2015: cross-entropy, mixed with the KL divergence from the teacher at a temperature."""
    with torch.no_grad():
        taught = teacher(logits.device)(batch["input_ids"], batch["attention_mask"]).logits
    labels = batch["labels"][:, 1:]
    learnt = labels != -100
    student = logits[:, :-1][learnt]
    log_p = (taught[:, :-1][learnt].float() / TEMPERATURE).log_softmax(dim=1)
    log_q = (student / TEMPERATURE).log_softmax(dim=1)
    soft = TEMPERATURE**2 * (log_p.exp() * (log_p - log_q)).sum()
    hard = torch.nn.functional.cross_entropy(student, labels[learnt], reduction="sum")
    return SOFT_SHARE * soft + (1 - SOFT_SHARE) * hard, learnt.sum()
