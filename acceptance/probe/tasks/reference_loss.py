"""The case's own `reference-loss`: a function from a micro-batch and its logits to a loss."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ..encoding import IGNORED
from ..replaying.passes import Passes
from ..subject.batch import Batch
from . import Task


class MicroBatch(dict[str, Any]):
    """Its items can be read as attributes too."""

    def __getattr__(self, name: str) -> Any:
        return self[name]

    def __missing__(self, name: str) -> Any:
        raise AttributeError(f"the micro-batch has {', '.join(self)}, and no {name}")


def _evaluate(
    batch: MicroBatch, logits: torch.Tensor, function: Callable[..., Any]
) -> tuple[torch.Tensor, int | None]:
    """Returns a mean and None, or a sum and its number of terms."""
    result = function(batch, logits)
    loss, count = result if isinstance(result, tuple) else (result, None)
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        raise TypeError("it must return a tensor with one number, or that and a count")
    if logits.requires_grad and not loss.requires_grad:
        raise ValueError("its loss has no gradient at the logits")
    return loss.reshape(()), None if count is None else int(count)


class ReferenceLoss(Task):
    default_objective = "token-mean"

    def __init__(self, passes: Passes) -> None:
        super().__init__(passes)
        self._units: dict[int, int] = {}

    def _call(self, batch: Batch) -> tuple[torch.Tensor, int]:
        """Returns the sum of the batch's terms, and their number. A mean is taken to be over its labels."""
        job = self.passes.job
        logits = self.passes.logits(batch).float()
        if job.head == "sequence-classification":
            logits = logits[:, 0]
        given = self.passes.architecture.named_inputs(batch)
        on_device = MicroBatch({name: tensor.to(logits.device, copy=True) for name, tensor in given.items()})
        assert job.reference_loss
        loss, count = self.passes.training.functions.call(
            job.reference_loss, partial(_evaluate, on_device, logits)
        )
        if count is not None:
            return loss, count
        labelled = int((batch.targets != IGNORED).sum()) if batch.is_labelled else len(batch.ids)
        return loss * max(labelled, 1), max(labelled, 1)

    def units(self, batch: Batch) -> int:
        if id(batch) not in self._units:
            with torch.no_grad():
                self._units[id(batch)] = self._call(batch)[1]
        return self._units[id(batch)]

    def summed(self, batch: Batch) -> tuple[float, torch.Tensor]:
        loss, _ = self._call(batch)
        return float(loss.detach()), loss


TASK = ReferenceLoss
