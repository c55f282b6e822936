"""transformers' Trainer, with peft."""

import dataclasses
from typing import Any

import torch
from transformers import (
    AutoModelForCausalLM,
    BitsAndBytesConfig,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainingArguments,
    set_seed,
)

from ..blame import handing_over
from ..encoding import IGNORED, encode, load_tokenizer
from ..job import Job, read_rows
from ..naming import matches
from .scaling import start_fp16_scale_low
from .targets import ensure_targets_exist, linear_layers


def _arguments(job: Job) -> Any:
    known = {field.name for field in dataclasses.fields(TrainingArguments)}
    defaults = {
        # Off by default before transformers 4.54, which makes the loss a mean over ranks.
        "average_tokens_across_devices": job.world_size > 1,
        "ddp_find_unused_parameters": job.has_idle_parts,
        "gradient_checkpointing_kwargs": {"use_reentrant": False},
        "label_names": ["labels"],
    }
    chosen = {key: value for key, value in defaults.items() if key in known} | job.args
    own = ("trust_remote_code", "quantization_bit")
    with handing_over("'args'"):
        return TrainingArguments(output_dir=job.output, **{k: v for k, v in chosen.items() if k not in own})


def _loaded(job: Job, arguments: Any) -> Any:
    dtype = torch.bfloat16 if arguments.bf16 else torch.float16 if arguments.fp16 else torch.float32
    # Weights that are trained stay in fp32 under mixed precision, as an adapter's do.
    options: dict[str, Any] = {"torch_dtype": torch.float32 if job.trains_weights else dtype}
    if bits := job.args.get("quantization_bit"):
        options["quantization_config"] = BitsAndBytesConfig(
            **{f"load_in_{bits}bit": True}, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
        )
        options["device_map"] = {"": arguments.device}
    remote = bool(job.args.get("trust_remote_code"))
    return AutoModelForCausalLM.from_pretrained(job.model, trust_remote_code=remote, **options)


def _adapted(job: Job, model: Any) -> Any:
    import peft

    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM"} | job.lora
    if config.get("target_modules") == "all-linear" and "exclude_modules" not in config:
        layers = linear_layers(job, model)
        if not all(layers.values()):
            config["exclude_modules"] = [name for name, trains in layers.items() if not trains]
    with handing_over("'lora'"):
        ensure_targets_exist(model, config)
        settings = peft.get_peft_config(config)
    return peft.get_peft_model(model, settings)


def train(job: Job) -> None:
    start_fp16_scale_low()
    arguments = _arguments(job)
    set_seed(arguments.seed)
    model = _loaded(job, arguments)
    model.config.use_cache = False
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    if arguments.gradient_checkpointing:
        model.enable_input_require_grads()
    for name, parameter in model.named_parameters() if job.trains else ():
        parameter.requires_grad &= any(matches(name, pattern) for pattern in job.trains)
    model = model if job.trains_weights else _adapted(job, model)
    tokenizer = load_tokenizer(job.model, job.args)
    tokenizer.padding_side = "right"

    def encoded(path: str) -> list[dict[str, list[int]]]:
        """Without the rows whose answer lies past the model's length, unless they are only timed."""
        rows = (encode(tokenizer, row, job.length, job.supervise) for row in read_rows(path))
        return [row for row in rows if job.length or set(row["labels"]) != {IGNORED}]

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
