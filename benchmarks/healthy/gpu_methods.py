"""What is usual on GPUs: compiling, 16-bit ZeRO, a large full fine-tune, and a sharded 4-bit base."""

from benchmarks.healthy.stack import Stack, released
from benchmarks.stacks import wheels
from benchmarks.stacks.cases import SMOL, sharded_qlora, with_trainer, zero_in

_COMMAND = with_trainer(depth="standard") | zero_in("bf16", 2)
_COMMAND["script"] = ["deepspeed", "--num_gpus=2", *_COMMAND["script"]]
_COMMAND["offers"] = ["model", "data", "peft", "shuffle", "chat"]
_LARGE = {"model": SMOL, "trains": "all", "ranks": 2, "depth": "standard", "rows": 4}
_LARGE["args"] = {"learning_rate": 2e-5, "num_train_epochs": 2}
STACKS = {
    "compiled": Stack(
        released(wheels.PEFT),
        wheels.TRAINER_STACK,
        {"trainer": {"depth": "standard", "lora": {"lora_dropout": 0.05}, "args": {"torch_compile": True}}},
    ),
    "zero-in-16-bits": Stack(
        released(wheels.ACCELERATE),
        wheels.ZERO_STACK,
        {
            "fp16-smoke": zero_in("fp16", 1) | {"depth": "smoke"},
            "fp16": zero_in("fp16", 3),
            "command": _COMMAND,
        },
    ),
    "sampled-weights": Stack(released(wheels.TRANSFORMERS), wheels.TRAINER_STACK, {"ddp": _LARGE}),
    "sharded-qlora": Stack(
        released(wheels.PEFT), [*wheels.TRAINER_STACK, wheels.BITSANDBYTES], {"qlora": sharded_qlora()}
    ),
}
