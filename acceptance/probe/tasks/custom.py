"""For an objective that is not known. Any loss on the tokens shows whether a tensor reaches the logits."""

import torch

from ..encoding import IGNORED
from ..observers.batches import Batch
from .sft import CrossEntropy


class Custom(CrossEntropy):
    def targets(self, batch: Batch) -> torch.Tensor:
        if batch.labels is not None and batch.labels.shape == batch.ids.shape:
            return batch.targets
        ids = batch.ids if batch.mask is None else batch.ids.masked_fill(batch.mask == 0, IGNORED)
        return torch.nn.functional.pad(ids[:, 1:], (0, 1), value=IGNORED)


TASK = Custom
