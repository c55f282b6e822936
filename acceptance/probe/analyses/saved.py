"""Compares what the trainer saved with the tensors that it trained."""

import os
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import torch

from .. import wire
from ..layouts import shape_of
from ..observers.base import Base
from ..recorder import names
from ..subject.model_files import ModelFiles
from ..subject.roles import has_role
from ..subject.saved_files import Index, SavedFiles, loadable_weights
from ..tensors import digest
from ..weight_files import Stored
from .registry import analysis
from .replayer import Replayer

_MOST_FILES = 32


@dataclass
class _Findings:
    missing: list[str] = field(default_factory=list)
    misshapen: list[str] = field(default_factory=list)
    different: list[str] = field(default_factory=list)

    def note_shape(self, name: str, stored: Stored, trained: tuple[int, ...]) -> None:
        self.misshapen.append(f"{name}: saved {list(stored.shape)}, trained {list(trained)}")


def _value_digests(replayer: Replayer, name: str) -> list[str]:
    """A tensor may be saved as it is, or in the 16-bit dtype that the model computes in."""
    value = replayer.final[name]
    forms = (value, value.to(replayer.training.compute_dtype))
    return [f"{tuple(value.shape)} {digest([form.float() + 0.0])}" for form in forms]


def _stored_digest(stored: Stored) -> str | None:
    try:
        return f"{stored.shape} {digest([stored.load().float() + 0.0])}"
    except OSError:
        return None


def _compare_weights(replayer: Replayer, saved: ModelFiles, findings: _Findings) -> set[str]:
    """Compares all that the model's files have, the frozen ones too, and returns their names.

    Each rank reads its own part, in blocks.
    """
    subject = replayer.subject
    blocks = Base(subject.tensors, replayer.layout, replayer.recorder.heartbeat)
    compared = set()
    for name, tensor in subject.tensors.items():
        shape = tuple(shape_of(tensor))
        offset = replayer.layout.part(tensor)[1]
        if offset is None or subject.stored(name) is None:
            continue
        compared.add(name)
        replayer.recorder.heartbeat()
        stored = saved.find(name, shape)
        if stored is None:
            findings.missing.append(name)
        elif stored.shape != shape:
            findings.note_shape(name, stored, shape)
        elif not blocks.is_saved_as(tensor, stored, offset, replayer.training.compute_dtype):
            findings.different.append(name)
    return compared


def _compare_by_key(
    replayer: Replayer, name: str, key: str, indexes: dict[str, Index], findings: _Findings
) -> None:
    """Its loader looks in one file, and for a tensor outside the module tree, in any."""
    loaded = replayer.subject.adapters.loaded_file(indexes)
    places = [indexes[loaded]] if loaded else []
    if replayer.adapter[name].external:
        places += indexes.values()
    stored = next((index[key] for index in places if key in index), None)
    shape = tuple(replayer.final[name].shape)
    if stored is None:
        findings.missing.append(key)
    elif stored.shape != shape:
        findings.note_shape(key, stored, shape)
    elif _stored_digest(stored) not in _value_digests(replayer, name):
        findings.different.append(key)


def _compare_by_value(
    replayer: Replayer, trained: list[str], indexes: dict[str, Index], findings: _Findings
) -> None:
    """No loader is known, so each tensor must stand in some file, and no two may share one saved copy.

    A file that has a key which ends in the tensor's name must have it under that key.
    """
    shapes = {tuple(replayer.final[name].shape) for name in trained}
    wanted = set(trained)
    under_its_name: dict[str, list[Stored]] = {name: [] for name in trained}
    unnamed: Counter[str | None] = Counter()
    for key, stored in (item for index in indexes.values() for item in index.items()):
        parts = key.split(".")
        endings = (".".join(parts[start:]) for start in range(len(parts)))
        name = next((ending for ending in endings if ending in wanted), None)
        if name is not None:
            under_its_name[name].append(stored)
        elif stored.shape in shapes:
            unnamed[_stored_digest(stored)] += 1
    named = [stored for copies in under_its_name.values() for stored in copies]
    for name, copies in under_its_name.items():
        digests = _value_digests(replayer, name)
        shape = tuple(replayer.final[name].shape)
        if any(_stored_digest(stored) in digests for stored in copies):
            continue
        # A tensor outside the model has no name here, and its key may end like another's.
        if replayer.adapter[name].external and any(_stored_digest(stored) in digests for stored in named):
            continue
        elsewhere = next((found for found in digests if unnamed[found]), None)
        if elsewhere:
            unnamed[elsewhere] -= 1
        elif not copies:
            findings.missing.append(name)
        elif all(stored.shape != shape for stored in copies):
            findings.note_shape(name, copies[0], shape)
        else:
            findings.different.append(name)


def _saved_model(replayer: Replayer, folder: Path, indexes: dict[str, Index]) -> ModelFiles | None:
    """Returns what a loader of the model's own library would read, if the job is to save for one."""
    if not (replayer.subject.trains_weights and replayer.architecture.has_known_names):
        return None
    if not (replayer.job.saves_peft or (folder / "config.json").is_file()):
        return None
    return ModelFiles(folder, loadable_weights(folder, indexes))


def _final_files(replayer: Replayer, files: SavedFiles) -> dict[str, Index]:
    """A checkpoint that the gate asked for does not count, nor any beside an adapter that users will load."""
    job = replayer.job
    ignored = "checkpoint-" if job.saves_peft else f"checkpoint-{job.save_step}/"
    return {path: index for path, index in files.at_any_depth().items() if not path.startswith(ignored)}


@analysis("saved", untouched=True)
def compare_saved(replayer: Replayer) -> wire.Saved:
    subject = replayer.subject
    folder = replayer.training.saved_in
    files = SavedFiles(folder)
    indexes = files.at_the_top()
    trained = [name for name, entry in replayer.adapter.items() if entry.optimized and replayer.owns(name)]
    findings = _Findings()
    saved_model = _saved_model(replayer, folder, indexes)
    if saved_model is None:
        findings.missing += subject.trained_base
        compared = len(trained)
        uncompared = len(subject.unsampled)
    else:
        weights = _compare_weights(replayer, saved_model, findings)
        # Under other names than in the model's files, only a reload can tell.
        trained = [name for name in trained if name not in weights and has_role(name, "new-head")]
        compared = len(weights) + len(trained)
        uncompared = len({*replayer.adapter, *subject.unsampled} - weights - set(trained))
    without_key = []
    for name in trained:
        entry = replayer.adapter[name]
        if subject.adapters.is_saved_as_computed(name, list(replayer.adapter)):
            uncompared += 1
        elif entry.key and (entry.external or replayer.job.saves_peft):
            _compare_by_key(replayer, name, entry.key, indexes, findings)
        else:
            without_key.append(name)
    if without_key:
        indexes = _final_files(replayer, files)
        _compare_by_value(replayer, without_key, indexes, findings)
    with torch.no_grad():
        findings.different += subject.adapters.wrongly_merged(indexes, replayer.final, replayer.layout)
    has_config = (folder / "config.json").is_file() if subject.trains_weights else None
    output = Path(replayer.job.output)
    return wire.Saved(
        files=list(indexes)[:_MOST_FILES],
        compared=compared,
        uncompared=uncompared,
        missing=names(findings.missing),
        misshapen=names(findings.misshapen),
        different=names(findings.different),
        has_config=subject.adapters.has_saved_config(folder) if has_config is None else has_config,
        folder=None if folder == output else os.path.relpath(folder, output),
    )
