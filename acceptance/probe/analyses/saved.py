"""Compares what the trainer saved with the tensors that it trained."""

from collections import Counter
from contextlib import suppress
from pathlib import Path

import torch

from .. import wire
from ..recorder import names
from ..tensors import digest
from ..weight_files import Stored, read_index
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


@analysis("saved")
def compare_saved(replayer: Replayer) -> wire.Saved:
    output, compute = replayer.parameters.saved_in(replayer.job.output), replayer.training.compute_dtype
    indexes = _indexes(output)
    peft = next((indexes[name] for name in _PEFT_FILES if name in indexes), {})
    others = {
        key: stored for name, index in indexes.items() if index is not peft for key, stored in index.items()
    }
    trained = {
        name: entry for name, entry in replayer.adapter.items() if entry.optimized and replayer.owns(name)
    }
    missing, misshapen, different, nameless = list(replayer.parameters.trained_base), [], [], []
    for name, entry in trained.items():
        value = replayer.final[name]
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
        compared=len(trained),
        missing=names(missing),
        misshapen=names(misshapen),
        different=names(different),
        has_config=(output / "adapter_config.json").is_file(),
    )
