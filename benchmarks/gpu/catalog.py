"""What one GPU can run with no network."""

from dataclasses import replace

from benchmarks.faults import catalog
from benchmarks.healthy.catalog import CLIPPED, OPT_INS, RECOMPUTED, TIMED, case
from benchmarks.stacks import cases
from benchmarks.stacks.wheels import ACCELERATE, PEFT, TRANSFORMERS, append

_WIDE = {"hidden_size": 1024, "num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
SHAPES = {
    "deep": (
        "qwen3",
        _WIDE
        | {"intermediate_size": 3072, "vocab_size": 151936, "num_hidden_layers": 28, "dtype": "bfloat16"}
        | {"layer_types": ["full_attention"] * 28},
    ),
    "deep-moe": (
        "qwen3-moe",
        _WIDE
        | {"moe_intermediate_size": 256, "num_local_experts": 32, "num_experts_per_tok": 4}
        | {"vocab_size": 32000, "num_hidden_layers": 12, "dtype": "bfloat16"},
    ),
}
"""For models with random weights, in which rounding adds up as in real ones. The first is Qwen3-0.6B's."""

_STANDARD = {"depth": "standard"}
_SLOWLY = {"learning_rate": 1e-4}
_COMPILED = case("llama", 1, _STANDARD, bf16=True, torch_compile=True)
EDITS = {
    "compiled-without-cudnn": {
        "peft/mapping_func.py": append("import torch\ntorch.backends.cuda.enable_cudnn_sdp(False)")
    }
}
"""For healthy cases that need a setting which has no variable."""
HEALTHY = {
    "deep-bf16": case("deep", 1, bf16=True, **_SLOWLY, **RECOMPUTED),
    "deep-moe-bf16": case("deep-moe", 1, bf16=True, **_SLOWLY),
    "deep-fp16": case("deep", 1, _STANDARD, fp16=True, **_SLOWLY),
    "deep-fp32": case("deep", 1, _STANDARD, **_SLOWLY),
    "dropout-bf16": case("llama", 1, {"lora": {"lora_dropout": 0.05}}, bf16=True, **RECOMPUTED),
    "moe-bf16": case("qwen3-moe", 1, bf16=True, **CLIPPED),
    "moe-fp32": case("qwen3-moe", 1),
    "fp32": case("qwen2", 1),
    "tf32": case("llama", 1, tf32=True),
    "fp16": case("qwen3", 1, fp16=True, **CLIPPED),
    "gpt2-bf16": case("gpt2", 1, OPT_INS, bf16=True),
    "fsdp2-bf16": case("llama", 1, {"accelerate": cases.ACCELERATE_FSDP2}, bf16=True),
    "fsdp2-script": case("qwen3", 1, cases.FSDP2, bf16=True),
    "dora-bf16": case("qwen2", 1, _STANDARD | {"lora": {"use_dora": True}}, bf16=True),
    "compiled-bf16": _COMPILED,
    "compiled-without-cudnn": _COMPILED,
    "compiled-without-padding": _COMPILED
    | {"environment": {"env": {"TORCHINDUCTOR_COMPREHENSIVE_PADDING": "0"}}},
    "fullgraph-dropout": cases.with_compile("model", 0.1),
    "compiled-functions": cases.with_compile("functions", 0.1),
    "batches-on-the-cpu": cases.with_compile("ddp"),
    "timed-bf16": case("llama", 1, TIMED | {"budgets": {"max-allocated-memory": "1GiB"}}, bf16=True),
}
FAULTS = {
    name: replace(
        fault,
        only_at=fault.depths[-1],
        case={k: v for k, v in fault.case.items() if k != "baseline"} | {"same-as": "none"},
    )
    for name, fault in catalog.FAULTS.items()
    if fault.wheel in (PEFT, TRANSFORMERS, ACCELERATE)
    and fault.environment is None
    and fault.case.get("ranks", 1) == 1
    # Those of packaging do not reach a GPU, and those of speed need it to themselves. No release is in reach.
    and not fault.check.startswith(("wheel.", "env.", "baseline.", "same.", "perf.throughput"))
}
CORE = [
    *("compiled-bf16", "compiled-without-cudnn", "compiled-without-padding"),
    *("fullgraph-dropout", "compiled-functions", "batches-on-the-cpu", "compiled-adapter-has-no-dropout"),
    *("dropout-bf16", "moe-bf16", "fp32", "fp16", "fsdp2-bf16"),
    *("resume-forgets-the-generator", "doubled-backward-in-bf16", "moments-reset-every-step"),
    *("dense-forward-off-in-bf16", "moe-backward-off-in-bf16", "optimizer-does-nothing"),
]
