"""What is trained on top of the model. This class describes tensors that no known library has added."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch

from .. import wire
from ..reference.recording import Adapter
from ..tensors import Tensors
from .architecture import Architecture
from .saved_files import Index

if TYPE_CHECKING:
    from ..layouts import Layout

NamedModules = list[tuple[str, torch.nn.Module]]
"""With their canonical names."""


class Start(NamedTuple):
    """What an adapter adds to a weight before training: left @ right."""

    left: torch.Tensor
    right: torch.Tensor
    rewrites: bool
    """Whether the initialisation is meant to take that out of the weight."""
    bits: int | None
    """Set if the rest of the weight is quantised."""


class Mapping(NamedTuple):
    """What a library needs to tell the reference how trained tensors change the weights."""

    adapter: Adapter
    """To be added to."""
    names: dict[int, str]
    """Of each trained tensor, by its id."""
    initial: Tensors
    external: set[str]
    layout: "Layout"
    sampled_rows: Callable[[str, torch.Tensor], torch.Tensor]
    """Cuts a tensor of a module down to the tokens that the reference uses."""


class Adapters:
    kind: str | None = None
    """The library's name for the method."""
    initialisation: str | None = None
    """The one that the adapter's config names, in lower case."""
    has_config = False
    adds_tokens = False
    """Whether it puts virtual tokens before the text."""

    def __init__(self, architecture: Architecture, modules: NamedModules) -> None:
        self.architecture = architecture
        self.modules = modules

    @staticmethod
    def is_model(module: torch.nn.Module) -> bool:
        """Tells whether the module is this library's wrapper of a model."""
        return False

    @staticmethod
    def is_in(model: torch.nn.Module) -> bool:
        return False

    # Its tensors.

    def is_inactive(self, name: str) -> bool:
        """Tells whether a tensor belongs to an adapter that is loaded, and active in no layer."""
        return False

    def trains_bias(self, name: str) -> bool:
        return False

    def packed_experts(self, name: str) -> tuple[int, bool]:
        """Returns how many experts share a matrix, or 0, and whether its last axis interleaves them."""
        return 0, False

    def module_of(self, name: str) -> str:
        """Returns a name that a tensor shares with the other factors of its adapter."""
        return name.removesuffix(".weight").removesuffix(".bias").rpartition(".")[0]

    def lora(self) -> wire.Lora | None:
        return None

    def lora_layers(self) -> list[wire.Adapted]:
        return []

    def is_adapted(self, module: torch.nn.Module) -> bool:
        return False

    def is_copied(self, module: torch.nn.Module) -> bool:
        """Tells whether a copy of the module is trained whole."""
        return False

    def original(self, module: torch.nn.Module) -> torch.nn.Module:
        return module

    def start_of(self, weight: str, initial: Tensors) -> Start | None:
        return None

    def own_start(self) -> str | None:
        """Returns the initialisation, if it is meant to change the logits before training."""
        return None

    def trained_tokens(self) -> list[int]:
        """Returns the tokens whose rows of the embedding are trained by themselves."""
        return []

    def map_module(self, name: str, module: torch.nn.Module, mapping: Mapping) -> None:
        """Adds how the module's trained tensors change its weight."""

    def copied_weight(self, module: str, key: str) -> str | None:
        """Returns the weight that a trained tensor stands in for, if its module is a copy."""
        return None

    # What it saves.

    def saved_in(self, output: Path) -> Path:
        return output

    def saved_key(self, name: str) -> str | None:
        """Returns the key under which the library's loader looks for a tensor."""
        return None

    def is_saved_as_computed(self, name: str, names: list[str]) -> bool:
        """Tells whether the library saves what a tensor computes, so that only a reload can judge it."""
        return False

    def loaded_file(self, indexes: dict[str, Index]) -> str | None:
        return None

    def has_saved_config(self, folder: Path) -> bool:
        return (folder / "adapter_config.json").is_file()

    def wrongly_merged(self, indexes: dict[str, Index], final: Tensors, layout: "Layout") -> Iterator[str]:
        """Yields each weight of a merged model, saved beside the adapter, that is not what was trained."""
        yield from ()
