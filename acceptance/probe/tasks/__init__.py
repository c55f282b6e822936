"""What a batch means, and its objective from logits. Each module here has one as `TASK`."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

import torch

from ..observers.batches import Batch

if TYPE_CHECKING:
    from ..analyses.replayer import Replayer


class Task(ABC):
    default_objective: str

    def __init__(self, replayer: "Replayer") -> None:
        self.replayer = replayer

    def prepare(self) -> None:  # noqa: B027
        """Before values are put into the model for its passes."""

    def mistakes(self, batches: list[Batch]) -> dict[str, list[float]]:
        """For common mistakes: the sums that the last passes would have given."""
        return {}

    @abstractmethod
    def units(self, batch: Batch) -> int:
        """How many terms its loss has."""

    @abstractmethod
    def summed(self, batch: Batch) -> tuple[float, torch.Tensor]:
        """The sum of those terms: its exact value, and a scalar that has its gradient."""

    def penalty(self, batch: Batch) -> torch.Tensor | None:
        """A further term from the pass that `summed` made. A step has its mean over batches and ranks."""
        return None

    @property
    def terms(self) -> dict[str, float]:
        """The settings that the objective depends on."""
        return {}

    @abstractmethod
    def weights(self, batches: list[Batch]) -> dict[str, list[float]]:
        """For each objective: the weight of each of this rank's sums in a step's loss."""
