"""The layers launch: compares what the ranks recorded with the reference's embedding, layers and head."""

from pathlib import Path
from typing import Any, cast

import torch

from .. import wire
from ..blame import own_work
from ..job import Job
from ..recorder import Recorder, names
from ..tensors import dtype_name
from .by_layer import ByLayer
from .comparison import Comparison
from .models import imported_trainers
from .recording import recording_file
from .tower import Tower
from .weights import Files
from .whole import Whole


@own_work
def compare_layers(job: Job, recorder: Recorder) -> wire.Layers:
    recorder.heartbeat("rebuilding layers")
    paths = [recording_file(job.kept, rank) for rank in range(job.trained_ranks)]
    recordings = [torch.load(path, weights_only=False) for path in paths]
    files = Files(Path(job.model))
    comparison: Comparison
    if recordings[0].is_whole:
        comparison = Whole(files, recordings, recorder.heartbeat, job)
    else:
        comparison = ByLayer(files, recordings, recorder.heartbeat)
    return wire.Layers(
        parts=list(comparison.facts(Tower(comparison, job).compare)),
        disorder=comparison.disorder,
        source="formulas" if comparison.by_formulas else "model code",
        dtype=cast(Any, dtype_name(recordings[0].dtype)),
        uncovered=names(recordings[0].uncovered),
        depth=recordings[0].depth,
        trainer_modules=imported_trainers(),
    )
