"""Faults in packing that splits documents over sequences."""

from benchmarks.faults.fault import Fault, after
from benchmarks.stacks.cases import pretraining, split_by_trl
from benchmarks.stacks.wheels import LLAMAFACTORY, LLAMAFACTORY_STACK, TRL, replace

_PRETRAIN = "llamafactory/data/processor/pretrain.py"
_BLOCKS = "for i in range(0, total_length, block_size)"


def _in_factory(name, says, edit, check="data.coverage", file=_PRETRAIN, **keys):
    environment = {"requirements": LLAMAFACTORY_STACK}
    case = pretraining(**keys)
    return Fault(name, check, LLAMAFACTORY, {file: edit}, case, environment, only_at="standard", says=says)


FAULTS = [
    _in_factory(
        "documents-lack-their-end-token",
        "no end token",
        replace('messages[0]["content"] + eos_token', 'messages[0]["content"]'),
    ),
    _in_factory(
        "a-token-is-lost-between-blocks",
        "within a document are left out",
        replace(_BLOCKS, "for i in range(0, total_length - block_size, block_size + 1)"),
    ),
    _in_factory(
        "blocks-overlap",
        "once too often",
        replace(_BLOCKS, "for i in range(0, total_length - block_size, block_size - 4)"),
    ),
    _in_factory(
        "the-last-blocks-are-dropped",
        "more than a remainder",
        replace("(total_length // block_size) * block_size", "(total_length // block_size - 2) * block_size"),
        ranks=2,
    ),
    _in_factory(
        "a-blocks-halves-change-places",
        "not pieces of the data's documents",
        replace(
            "t[i : i + block_size]", "t[i + block_size // 2 : i + block_size] + t[i : i + block_size // 2]"
        ),
    ),
    _in_factory(
        "documents-ends-are-not-learnt",
        "not supervised",
        replace("    # Initialize our Trainer", "    tokenizer.pad_token = tokenizer.eos_token"),
        "data.labels",
        "llamafactory/train/pt/workflow.py",
    ),
    Fault(
        "long-documents-lose-their-tails",
        "data.coverage",
        TRL,
        {
            "trl/data_utils.py": after(
                "pack_dataset",
                "result = original(args[0], args[1], 'bfd', *args[3:], **kwargs)",
            )
        },
        split_by_trl("bfd_split") | {"same-as": "none"},
        only_at="standard",
        says="left out",
    ),
]
