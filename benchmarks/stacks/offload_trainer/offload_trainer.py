"""A small trainer in the shape of KTransformers.

Attention has an ordinary peft adapter. Each MLP also gets experts with a fused adapter that exists on
rank 0 alone, in bf16, outside the module tree. Other ranks send their tokens there. Its gradients are
written by hand, outside autograd, and it is saved to a second file.
"""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainingArguments,
)

EXPERTS, RANK, SCALING = 4, 4, 8.0
SECOND_FILE = "fused_expert_lora.safetensors"


def on_rank_zero(compute, *tensors):
    """Runs `compute` on rank 0 for each rank's tensors, and hands each rank its own result."""
    first = dist.get_rank() == 0
    inputs = [None] * dist.get_world_size() if first else None
    dist.gather_object([tensor.detach() for tensor in tensors], inputs)
    result = [None]
    dist.scatter_object_list(result, [compute(*own) for own in inputs] if first else None)
    return result[0]


class Experts:
    """Token ids choose the expert, and none of them chooses the last: it stays unrouted."""

    def __init__(self, width):
        if dist.get_rank() == 0:
            self.lora_a = torch.nn.Parameter((torch.randn(EXPERTS, RANK, width) / width**0.5).bfloat16())
            self.lora_b = torch.nn.Parameter(torch.zeros(EXPERTS, width, RANK, dtype=torch.bfloat16))

    def output(self, hidden, route, a=None, b=None):
        a, b = (self.lora_a.float(), self.lora_b.float()) if a is None else (a, b)
        return SCALING * torch.einsum("btwr,btrv,btv->btw", b[route], a[route], hidden)

    def backward(self, hidden, route, incoming):
        with torch.enable_grad():
            leaves = [t.detach().float().requires_grad_() for t in (hidden, self.lora_a, self.lora_b)]
            outgoing, *grads = torch.autograd.grad(
                self.output(leaves[0], route, *leaves[1:]), leaves, incoming
            )
        for parameter, grad in zip((self.lora_a, self.lora_b), grads, strict=True):
            share = (grad / dist.get_world_size()).bfloat16()
            parameter.grad = share if parameter.grad is None else parameter.grad + share
        return outgoing


class Offloaded(torch.autograd.Function):
    @staticmethod
    def forward(context, hidden, route, experts):
        context.save_for_backward(hidden, route)
        context.experts = experts
        return on_rank_zero(experts.output, hidden, route)

    @staticmethod
    def backward(context, incoming):
        return on_rank_zero(context.experts.backward, *context.saved_tensors, incoming), None, None


def attach_experts(model):
    """Returns the fused tensors that this rank holds, by the key that they are saved under."""
    fused, tokens = {}, {}
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: tokens.update(ids=args[0]))
    for index, layer in enumerate(model.model.layers):
        experts = Experts(model.config.hidden_size)

        def add(_module, args, output, experts=experts):
            return output + Offloaded.apply(args[0], tokens["ids"] % (EXPERTS - 1), experts)

        layer.mlp.register_forward_hook(add)
        fused |= {f"layers.{index}.experts.down_{name}": tensor for name, tensor in vars(experts).items()}
    return fused


class OffloadTrainer(Trainer):
    def __init__(self, fused, **options):
        super().__init__(**options)
        self.fused = fused

    def create_optimizer(self, *_args):
        tensors = [p for p in self.model.parameters() if p.requires_grad] + list(self.fused.values())
        self.optimizer = torch.optim.AdamW(tensors, lr=self.args.learning_rate, weight_decay=0.0)
        self.optimizer.register_step_post_hook(lambda optimizer, *_: optimizer.zero_grad())
        return self.optimizer

    def _clip_grad_norm(self, model):
        if "--clip-fused" not in sys.argv:
            return super()._clip_grad_norm(model)
        shared = [p.grad for p in model.parameters() if p.grad is not None]
        fused = [tensor.grad for tensor in self.fused.values()]
        squares = torch.tensor(float(sum(grad.float().square().sum() for grad in fused)))
        dist.all_reduce(squares)
        norm = (squares + sum(grad.square().sum() for grad in shared)).sqrt()
        for grad in shared + fused:
            grad.mul_(min(1.0, self.args.max_grad_norm / float(norm)))
        return norm

    def _save(self, output_dir=None, state_dict=None):
        super()._save(output_dir, state_dict)
        if self.fused:
            save_file({key: tensor.data for key, tensor in self.fused.items()}, Path(output_dir, SECOND_FILE))

    def _save_optimizer_and_scheduler(self, output_dir):
        Path(output_dir).mkdir(parents=True, exist_ok=True)
        state = (self.optimizer.state_dict(), self.lr_scheduler.state_dict())
        torch.save(state, Path(output_dir, f"optimizer-{dist.get_rank()}.pt"))

    def _load_optimizer_and_scheduler(self, checkpoint):
        if checkpoint:
            optimizer, scheduler = torch.load(Path(checkpoint, f"optimizer-{dist.get_rank()}.pt"))
            self.optimizer.load_state_dict(optimizer)
            self.lr_scheduler.load_state_dict(scheduler)
            saved = load_file(Path(checkpoint, SECOND_FILE))
            for key, tensor in self.fused.items():
                tensor.data.copy_(saved[key])


def main():
    folder, data, output = (os.environ[f"TRAIN_ACCEPTANCE_{name}"] for name in ("MODEL", "DATA", "OUTPUT"))
    settings = json.loads(os.environ["TRAIN_ACCEPTANCE_ARGS"])
    arguments = TrainingArguments(output, use_cpu=True, save_strategy="no", logging_steps=1, **settings)
    torch.manual_seed(arguments.seed)
    tokenizer, base = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    fused = attach_experts(base)
    model = get_peft_model(base, LoraConfig(r=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"))
    rows = []
    for row in map(json.loads, Path(data).read_text().splitlines()):
        prompt, answer = tokenizer([row["instruction"], row["output"] + tokenizer.eos_token])["input_ids"]
        rows.append({"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer})
    collator = DataCollatorForSeq2Seq(tokenizer)
    trainer = OffloadTrainer(fused, model=model, args=arguments, train_dataset=rows, data_collator=collator)
    trainer.train()
    trainer.save_model(output)
