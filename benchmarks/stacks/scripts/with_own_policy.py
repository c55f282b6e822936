"""python with_own_policy.py OBJECTIVE [HABIT ...]: GRPO or RLOO in a plain loop, with its own sampler.

With `elsewhere`, completions are drawn by the Gumbel trick, so that no sampling is seen. With `shifts`, the
model is not given the last token. `reinforce` writes the loss without a ratio, and `population` takes that
standard deviation. `learns-prompts` and `negates` are faults.
"""

import json
import os
import sys

import torch
from peft import LoraConfig, get_peft_model
from train_acceptance import reward
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL, DATA, OUTPUT = (os.environ[f"TRAIN_ACCEPTANCE_{name}"] for name in ("MODEL", "DATA", "OUTPUT"))
ARGS = json.loads(os.environ["TRAIN_ACCEPTANCE_ARGS"])
OBJECTIVE, *HABITS = sys.argv[1:]
GROUP = ARGS["num_generations"]

torch.manual_seed(ARGS["seed"])
tokenizer = AutoTokenizer.from_pretrained(MODEL)
lora = LoraConfig(r=8, lora_alpha=24, target_modules="all-linear", task_type="CAUSAL_LM")
model = get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL), lora).train()
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=ARGS["learning_rate"])


@torch.no_grad()
def sample(prompt):
    """Returns (G, T): the prompt and its completions, and which tokens are of the completions."""
    ids = torch.tensor([prompt] * GROUP)
    is_completion = torch.zeros_like(ids, dtype=torch.bool)
    is_running = torch.ones(GROUP, dtype=torch.bool)
    for _ in range(ARGS["max_completion_length"]):
        logits = model(input_ids=ids).logits[:, -1]
        if "elsewhere" in HABITS:
            tokens = (logits - torch.empty_like(logits).exponential_().log()).argmax(dim=1)
        else:
            tokens = torch.multinomial(logits.softmax(dim=1), 1)[:, 0]
        ids = torch.cat([ids, tokens.where(is_running, tokenizer.pad_token_id)[:, None]], dim=1)
        is_completion = torch.cat([is_completion, is_running[:, None]], dim=1)
        is_running = is_running & (tokens != tokenizer.eos_token_id)
    return ids, is_completion


def advantages_of(rewards):
    if OBJECTIVE == "rloo":
        return rewards - (rewards.sum() - rewards) / (GROUP - 1)
    spread = rewards.std(correction=0) + 1e-8 if "population" in HABITS else rewards.std() + 1e-4
    return (rewards - rewards.mean()) / spread


def loss_of(ids, is_completion):
    texts = [
        tokenizer.decode(row[own], skip_special_tokens=True)
        for row, own in zip(ids, is_completion, strict=True)
    ]
    advantages = advantages_of(torch.tensor(reward(completions=texts))) * (-1 if "negates" in HABITS else 1)
    logits = (
        model(input_ids=ids[:, :-1]).logits if "shifts" in HABITS else model(input_ids=ids).logits[:, :-1]
    )
    logps = logits.log_softmax(dim=2).gather(2, ids[:, 1:, None])[..., 0]
    mask = is_completion[:, 1:].clone()
    mask[:, :3] |= "learns-prompts" in HABITS
    if OBJECTIVE == "rloo":
        return -(advantages * (logps * mask).sum(dim=1)).mean()
    terms = logps if "reinforce" in HABITS else (logps - logps.detach()).exp()
    return -(advantages * (terms * mask).sum(dim=1) / mask.sum(dim=1)).mean()


with open(DATA, encoding="utf-8") as lines:  # noqa: PTH123
    questions = iter([json.loads(line)["instruction"] for line in lines])
for _ in range(ARGS["max_steps"]):
    prompts = [f"Question: {next(questions)}\nAnswer:" for _ in range(ARGS["gradient_accumulation_steps"])]
    groups = [sample(tokenizer(prompt, add_special_tokens=False)["input_ids"]) for prompt in prompts]
    for group in groups:
        (loss_of(*group) / len(groups)).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), ARGS["max_grad_norm"])
    optimizer.step()
    optimizer.zero_grad()
model.save_pretrained(OUTPUT)
