"""Puts together the arguments of a cross-entropy that a loop computes by itself, whole or in chunks."""

from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from ..encoding import IGNORED
from ..patching import Undo, wrap

_FUNCTIONS = ("cross_entropy", "nll_loss")


class Chunk(NamedTuple):
    """One call's arguments, for N positions and C classes."""

    logits: torch.Tensor
    """(N, C)."""
    targets: torch.Tensor
    """(N,), with IGNORED for those that do not count."""
    losses: torch.Tensor
    """What the call returned: a scalar, or a loss for each position."""


def watch_cross_entropy(observer: Callable[[Chunk], None]) -> Undo:
    """Shows the observer each cross-entropy on class indices."""

    is_inside = False

    def note(function: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
        nonlocal is_inside
        # Under a default device, torch calls the function a second time.
        if torch.compiler.is_compiling() or is_inside:
            return function(*args, **kwargs)
        is_inside = True
        try:
            losses = function(*args, **kwargs)
        finally:
            is_inside = False
        logits = args[0] if args else kwargs["input"]
        targets = args[1] if len(args) > 1 else kwargs["target"]
        if targets.is_floating_point() or logits.dim() < 2:
            return losses
        ignored = kwargs.get("ignore_index", IGNORED)
        flat = targets.detach().reshape(-1).long()
        by_position = logits.movedim(1, -1).reshape(-1, logits.shape[1])
        observer(Chunk(by_position, flat.masked_fill(flat == ignored, IGNORED), losses))
        return losses

    undos = [wrap(torch.nn.functional, name, note) for name in _FUNCTIONS]

    def undo() -> None:
        for each in undos:
            each()

    return undo


def targets_from_gradient(gradient: torch.Tensor) -> torch.Tensor | None:
    """Returns the targets (B, U) of a cross-entropy, from its gradient at the logits (B, U, C).

    At each position that gradient is weight * (softmax(logits) - onehot(target)). So it is negative at the
    target alone, and zero where the position does not count. Any other gradient gives None.
    """
    lowest = gradient.topk(2, dim=-1, largest=False)
    counts = gradient.amax(dim=-1) > 0
    if (lowest.values[..., 1] < 0).any() or not counts.any():
        return None
    return lowest.indices[..., 0].where(counts, IGNORED).cpu()


class Arrangement(NamedTuple):
    """How the first `used` chunks make up rows."""

    used: int
    along_positions: bool
    """Whether each chunk has some positions of every row. Otherwise the chunks run through row after row."""

    def join(self, chunks: list[torch.Tensor], rows: int) -> torch.Tensor:
        """From chunks of (N, ...) to (B, U, ...)."""
        used = chunks[: self.used]
        if self.along_positions:
            return torch.cat([chunk.unflatten(0, (rows, -1)) for chunk in used], dim=1)
        return torch.cat(used).unflatten(0, (rows, -1))


def arrangements(sizes: list[int], rows: int, lengths: set[int]) -> Iterator[Arrangement]:
    """Yields each way in which chunks of those sizes make rows of one of the lengths, the most chunks first.

    Later chunks may be of something else, such as the same loss again for a log.
    """
    totals = list(accumulate(sizes))
    for count in range(len(sizes), 0, -1):
        if totals[count - 1] in {rows * length for length in lengths}:
            yield Arrangement(count, along_positions=False)
            if count > 1 and all(size % rows == 0 for size in sizes[:count]):
                yield Arrangement(count, along_positions=True)
