"""A pretrained model's files: its config, and its tensors by the names that they have in memory."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from ..weight_files import Stored, joined, read_index
from .names import FUSED_PARTS, name_in_files

_EXPERT_COUNT = re.compile(r'"(?:moe_)?(?:num|n)_(?:local_|routed_)?experts":\s*(\d+)')
_TELLING_ELEMENTS = 16


def config_text(folder: str | Path) -> str:
    return Path(folder, "config.json").read_text(encoding="utf-8")


def expert_count(folder: str | Path) -> int:
    """Returns the number of routed experts in a layer, or 0 if the config does not state it."""
    return max(map(int, _EXPERT_COUNT.findall(config_text(folder))), default=0)


def may_have_idle_parts(folder: str | Path) -> bool:
    """Tells whether a trained tensor may get no gradient in a step, which DDP refuses unless it is told."""
    text = config_text(folder)
    return any(word in text for word in ("experts", "vision_config", "audio_config"))


def _spellings(name: str) -> tuple[str, ...]:
    """Returns the keys under which transformers' checkpoints may hold a tensor."""
    return (
        name,
        name.partition(".")[2],  # Some leave out the backbone's prefix.
        name.replace(".mlp.", ".block_sparse_moe."),
        # Those that also take images or sound hold the language model one level down.
        name.replace("model.language_model.", "language_model.model.", 1),
        name.replace("model.language_model.", "language_model.model.model.", 1),  # As saved under ZeRO-3.
        name.replace("model.", "model.language_model.", 1),
        f"language_model.{name}",
        # Before version 5, a tower of CLIP or SigLIP had a further level.
        name.replace("vision_tower.", "vision_tower.vision_model.", 1),
        name.replace("model.vision_tower.", "vision_tower.vision_model.", 1),
        name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta"),
    )


class ModelFiles:
    def __init__(self, folder: Path, stored: dict[str, Stored] | None = None) -> None:
        self._folder = folder
        if stored is None:
            paths: Iterable[Path] = sorted(folder.glob("*.safetensors")) or folder.glob("pytorch_model*.bin")
            stored = {key: tensor for path in paths for key, tensor in read_index(path).items()}
        self._stored = stored
        self._renamed: dict[str, Stored] = {}
        self._prefers_renamed = True

    @cached_property
    def config(self) -> dict[str, Any]:
        return dict(json.loads(config_text(self._folder)))

    @property
    def elements(self) -> int:
        return sum(stored.numel for stored in self._stored.values())

    @property
    def ties(self) -> bool:
        """Unless the config denies it, a head that the files lack is the embedding."""
        return self.config.get("tie_word_embeddings") is not False

    def rename(self, new_name: Callable[[str], str], *, preferred: bool) -> None:
        """Lets each tensor also be found under a new name, which goes first if it is `preferred`."""
        self._renamed = {new_name(key): stored for key, stored in self._stored.items()}
        self._prefers_renamed = preferred

    def lookup(self, name: str) -> Stored | None:
        indexes = (self._renamed, self._stored) if self._prefers_renamed else (self._stored, self._renamed)
        for index in indexes:
            for key in _spellings(name):
                if key in index:
                    return index[key]
        return None

    def holds(self, module: str) -> bool:
        return any(self.lookup(f"{module}.{kind}") for kind in ("weight", "weight_packed", "qweight"))

    def parts_of(self, fused: str, expert: int) -> list[str] | None:
        """Returns the modules whose weights make one expert's slice of a fused tensor, in their order."""
        module, _, last = fused.rpartition(".")
        for spelling in FUSED_PARTS.get(last, ()):
            parts = [f"{module}.{expert}.{part}" for part in spelling]
            if all(map(self.holds, parts)):
                return parts
        return None

    def find(self, name: str, shape: tuple[int, ...]) -> Stored | None:
        """Returns what is stored for a canonical name, if it is stored as floating point."""
        # Under prompt learning, peft's `base_model` is the model itself, and its `model` the backbone.
        for key in dict.fromkeys([name_in_files(name), name_in_files(name.removeprefix("base_model."))]):
            stored = self.lookup(key)
            if stored is None and len(shape) == 3:
                stored = self._fused(key, experts=shape[0])
            if stored and not stored.coded:
                return stored
        return None

    def _fused(self, key: str, experts: int) -> Stored | None:
        """transformers 5 fuses the experts' weights as it loads them."""
        parts = []
        for expert in range(experts):
            for module in self.parts_of(key, expert) or [""]:
                stored = self.lookup(f"{module}.weight") if module else None
                if stored is None or stored.coded:
                    return None
                parts.append(stored)
        if not parts:
            return None
        rows, columns = parts[0].shape[:2]
        return joined(parts, (experts, rows * len(parts) // experts, columns))

    @cached_property
    def _by_shape(self) -> dict[tuple[int, ...], list[Stored]]:
        by_shape = defaultdict(list)
        for stored in self._stored.values():
            if not stored.coded:
                by_shape[stored.shape].append(stored)
        return by_shape

    def find_by_value(self, shape: tuple[int, ...], part: torch.Tensor, offset: int) -> Stored | None:
        """Returns the stored tensor of that shape which, from `offset` on, begins as `part` does."""
        start = part.reshape(-1)[:_TELLING_ELEMENTS].cpu()
        for stored in self._by_shape.get(shape, ()):
            if torch.equal(stored.read(offset, offset + len(start)).to(start.dtype), start):
                return stored
        return None
