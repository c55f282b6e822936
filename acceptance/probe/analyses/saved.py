"""Compares what the trainer saved with the tensors that it trained."""

import json
import os
from collections import Counter
from contextlib import suppress
from pathlib import Path

import torch

from .. import wire
from ..observers.base import Base
from ..recorder import names
from ..tensors import digest, plain_name, shape_of
from ..weight_files import ModelFiles, Stored, read_index
from .registry import analysis
from .replayer import Replayer

_PEFT_FILES = ("adapter_model.safetensors", "adapter_model.bin")


def _indexes(output: Path) -> dict[str, dict[str, Stored]]:
    indexes = {}
    for path in sorted(output.iterdir()):
        if path.suffix in (".safetensors", ".bin", ".pt", ".pth") and path.is_file():
            # A file that cannot be read, or holds something else, holds no adapter tensor.
            with suppress(Exception):
                indexes[path.name] = {key: one for key, one in read_index(path).items() if not one.coded}
    return indexes


def _forms(value: torch.Tensor, compute: torch.dtype) -> list[torch.Tensor]:
    """A tensor may be saved as it is, or in the 16-bit dtype that the model computes in."""
    return [value.float(), value.to(compute).float()]


def _load(stored: Stored) -> torch.Tensor | None:
    try:
        return stored.load().float()
    except OSError:
        return None


def _is_head(name: str) -> bool:
    return name.startswith(("v_head.", "score."))


def _is_computed(replayer: Replayer) -> bool:
    """With an encoder for its prompt, peft saves what that gives, and a reload must tell."""
    return sum("prompt_encoder" in name for name in replayer.adapter) > 1


def _loadable(output: Path, indexes: dict[str, dict[str, Stored]]) -> dict[str, Stored]:
    """Of several shards, only what their index leads to."""
    listing = next(output.glob("*model.*.index.json"), None)
    if listing is None or "model.safetensors" in indexes:
        lost = (name for name in indexes if "-of-0" not in name)
        return {key: stored for name in lost for key, stored in indexes[name].items()}
    with suppress(ValueError, KeyError, AttributeError):
        places = json.loads(listing.read_bytes())["weight_map"].items()
        return {key: indexes[name][key] for key, name in places if key in indexes.get(name, ())}
    return {}


def _of_weights(
    replayer: Replayer, output: Path, indexes: dict[str, dict[str, Stored]]
) -> tuple[list[str], list[str], list[str], set[str]]:
    """The frozen ones too. Each rank reads its own part, in blocks."""
    saved, tensors = (
        ModelFiles(output, _loadable(output, indexes)),
        dict(replayer.parameters.model.named_parameters()),
    )
    missing, misshapen, different, judged = [], [], [], set()
    blocks = Base(tensors, replayer.layout, replayer.recorder.beat)
    for name, tensor in ((plain_name(name), tensor) for name, tensor in tensors.items()):
        shape, offset = tuple(shape_of(tensor)), replayer.layout.part(tensor)[1]
        if offset is None or not replayer.training.files.find(name, shape):
            continue
        judged.add(name)
        replayer.recorder.beat()
        if (stored := saved.find(name, shape)) is None:
            missing.append(name)
        elif stored.shape != shape:
            misshapen.append(f"{name}: saved {list(stored.shape)}, trained {list(shape)}")
        elif not blocks.is_saved_as(tensor, stored, offset, replayer.training.compute_dtype):
            different.append(name)
    return missing, misshapen, different, judged


@analysis("saved")
def compare_saved(replayer: Replayer) -> wire.Saved:
    output, compute = replayer.training.saved_in, replayer.training.compute_dtype
    indexes, top = _indexes(output), Path(replayer.job.output)
    peft = next((indexes[name] for name in _PEFT_FILES if name in indexes), {})
    others = {
        key: stored for name, index in indexes.items() if index is not peft for key, stored in index.items()
    }
    trained = {
        name: entry for name, entry in replayer.adapter.items() if entry.optimized and replayer.owns(name)
    }
    missing, misshapen, different, nameless = (
        list(replayer.parameters.trained_base),
        list[str](),
        list[str](),
        [],
    )
    weights, compared = replayer.parameters.trains_weights, len(trained)
    uncompared = 0
    if weights:
        missing, misshapen, different, judged = _of_weights(replayer, output, indexes)
        # Under other names than in the model's files, only a reload can tell.
        trained = {name: entry for name, entry in trained.items() if name not in judged and _is_head(name)}
        compared = len(judged) + len(trained)
        uncompared = len({*replayer.adapter, *replayer.parameters.unsampled} - judged - trained.keys())
    for name, entry in trained.items():
        value = replayer.final[name]
        if "prompt_encoder" in name and _is_computed(replayer):
            uncompared += 1
            continue
        if entry.key is None or not (entry.external or replayer.job.saves_peft):
            nameless.append(name)
        elif (stored := peft.get(entry.key) or (others.get(entry.key) if entry.external else None)) is None:
            missing.append(entry.key)
        elif stored.shape != tuple(value.shape):
            misshapen.append(f"{entry.key}: saved {list(stored.shape)}, trained {list(value.shape)}")
        elif (found := _load(stored)) is None or not any(map(found.equal, _forms(value, compute))):
            different.append(entry.key)
    # A tensor with no known key must stand in some file, and no two may share one saved copy.
    shapes = {tuple(replayer.final[name].shape) for name in nameless}
    pool = Counter(
        (stored.shape, digest([found]))
        for index in indexes.values()
        for stored in index.values()
        if stored.shape in shapes and (found := _load(stored)) is not None
    )
    for name in nameless:
        forms = [(tuple(form.shape), digest([form])) for form in _forms(replayer.final[name], compute)]
        if match := next((form for form in forms if pool[form]), None):
            pool[match] -= 1
        else:
            missing.append(name)
    return wire.Saved(
        files=[name for name, index in indexes.items() if index][:32],
        compared=compared,
        uncompared=uncompared,
        missing=names(missing),
        misshapen=names(misshapen),
        different=names(different),
        has_config=(output / ("config.json" if weights else "adapter_config.json")).is_file(),
        folder=None if output == top else os.path.relpath(output, top),
    )
