"""Sees whether the job samples tokens. Sampling can turn one bit of rounding into another rollout."""

import torch

from ..patching import before


class Sampling:
    def __init__(self) -> None:
        self.was_seen = False
        self.close = before(torch, "multinomial", self._note)

    def _note(self, *args: object, **kwargs: object) -> None:
        """A sampler of rows draws from one distribution, and generation from one for each sequence."""
        probabilities = args[0] if args else kwargs.get("input")
        self.was_seen |= isinstance(probabilities, torch.Tensor) and probabilities.dim() == 2
