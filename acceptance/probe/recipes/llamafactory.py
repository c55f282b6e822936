"""LLaMA-Factory, through its own `run_exp`."""

from pathlib import Path
from typing import Any

import torch
from llamafactory.train.tuner import run_exp
from transformers import AutoConfig, AutoModelForCausalLM

from ..blame import files_in, handing_over
from ..job import Job
from ..subject.model_files import may_have_idle_parts
from .scaling import start_fp16_scale_low
from .sharegpt import write_dataset
from .targets import linear_layers


def _targets(job: Job) -> dict[str, str]:
    """In a Mamba, its "all" takes in a layer that peft refuses."""
    text = Path(job.model, "config.json").read_text(encoding="utf-8")
    if job.args.get("lora_target") != "all" or "mamba" not in text.lower():
        return {}
    remote = {"trust_remote_code": bool(job.args.get("trust_remote_code"))}
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(job.model, **remote), **remote)
    names = {name.rpartition(".")[2] for name, trains in linear_layers(job, model).items() if trains}
    return {"lora_target": ",".join(sorted(names))}


def train(job: Job) -> None:
    start_fp16_scale_low()
    defaults: dict[str, Any] = {"dataset": "acceptance", "dataset_dir": write_dataset(job)}
    if job.evaluates and not (job.args.get("val_size") or job.args.get("dataset_dir")):
        defaults["eval_dataset"] = "held_out"
    if (job.unreached or may_have_idle_parts(job.model)) and not job.args.get("use_kt"):
        defaults |= {"ddp_find_unused_parameters": True, "use_reentrant_gc": False}
    elif job.world_size == 1:
        # Its own command would not use DDP, whose search for unused tensors fails under its checkpointing.
        defaults["ddp_find_unused_parameters"] = False
    fixed = {
        "model_name_or_path": job.model,
        "output_dir": job.output,
        "resume_from_checkpoint": job.resume_from,
    }
    length = {"cutoff_len": job.length} if job.length else {}
    try:
        run_exp(args=defaults | job.args | fixed | _targets(job) | length)
    except (ValueError, TypeError, KeyError) as error:
        if not any("/hparams/" in file for file in files_in(error)):
            raise
        with handing_over("'args'"):
            raise
