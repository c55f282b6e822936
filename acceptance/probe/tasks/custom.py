"""For an objective that is not known. Any loss on the tokens shows whether a tensor reaches the logits."""

import torch

from ..encoding import IGNORED
from ..subject.batch import Batch
from .sft import CrossEntropy


def every_token(batch: Batch) -> torch.Tensor:
    ids = batch.ids if batch.mask is None else batch.ids.masked_fill(batch.mask == 0, IGNORED)
    return torch.nn.functional.pad(ids[:, 1:], (0, 1), value=IGNORED)


class Custom(CrossEntropy):
    def targets(self, batch: Batch) -> torch.Tensor:
        if self.passes.job.head != "causal":
            return batch.targets
        labelled = batch.labels is not None and batch.labels.shape == batch.ids.shape
        return batch.targets if labelled else every_token(batch)


TASK = Custom
