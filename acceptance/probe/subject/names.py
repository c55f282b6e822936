"""A tensor's or a module's name: in the evidence, and in the model's files."""

import re

_WRAPPERS = re.compile(r"(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_ADDED_BY_PEFT = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.|$)")
_NUMBERED_BLOCK = re.compile(r"(\w+\.\d+)\.")
_EXPERT_NUMBER = re.compile(r"(?<=experts\.)\d+")

ONE_EXPERT_WEIGHT = re.compile(r"(?P<experts>.*\.experts)\.(?P<number>\d+)\.(?P<projection>\w+)\.weight")
PROJECTIONS = {
    "gate_proj": "gate",
    "w1": "gate",
    "up_proj": "up",
    "w3": "up",
    "down_proj": "down",
    "w2": "down",
}
"""What each linear layer of an expert is for."""
FUSED_PARTS = {
    "gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3")),
    "down_proj": (("down_proj",), ("w2",)),
}
"""For each tensor of fused experts: the layers that it is made of, in their order, in each spelling."""


def canonical_name(name: str) -> str:
    """Returns the name without what compiling, checkpointing and sharding put into it."""
    return _WRAPPERS.sub("", f"{name}.").removesuffix(".")


def name_in_files(name: str) -> str:
    """Returns the name that a frozen tensor or its module had before an adapter was put on the model."""
    inner = canonical_name(name).removeprefix("base_model.model.")
    return _ADDED_BY_PEFT.sub("", inner)


def layer_of(name: str) -> str:
    """Returns the numbered block that a tensor belongs to, such as `layers.3`, or else its module."""
    match = _NUMBERED_BLOCK.search(name)
    if match:
        return match[1]
    return name.rpartition(".")[0] or name


def for_any_expert(name: str) -> str:
    """Returns the name with a star in the place of an expert's number."""
    return _EXPERT_NUMBER.sub("*", name)


def layers_fused_in(name: str) -> list[str]:
    """Returns the last names of the linear layers that a tensor of fused experts stands for."""
    spellings = FUSED_PARTS.get(name.rpartition(".")[2], ())
    return [part for parts in spellings for part in parts]
