"""Faults that show only under what is usual on GPUs: compiling, 16-bit ZeRO, and a sharded 4-bit base."""

from benchmarks.faults.fault import Fault, around
from benchmarks.stacks import wheels
from benchmarks.stacks.cases import sharded_qlora, with_compile, zero_in
from benchmarks.stacks.wheels import replace

_ALONE = {"same-as": "none"}
_ADAPTER = "lora_B(lora_A(dropout(x))) * scaling"
_COMPILED = "torch.compiler.is_compiling()"
_WITH_ZERO = {"requirements": [pin for pin in wheels.ZERO_STACK if pin != wheels.TRANSFORMERS]}


def _when_compiled(name: str, wrong: str, case: dict) -> Fault:
    edit = replace(f"result + {_ADAPTER}", f"result + ({wrong} if {_COMPILED} else {_ADAPTER})")
    edits = {"peft/tuners/lora/layer.py": edit}
    return Fault(name, "grad.replay", wheels.PEFT, edits, case | _ALONE, only_at="standard")


def _in_the_masters(name: str, dtype: str, change: str) -> Fault:
    body = (
        "for part in self.model_wrapped.optimizer.single_partition_of_fp32_groups:\n"
        f"    part.data.copy_({change})\n"
        "return original(*args, **kwargs)"
    )
    edits = {"transformers/trainer.py": around("Trainer._maybe_log_save_evaluate", body)}
    case = zero_in(dtype, 2) | _ALONE
    return Fault(name, "adapter.moved", wheels.TRANSFORMERS, edits, case, _WITH_ZERO, only_at="standard")


FAULTS = [
    _when_compiled(
        "compiled-adapter-cuts-the-gradient",
        "lora_B(lora_A(dropout(x.detach()))) * scaling",
        with_compile("model"),
    ),
    _when_compiled(
        "compiled-adapter-has-no-dropout", "lora_B(lora_A(x)) * scaling", with_compile("in-place", 0.1)
    ),
    _when_compiled(
        "compiled-function-forgets-alpha", "lora_B(lora_A(dropout(x)))", with_compile("functions", 0.1)
    ),
    _in_the_masters("masters-rounded-to-fp16", "fp16", "part.data.half()"),
    Fault(
        "sharded-4-bit-layer-forgets-alpha",
        "model.layers",
        wheels.PEFT,
        {"peft/tuners/lora/bnb.py": replace(f"output = {_ADAPTER}", "output = lora_B(lora_A(dropout(x)))")},
        sharded_qlora() | _ALONE,
        {"requirements": [pin for pin in (*wheels.TRAINER_STACK, wheels.BITSANDBYTES) if pin != wheels.PEFT]},
        only_at="standard",
    ),
]
