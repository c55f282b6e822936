"""The kinds of fault that random edits showed the gate to miss."""

from benchmarks.faults.fault import Fault
from benchmarks.stacks import wheels
from benchmarks.stacks.cases import FACTORY, with_trl
from benchmarks.stacks.wheels import replace

_ALONE = {"same-as": "none"}
_SWITCHED_OFF = (
    with_trl("completion", supervise="last-answer", args={"bf16": False, "packing": False}) | _ALONE
)

FAULTS = [
    Fault(
        "bf16-though-switched-off",
        "setup.effective",
        wheels.TRL,
        {"trl/trainer/base_config.py": replace("if self.bf16 is None else", "if not self.bf16 else")},
        _SWITCHED_OFF,
        only_at="smoke",
        says="mixed precision",
    ),
    Fault(
        "packs-though-switched-off",
        "setup.effective",
        wheels.TRL,
        {"trl/trainer/sft_trainer.py": replace("            if packing:\n", "            if not packing:\n")},
        _SWITCHED_OFF,
        only_at="standard",
        says="packing",
    ),
    Fault(
        "torch-is-never-seeded",
        "setup.effective",
        wheels.TRANSFORMERS,
        {"transformers/trainer_utils.py": replace("        torch.manual_seed(seed)\n", "")},
        _ALONE,
        only_at="smoke",
        says="never seeded",
    ),
    Fault(
        "adapter-is-drawn-before-the-seed",
        "setup.effective",
        wheels.LLAMAFACTORY,
        {"llamafactory/hparams/parser.py": replace("    transformers.set_seed(training_args.seed)\n", "")},
        FACTORY | _ALONE,
        environment={"requirements": wheels.LLAMAFACTORY_STACK},
        only_at="smoke",
        says="not seeded yet",
    ),
]
