"""transformers' Trainer, with peft."""

import dataclasses
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, DataCollatorForSeq2Seq, Trainer, TrainingArguments, set_seed

from ..encoding import IGNORED, encode, load_tokenizer
from ..job import Job, read_rows
from .scaling import start_fp16_scale_low


def _arguments(job: Job) -> Any:
    known = {field.name for field in dataclasses.fields(TrainingArguments)}
    defaults = {
        # Off by default before transformers 4.54, which makes the loss a mean over ranks.
        "average_tokens_across_devices": job.world_size > 1,
        "ddp_find_unused_parameters": job.has_experts,
        "gradient_checkpointing_kwargs": {"use_reentrant": False},
        "label_names": ["labels"],
    }
    chosen = {key: value for key, value in defaults.items() if key in known} | job.args
    chosen.pop("trust_remote_code", None)
    return TrainingArguments(output_dir=job.output, **chosen)


def train(job: Job) -> None:
    start_fp16_scale_low()
    arguments = _arguments(job)
    set_seed(arguments.seed)
    dtype = torch.bfloat16 if arguments.bf16 else torch.float16 if arguments.fp16 else torch.float32
    model = AutoModelForCausalLM.from_pretrained(
        job.model, torch_dtype=dtype, trust_remote_code=bool(job.args.get("trust_remote_code"))
    )
    model.config.use_cache = False
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    if arguments.gradient_checkpointing:
        model.enable_input_require_grads()
    model = get_peft_model(model, LoraConfig(**{"task_type": "CAUSAL_LM"} | job.lora))
    tokenizer = load_tokenizer(job.model, job.args)
    tokenizer.padding_side = "right"

    def encoded(path: str) -> list[dict[str, list[int]]]:
        """Without the rows whose answer lies past the model's length."""
        rows = (encode(tokenizer, row, job.length, job.supervise) for row in read_rows(path))
        return [row for row in rows if set(row["labels"]) != {IGNORED}]

    trainer = Trainer(
        model=model,
        args=arguments,
        train_dataset=encoded(job.data),
        eval_dataset=encoded(job.holdout) if job.evaluates else None,
        data_collator=DataCollatorForSeq2Seq(tokenizer),
    )
    trainer.train(resume_from_checkpoint=job.resume_from)
    trainer.save_model()
    if job.args.get("do_eval"):
        trainer.evaluate()
