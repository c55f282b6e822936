"""Healthy runs of other loops than transformers' Trainer, and of other models than its causal ones."""

from benchmarks.healthy.stack import Stack, released
from benchmarks.stacks import wheels
from benchmarks.stacks.cases import (
    with_head,
    with_lightning,
    with_litgpt,
    with_sentence_transformers,
    with_small_gpt,
)

T5 = "google-t5/t5-small"
DISTILBERT = "distilbert/distilbert-base-uncased"
SEQUENCES = {"head": "sequence-classification"}
TOKENS = {"head": "token-classification"}
_STANDARD = {"depth": "standard"}
_WITH_LABELS = {"offers": ["model", "data", "peft", "labels"]}

STACKS = {
    "lightning": Stack(
        released(wheels.LIGHTNING),
        wheels.TRAINER_STACK,
        {
            "trainer": with_lightning("trainer"),
            "trainer-2": with_lightning("trainer", ranks=2, model="tiny:qwen3", **_STANDARD),
            "checkpoint-2": with_lightning("forward", ranks=2, **_STANDARD),
            "fabric": with_lightning("fabric", args={"bf16": True}, **_STANDARD),
            "fabric-2": with_lightning("fabric", ranks=2, **_STANDARD),
        },
    ),
    "litgpt": Stack(released(wheels.LITGPT), wheels.LITGPT_STACK, {"lora": with_litgpt()}),
    "any-module": Stack(
        wheels.small_gpt,
        wheels.TRAINER_STACK,
        {
            "logits": with_small_gpt("logits", "torch"),
            "hidden": with_small_gpt("hidden", "distributed"),
            "loss": with_small_gpt("loss", "safetensors"),
            "lbfgs": with_small_gpt("logits", "module", "lbfgs"),
        },
    ),
    "heads": Stack(
        released(wheels.PEFT),
        wheels.TRAINER_STACK,
        {
            "t5": {"model": "tiny:t5"},
            "bart-2": {"model": "tiny:bart", "head": "seq2seq", "ranks": 2, "args": {"bf16": True}}
            | _STANDARD,
            "bert": {"model": "tiny:bert", "args": {"eval_strategy": "epoch"}} | SEQUENCES,
            "roberta-2": {"model": "tiny:roberta", "lora": {"task_type": "TOKEN_CLS"}, "ranks": 2}
            | _STANDARD,
            "llama": {"model": "tiny:llama", "trains": "all"} | SEQUENCES | _STANDARD,
            "t5-small": {"model": T5, "lora": {"task_type": "SEQ_2_SEQ_LM"}} | _STANDARD,
            "distilbert": {"model": DISTILBERT, "lora": {"task_type": "SEQ_CLS"}} | _STANDARD,
        },
    ),
    "heads-by-script": Stack(
        released(wheels.PEFT),
        wheels.TRAINER_STACK,
        {
            "t5-2": with_head("seq2seq", "tiny:t5", ranks=2, **_STANDARD),
            "sequences": with_head("sequences", "tiny:bert", objective="custom", **_STANDARD),
            "tokens": with_head("tokens", "tiny:bert", **TOKENS, **_WITH_LABELS, **_STANDARD),
        },
    ),
    "sentence-transformers": Stack(
        released(wheels.SENTENCE_TRANSFORMERS),
        [*wheels.TRAINER_STACK, "datasets"],
        {"minilm": with_sentence_transformers()},
    ),
}
