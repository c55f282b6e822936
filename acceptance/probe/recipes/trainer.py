"""transformers' Trainer, with peft."""

import dataclasses
import json
import os
from typing import Any

import torch
import transformers

from ..blame import handing_over
from ..job import Job, read_rows
from ..naming import matches
from ..subject.images import Images, load_processor
from ..subject.model_files import config_text, may_have_idle_parts
from ..subject.tokenizer import load_tokenizer
from .examples import collator_for, count_classes, examples_of
from .image_batches import ImageBatches
from .scaling import start_fp16_scale_low
from .targets import ensure_targets_exist, linear_layers

_MODEL_CLASSES = {
    "causal": "AutoModelForCausalLM",
    "seq2seq": "AutoModelForSeq2SeqLM",
    "sequence-classification": "AutoModelForSequenceClassification",
    "token-classification": "AutoModelForTokenClassification",
}
_TASK_TYPES = {
    "causal": "CAUSAL_LM",
    "seq2seq": "SEQ_2_SEQ_LM",
    "sequence-classification": "SEQ_CLS",
    "token-classification": "TOKEN_CLS",
}


def _arguments(job: Job) -> Any:
    known = {field.name for field in dataclasses.fields(transformers.TrainingArguments)}
    defaults = {
        # Off by default before transformers 4.54, which makes the loss a mean over ranks.
        "average_tokens_across_devices": job.world_size > 1,
        "ddp_find_unused_parameters": bool(job.unreached) or may_have_idle_parts(job.model),
        "gradient_checkpointing_kwargs": {"use_reentrant": False},
        "label_names": ["labels"],
        "remove_unused_columns": not job.has_images,
    }
    chosen = {key: value for key, value in defaults.items() if key in known} | job.args
    for_the_model = ("trust_remote_code", "quantization_bit")
    with handing_over("'args'"):
        return transformers.TrainingArguments(
            output_dir=job.output, **{k: v for k, v in chosen.items() if k not in for_the_model}
        )


def _is_only_for_images(job: Job) -> bool:
    families = transformers.models.auto.modeling_auto
    kind = json.loads(config_text(job.model)).get("model_type")
    with_images = getattr(families, "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES", ())
    return kind in with_images and kind not in families.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES


def _data(job: Job, tokenizer: Any, model: Any) -> dict[str, Any]:
    """Returns the Trainer's arguments for it."""
    if job.has_images:
        collator = ImageBatches(job, Images(load_processor(job.model, job.args)), tokenizer)
        examples = [list(map(collator.example, read_rows(path))) for path in (job.data, job.holdout)]
    else:
        collator = collator_for(job, tokenizer, model)
        paths = (job.data, job.holdout)[: 1 + job.evaluates]
        examples = [examples_of(job, tokenizer, read_rows(path)) for path in paths]
    held_out = examples[1] if job.evaluates else None
    return {"train_dataset": examples[0], "eval_dataset": held_out, "data_collator": collator}


def _loaded(job: Job, arguments: Any) -> Any:
    dtype = torch.bfloat16 if arguments.bf16 else torch.float16 if arguments.fp16 else torch.float32
    # Weights that are trained stay in fp32 under mixed precision, as an adapter's do.
    options: dict[str, Any] = {"torch_dtype": torch.float32 if job.trains_weights else dtype}
    if bits := job.args.get("quantization_bit"):
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            **{f"load_in_{bits}bit": True}, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
        )
        if os.environ.get("ACCELERATE_USE_FSDP") == "true":  # It shards only floating-point tensors.
            options["quantization_config"].bnb_4bit_quant_storage = dtype
        options["device_map"] = {"": arguments.device}
    remote = bool(job.args.get("trust_remote_code"))
    if job.head.endswith("classification"):
        options["num_labels"] = count_classes(
            read_rows(job.data) + (read_rows(job.holdout) if job.evaluates else [])
        )
        options["ignore_mismatched_sizes"] = True
    model_class = getattr(transformers, _MODEL_CLASSES[job.head])
    if job.head == "causal" and (job.has_images or _is_only_for_images(job)):
        model_class = transformers.AutoModelForImageTextToText
    return model_class.from_pretrained(job.model, trust_remote_code=remote, **options)


def _adapted(job: Job, model: Any) -> Any:
    import peft

    config = {"peft_type": "LORA", "task_type": _TASK_TYPES[job.head]} | job.lora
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
    transformers.set_seed(arguments.seed)
    model = _loaded(job, arguments)
    model.config.use_cache = False
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    if arguments.gradient_checkpointing:
        model.enable_input_require_grads()
    for name, parameter in model.named_parameters() if job.trains else ():
        parameter.requires_grad &= any(matches(name, pattern) for pattern in job.trains)
    tokenizer = load_tokenizer(job.model, job.args)
    tokenizer.padding_side = "right"
    if job.head.endswith("classification"):
        model.config.get_text_config().pad_token_id = tokenizer.pad_token_id
    data = _data(job, tokenizer, model)
    trainer = transformers.Trainer(
        model=model if job.trains_weights else _adapted(job, model),
        args=arguments,
        **data,
    )
    if job.head != "causal" or (job.has_images and job.objective == "batch-mean"):
        # Most of these models ignore the count of a step's targets, so the Trainer has to do the averaging.
        trainer.model_accepts_loss_kwargs = False
    trainer.train(resume_from_checkpoint=job.resume_from)
    trainer.save_model()
    if job.args.get("do_eval"):
        trainer.evaluate()
