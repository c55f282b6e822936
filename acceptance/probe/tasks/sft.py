"""Cross-entropy on the supervised tokens."""

from functools import partial

import torch

from ..encoding import IGNORED
from ..observers.batches import Batch
from . import Task


class Sft(Task):
    default_objective = "token-mean"

    def units(self, batch: Batch) -> int:
        return int((batch.targets != IGNORED).sum())

    def summed(self, batch: Batch) -> tuple[float, torch.Tensor]:
        return self.replayer.head.cross_entropy(partial(self.replayer.logits, batch), batch.targets)

    def weights(self, batches: list[Batch]) -> dict[str, list[float]]:
        counts = [self.units(batch) for batch in batches]
        total, ranks = self.replayer.peers.total(sum(counts)), self.replayer.job.world_size
        return {
            "token-mean": [1 / max(total, 1)] * len(counts),
            "rank-mean": [1 / (max(sum(counts), 1) * ranks)] * len(counts),
            "batch-mean": [1 / (max(count, 1) * len(counts) * ranks) for count in counts],
        }


TASK = Sft
