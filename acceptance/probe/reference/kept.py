"""What the train launch leaves for the reload launch."""

from dataclasses import dataclass
from pathlib import Path

import torch

from ..routing import Choices
from ..subject.architecture import Reference
from ..subject.batch import Batch, Call
from ..tensors import Values

AFTER_AN_IMAGE = 8
"""How many of the last positions of a row with an image are compared."""


@dataclass
class KeptLogits:
    samples: list[tuple[torch.Tensor, torch.Tensor]]
    """Token ids and their mask."""
    with_image: Call | None
    """Where images flow: a call on one row. Its logits follow the samples'."""
    positions: int
    """How many the logits of a row have."""
    initial: torch.Tensor
    trained: torch.Tensor
    initial_choices: Choices
    trained_choices: Choices
    reference: Reference
    new_head: Values
    """The tensors that the model's files lack, as they began."""
    dtype: torch.dtype
    """Of the weights."""
    autocast: torch.dtype | None
    folder: str
    """Where the trainer saved."""
    own_start: str | None
    trains_weights: bool
    has_kernels: bool
    routers: list[str]
    is_loadable: bool
    """Whether what was saved is meant for the loader of a known library."""


def logits_file(kept: str) -> Path:
    return Path(kept) / "logits.pt"


def at_text(logits: list[torch.Tensor], samples: list[Batch], positions: int) -> torch.Tensor:
    """Returns (N, C) from each sample's (B, U, C), without padding. Any further logits are taken whole."""
    kept = []
    for of_sample, sample in zip(logits, samples, strict=False):
        is_text = (sample.mask != 0)[:, :positions]  # type: ignore[index]
        kept.append(of_sample[:, :positions][is_text])
    return torch.cat([*kept, *logits[len(samples) :]])
