"""Trains a small model for a step in this process, under the probe's observers."""

import torch
import transformers
from peft import LoraConfig, get_peft_model

from acceptance.checks.catalog import TOLERANCES
from acceptance.checks.tolerances import NOISE_FACTOR
from acceptance.planning.tiny import build_tiny_model, write_tokenizer
from acceptance.probe.analyses.layers import record_layers
from acceptance.probe.analyses.replayer import Replayer
from acceptance.probe.job import Job
from acceptance.probe.observers.training import Training
from acceptance.probe.patching import Imports
from acceptance.probe.peers import Peers
from acceptance.probe.recorder import Recorder
from acceptance.probe.reference.layers import compare_layers
from acceptance.probe.tiny.building import build

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

_SMALL = {
    "vocab_size": 264,
    "hidden_size": 64,
    "intermediate_size": 96,
    "moe_intermediate_size": 32,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 16,
    "num_experts": 8,
    "num_local_experts": 8,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "shared_expert_intermediate_size": 32,
    "kv_lora_rank": 16,
    "q_lora_rank": 16,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
    "pad_token_id": 256,
    "bos_token_id": 257,
    "eos_token_id": 258,
}


def family(kind, folder, bias=0.1, **settings):
    """A random model of any of transformers' families."""
    defaults = transformers.AutoConfig.for_model(kind)
    sizes = {key: value for key, value in _SMALL.items() if hasattr(defaults, key)}
    for key in [key for key in sizes if isinstance(getattr(type(defaults), key, None), property)]:
        del sizes[key]
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **sizes | settings)
    )
    for name, tensor in model.state_dict().items():
        if tensor.dim() > 1 or "e_score" in name:
            tensor.normal_(0, 0.1 if tensor.dim() > 1 else bias)
    model.save_pretrained(folder)
    return folder


def built(kind, folder, shape=None):
    order = {"kind": kind, "folder": str(folder), "remote": False, "half": False, "shape": shape}
    return build(order | {"tokens": write_tokenizer([], folder)})


def tiny(name, folder):
    build_tiny_model(name, folder)
    return folder


def load(folder, dtype=torch.float32, options=None, **lora):
    torch.manual_seed(1)
    base = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **options or {})
    return get_peft_model(
        base, LoraConfig(**{"r": 8, "lora_alpha": 24, "target_modules": "all-linear"} | lora)
    )


def make_job(model, scratch, **keys):
    for name in ("train", "kept", "saved"):
        (scratch / name).mkdir(parents=True)
    places = {
        "folder": scratch / "train",
        "kept": scratch / "kept",
        "output": scratch / "saved",
        "model": model,
    }
    stamp = {"format": 5, "run_id": "", "identity": "", "case": "a", "phase": "train", "world_size": 1}
    given = {"stamp": stamp, "recipe": "script", "device": "cpu", "args": {}, "lora": {}, "script": []}
    return Job(
        **given | {"data": "", "holdout": ""} | {key: str(path) for key, path in places.items()} | keys
    )


def train(
    model,
    folder,
    scratch,
    *,
    autocast=None,
    steps=1,
    shape=(2, 24),
    loss_of=None,
    make_optimizer=None,
    **keys,
):
    job, imports = make_job(folder, scratch, **keys), Imports()
    imports.undo()
    imports.after = lambda *_: None  # No Trainer is used.
    recorder, peers = Recorder(job), Peers(job)
    training = Training(job, recorder, peers, imports)
    try:
        optimizer = (make_optimizer or torch.optim.AdamW)([p for p in model.parameters() if p.requires_grad])
        for step in range(steps):
            ids = torch.randint(256, shape, generator=torch.Generator().manual_seed(step))
            labels = ids.masked_fill(torch.arange(shape[1]) < 5, -100)
            with torch.autocast("cpu", autocast, enabled=autocast is not None):
                model.train()
                loss = (
                    loss_of(ids, labels)
                    if loss_of
                    else model(input_ids=ids, labels=labels, use_cache=False).loss
                )
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    finally:
        record = training.finish()
        training.process_group.release()
    return Replayer(job, recorder, peers, record)


def layers_of(model, folder, scratch, **options):
    replayer = train(model, folder, scratch, **options)
    record_layers(replayer)
    return compare_layers(replayer.job, replayer.recorder)


def wrong(layers):
    """Each place beyond its limit, as the check, the part and the module."""
    return {
        (check, part.name, deviation.module)
        for part in layers.parts
        for check, deviations in (("model.layers", part.forward), ("grad.layers", part.backward))
        for deviation in deviations
        if not deviation.error <= TOLERANCES[check][layers.dtype] + NOISE_FACTOR * deviation.noise
    }


def declined(layers):
    return {part.name: part.reason for part in layers.parts if part.reason}
