"""Sixty healthy cases, drawn with a fixed seed from the options of each trainer."""

import random
from typing import Any

from benchmarks.stacks import rows
from benchmarks.stacks.cases import FACTORY, with_trl

Options = dict[str, list[dict[str, Any]]]
"""A case takes at most one choice from each list. Keys that start with a colon are the case's own."""


def _schedule(shape: str, **options: Any) -> dict[str, Any]:
    return {"lr_scheduler_type": shape} | ({"lr_scheduler_kwargs": options} if options else {})


def _each(key: str, *values: Any) -> list[dict[str, Any]]:
    return [{key: value} for value in values]


_TRAINING: Options = {
    "schedule": [
        *map(_schedule, ("cosine", "constant", "constant_with_warmup", "inverse_sqrt")),
        _schedule("cosine_with_restarts", num_cycles=2),
        _schedule("polynomial", power=2.0, lr_end=1e-5),
        _schedule("cosine_with_min_lr", min_lr_rate=0.1),
        _schedule("cosine_warmup_with_min_lr", min_lr=1e-5, warmup_lr_rate=0.1),
        _schedule("warmup_stable_decay", num_decay_steps=2, decay_type="1-sqrt", min_lr_ratio=0.1),
    ],
    "warm-up": _each("warmup_steps", 1, 2, 0.3),
    "rate": _each("learning_rate", 2e-4, 3e-3),
    "decay": _each("weight_decay", 0.01, 0.1),
    "optimizer": [
        {"adam_beta1": 0.8, "adam_beta2": 0.95},
        {"adam_epsilon": 1e-6},
        *_each("optim", "adamw_torch", "adamw_torch_fused", "adafactor", "sgd"),
    ],
    "clipping": _each("max_grad_norm", 0.3, 1.0),
    "batch": [
        *_each("per_device_train_batch_size", 1, 3),
        *_each("gradient_accumulation_steps", 1, 3),
        {"dataloader_drop_last": True, "per_device_train_batch_size": 3},
    ],
    "length": [*_each("num_train_epochs", 1, 1.5, 3), {"max_steps": 4}],
    "objective": [
        {"neftune_noise_alpha": 5},
        {"label_smoothing_factor": 0.1, "gradient_accumulation_steps": 1},
    ],
    "evaluation": [
        {"eval_strategy": "epoch", "per_device_eval_batch_size": 3},
        {"eval_strategy": "steps", "eval_steps": 2, "eval_on_start": True},
        {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True},
    ],
    "precision": [{"bf16": True}],
    "ranks": [{":ranks": 2}],
    "model": _each(
        ":model",
        *("tiny:qwen2", "tiny:qwen3", "tiny:qwen3-moe", "tiny:llama+start-token", "tiny:qwen3+pad-is-end"),
    ),
}
_LORA: Options = {
    "size": [{"r": 4, "lora_alpha": 4}, {"r": 16, "use_rslora": True}],
    "targets": [
        {"target_modules": ["q_proj", "v_proj"], "layers_to_transform": [1], "layers_pattern": "layers"},
        {"target_modules": r".*\.(q|o)_proj"},
        {"target_modules": ["embed_tokens", "k_proj", "lm_head"]},
        {"exclude_modules": ["o_proj"]},
    ],
    "patterns": [{"rank_pattern": {"q_proj": 2}, "alpha_pattern": {r"1\.self_attn\.q_proj": 5}}],
    "dropout": _each("lora_dropout", 0.1),
    "kind": [
        *_each("init_lora_weights", "gaussian", "pissa", "olora"),
        {"use_dora": True},
        {"bias": "all"},
        {"modules_to_save": ["norm"]},
    ],
}
_OWN: dict[str, Options] = {
    "trainer": {
        "data": [
            *_each(":data", rows.QUIZ, rows.LETTERS, rows.SPECIAL_TEXT, rows.WEIGHTED, rows.TOOLS, rows.TEXT),
            *_each(":supervise", "all", "last-answer"),
        ],
        "memory": [{"gradient_checkpointing": True}],
    },
    "llamafactory": {
        "data": [
            *_each(":data", rows.QUIZ, rows.LETTERS, rows.TOOLS),
            {":data": rows.TEXT, "stage": "pt", "packing": False},
            {":data": rows.HALF_TOO_LONG, "cutoff_len": 96},
            {"packing": True, "cutoff_len": 256},
            {"neat_packing": True, "cutoff_len": 256},
            {"max_samples": 8},
            {"val_size": 0.2},
            {"train_on_prompt": True},
            {"mask_history": True},
        ],
        "template": _each("template", "qwen", "chatml", "alpaca", "vicuna"),
        "size": [{"lora_rank": 4, "lora_alpha": 8}, {"use_rslora": True}, {"lora_dropout": 0.1}],
        "kind": [
            {"loraplus_lr_ratio": 4},
            {"use_dora": True},
            {"pissa_init": True, "pissa_iter": -1},
            {"lora_target": "q_proj,v_proj", "additional_target": "lm_head"},
        ],
    },
    "trl": {
        "data": [
            {":data": rows.HALF_TOO_LONG, "max_length": 96},
            *_each(":data", rows.QUIZ, rows.LETTERS, rows.SPECIAL_TEXT),
        ],
        "packing": [
            {"packing": True, "max_length": 256},
            {"packing": True, "packing_strategy": "wrapped", "max_length": 128},
            {"padding_free": True, "max_length": None},
            {"pad_to_multiple_of": 16},
            {"shuffle_dataset": True},
        ],
    },
}
_TRL_FORMS = [
    (with_trl("messages", supervise="all"), {}),
    (with_trl("messages"), {"assistant_only_loss": True}),
    (with_trl("completion", supervise="last-answer"), {}),
]


def _drawn(draw: random.Random, options: Options) -> dict[str, Any]:
    chosen = (
        draw.choice(choices) for choices in options.values() if draw.random() < 0.3 + 0.04 * len(choices)
    )
    return {key: value for choice in chosen for key, value in choice.items()}


def _avoid_known_faults(kind: str, own: dict[str, Any], lora: dict[str, Any], args: dict[str, Any]) -> None:
    """What a library refuses by name, and the faults that docs/settings.md lists."""
    if kind == "trl" and "lm_head" in lora.get("target_modules", ()):
        lora["target_modules"] = ["embed_tokens", "k_proj"]
    if own.get("model") == "tiny:qwen3-moe" and lora.get("init_lora_weights") in ("pissa", "olora"):
        lora.setdefault("target_modules", ["q_proj", "v_proj"])
    if kind == "llamafactory" and "label_smoothing_factor" in args:
        own.pop("ranks", None)


def _case(kind: str, number: int) -> dict[str, Any]:
    draw = random.Random(f"{kind}-{number}")
    keys, args = draw.choice(_TRL_FORMS) if kind == "trl" else (FACTORY if kind == "llamafactory" else {}, {})
    args = args | _drawn(draw, _TRAINING) | _drawn(draw, _OWN[kind])
    own = {key[1:]: args.pop(key) for key in list(args) if key.startswith(":")}
    lora = {} if kind == "llamafactory" else {"lora": _drawn(draw, _LORA)}
    _avoid_known_faults(kind, own, lora.get("lora", {}), args)
    return keys | own | lora | {"depth": "standard", "args": args}


def drawn(kind: str, numbers: range) -> dict[str, dict[str, Any]]:
    return {f"{kind}-{number}": _case(kind, number) for number in numbers}
