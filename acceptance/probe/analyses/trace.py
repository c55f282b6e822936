"""Completes the trace of the steps with sketches of what the trainer saved."""

from .. import wire
from ..sketches import Sketches, units_of
from ..subject.saved_files import Index, SavedFiles
from .registry import analysis
from .replayer import Replayer

_MOST_ELEMENTS = 2**26
"""Of all saved tensors together. Beyond it, each gives its first elements."""


def _saved_tensors(files: SavedFiles) -> Index:
    """By key, whichever file has it. The folder's top counts alone, if it has any."""
    indexes = files.at_the_top() or {
        path: index for path, index in files.at_any_depth().items() if "checkpoint-" not in path
    }
    return {key: stored for index in indexes.values() for key, stored in index.items()}


def _sketch_saved(replayer: Replayer) -> dict[str, list[float]]:
    tensors = _saved_tensors(SavedFiles(replayer.training.saved_in))
    sketches = Sketches(units_of(tensors))
    fits = sum(stored.numel for stored in tensors.values()) <= _MOST_ELEMENTS
    for key, stored in tensors.items():
        count = stored.numel if fits else min(stored.numel, _MOST_ELEMENTS // len(tensors))
        try:
            values = stored.read(0, count)
        except OSError:
            continue  # Its file is cut short, and it counts as zeros.
        sketches.add(key, values.nan_to_num(posinf=0, neginf=0))
        replayer.recorder.heartbeat()
    return sketches.by_unit()


@analysis("trace", untouched=True)
def complete_trace(replayer: Replayer) -> wire.Trace:
    trace = replayer.training.history.tracer.facts
    if replayer.job.rank == 0:
        trace.saved = _sketch_saved(replayer)
    return trace
