"""Packing that splits documents over sequences."""

from benchmarks.healthy.stack import Stack, released
from benchmarks.stacks import rows, wheels
from benchmarks.stacks.cases import pretraining, split_by_trl, with_trl

STANDARD = {"depth": "standard"}

STACKS = {
    "pretraining-factory": Stack(
        released(wheels.LLAMAFACTORY),
        wheels.LLAMAFACTORY_STACK,
        {
            "two-ranks": pretraining(ranks=2),
            "start-token": pretraining(model="tiny:llama+start-token", **STANDARD),
            "own-rows": pretraining(data=rows.TEXT, args={"cutoff_len": 32}, **STANDARD),
            "part-of-an-epoch": pretraining(args={"max_steps": 4}, **STANDARD),
            "workers": pretraining(args={"preprocessing_num_workers": 2, "val_size": 0.2}, **STANDARD),
            "unpacked": pretraining(args={"packing": False, "cutoff_len": 512}, **STANDARD),
        },
    ),
    "pretraining-trl": Stack(
        released(wheels.TRL),
        wheels.TRAINER_STACK,
        {
            "wrapped": split_by_trl("wrapped", ranks=2),
            "best-fit": split_by_trl("bfd_split", **STANDARD),
            "dialogues": with_trl(
                "messages",
                supervise="all",
                args={"packing": True, "packing_strategy": "wrapped", "max_length": 48},
                **STANDARD,
            ),
        },
    ),
}
