"""Reads slices of saved tensors without loading, or mapping, the files."""

import json
import math
import re
import struct
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, reduce
from pathlib import Path

import torch

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
}
_CODES = {
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I64": torch.int64,
    "I32": torch.int32,
    "I8": torch.int8,
    "U8": torch.uint8,
}
# transformers 5 fuses experts as it loads them. For each fused name: the parts, in their order.
_FUSED = {
    "gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3")),
    "down_proj": (("down_proj",), ("w2",)),
}


@dataclass(frozen=True)
class Stored:
    shape: tuple[int, ...]
    read: Callable[[int, int], torch.Tensor]
    """The elements from a start to a stop, flat."""
    coded: bool = False
    """Whether it holds integers or 8-bit floats, which mean nothing without their scales."""

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Stored":
        return cls(tuple(tensor.shape), partial(_slice, tensor), tensor.dtype not in _DTYPES.values())

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def load(self) -> torch.Tensor:
        return self.read(0, self.numel).reshape(self.shape)

    def row(self, index: int) -> torch.Tensor:
        size = self.numel // self.shape[0]
        return self.read(index * size, (index + 1) * size).reshape(self.shape[1:])


def read_elements(path: Path, offset: int, dtype: torch.dtype, start: int, stop: int) -> torch.Tensor:
    if stop <= start:
        return torch.empty(0, dtype=dtype)
    buffer = bytearray((stop - start) * dtype.itemsize)
    with path.open("rb") as file:
        file.seek(offset + start * dtype.itemsize)
        if file.readinto(buffer) != len(buffer):
            raise OSError(f"{path.name} is cut short")
    return torch.frombuffer(buffer, dtype=dtype)


def _slice(tensor: torch.Tensor, start: int, stop: int) -> torch.Tensor:
    return tensor.reshape(-1)[start:stop]


def read_index(path: Path) -> dict[str, Stored]:
    """The tensors of one file, by key."""
    if path.suffix != ".safetensors":
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        return {str(key): Stored.of(value) for key, value in state.items() if isinstance(value, torch.Tensor)}
    with path.open("rb") as file:
        (length,) = struct.unpack("<Q", file.read(8))
        header = json.loads(file.read(min(length, path.stat().st_size)))
    known = _DTYPES | _CODES
    return {
        key: Stored(
            tuple(entry["shape"]),
            partial(read_elements, path, 8 + length + entry["data_offsets"][0], known[entry["dtype"]]),
            entry["dtype"] in _CODES,
        )
        for key, entry in header.items()
        if key != "__metadata__" and entry["dtype"] in known
    }


def _read_joined(parts: list[Stored], start: int, stop: int) -> torch.Tensor:
    pieces, offset = [], 0
    for part in parts:
        if start < offset + part.numel and offset < stop:
            pieces.append(part.read(max(start - offset, 0), min(stop - offset, part.numel)))
        offset += part.numel
    return torch.cat(pieces)


def base_name(name: str) -> str:
    """A frozen tensor's name without what peft adds to it."""
    inner = name.removeprefix("base_model.model.")
    return re.sub(r"\.(base_layer|original_module|token_adapter)(?=\.|$)", "", inner)


class ModelFiles:
    """A pretrained model's tensors, found by the names that they have in memory."""

    def __init__(self, folder: Path, stored: dict[str, Stored] | None = None) -> None:
        files: Iterable[Path] = sorted(folder.glob("*.safetensors")) or folder.glob("pytorch_model*.bin")
        found = ((key, one) for path in files for key, one in read_index(path).items())
        self._folder, self._stored = folder, dict(found) if stored is None else stored
        self._renamed: dict[str, Stored] = {}
        self.trusts_renaming = True
        """Whether a name that the renaming gives goes before the same name in the files."""

    @property
    def elements(self) -> int:
        return sum(stored.numel for stored in self._stored.values())

    @property
    def ties(self) -> bool:
        """Unless the config denies it, a head that the files lack is the embedding."""
        return json.loads((self._folder / "config.json").read_bytes()).get("tie_word_embeddings") is not False

    def rename_for(self, model: torch.nn.Module) -> None:
        """Lets each tensor be found under the name that transformers gives it in this model."""
        with suppress(ImportError):  # Before version 5, names in memory were those of the files.
            from transformers.conversion_mapping import get_model_conversion_mapping
            from transformers.core_model_loading import WeightRenaming

            rules = [rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightRenaming)]
            self._renamed = {
                reduce(lambda name, rule: rule.rename_source_key(name)[0], rules, key): stored
                for key, stored in self._stored.items()
            }

    def lookup(self, name: str) -> Stored | None:
        keys = (
            name,
            name.partition(".")[2],  # Some checkpoints leave out the backbone's prefix.
            name.replace(".mlp.", ".block_sparse_moe."),
            # Those that also take images or sound hold the language model one level down.
            name.replace("model.language_model.", "language_model.model.", 1),
            name.replace("model.", "model.language_model.", 1),
            f"language_model.{name}",
        )
        order = (self._renamed, self._stored) if self.trusts_renaming else (self._stored, self._renamed)
        return next((found[key] for found in order for key in keys if key in found), None)

    def holds(self, module: str) -> bool:
        return any(self.lookup(f"{module}.{kind}") for kind in ("weight", "weight_packed", "qweight"))

    def parts_of(self, fused: str, expert: int) -> list[str] | None:
        """The modules whose weights make one expert's slice of a fused tensor, in their order."""
        module, _, last = fused.rpartition(".")
        choices = ([f"{module}.{expert}.{part}" for part in parts] for parts in _FUSED.get(last, ()))
        return next((parts for parts in choices if all(map(self.holds, parts))), None)

    def find(self, name: str, shape: tuple[int, ...]) -> Stored | None:
        """Only what is stored as plain floating point."""
        # Under prompt learning, peft's `base_model` is the model itself, and its `model` the backbone.
        keys = (base_name(name), base_name(name.removeprefix("base_model.")))
        return next(filter(None, (self._find(key, shape) for key in dict.fromkeys(keys))), None)

    def _find(self, key: str, shape: tuple[int, ...]) -> Stored | None:
        if stored := self.lookup(key):
            return None if stored.coded else stored
        experts = [self.parts_of(key, expert) for expert in range(shape[0])] if len(shape) == 3 else [None]
        found = [self.find(f"{part}.weight", ()) for parts in experts for part in parts or ()]
        plain = [stored for stored in found if stored]
        if not (all(experts) and plain and all(found)):
            return None
        joined = (shape[0], plain[0].shape[0] * len(plain) // shape[0], plain[0].shape[1])
        return Stored(joined, partial(_read_joined, plain))


def files_of(model: torch.nn.Module, folder: Path) -> ModelFiles:
    """The candidate's rules of renaming may be wrong, so they are followed only where most names differ."""
    files = ModelFiles(folder)
    plain = next((one for one in model.modules() if hasattr(type(one), "base_model_prefix")), None)
    if plain is None:
        return files
    found = [
        bool(files.lookup(base_name(name))) for name, _ in plain.named_parameters() if "lora_" not in name
    ]
    if 2 * sum(found) < len(found):
        files.trusts_renaming = not any(found)
        files.rename_for(plain)
    return files
