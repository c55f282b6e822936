"""The positions that a sequence with images must have, in one axis or in three."""

from collections.abc import Iterator

import torch

from ..encoding import IGNORED
from ..subject.batch import Batch
from ..subject.images import Images


def _in_three_axes(is_image: list[bool], grids: Iterator[tuple[int, int]]) -> torch.Tensor | None:
    """Returns (3, T). Text counts up in each. An image keeps its time, and counts rows and columns."""
    positions: list[tuple[int, int, int]] = []
    following = 0
    while len(positions) < len(is_image):
        height, width = next(grids, (0, 0)) if is_image[len(positions)] else (1, 1)
        if not height:
            return None
        positions += [
            (following, following + row, following + column)
            for row in range(height)
            for column in range(width)
        ]
        following += max(height, width)
    return torch.tensor(positions).T if len(positions) == len(is_image) else None


def is_misplaced(batch: Batch, positions: torch.Tensor, images: Images) -> bool:
    """Only distances matter to a rotary embedding. Each packed row after the first may start again."""
    grids = iter(images.grids(batch))
    by_axis = (positions if positions.dim() == 3 else positions[None]).expand(-1, len(batch.ids), -1)
    has_axes = len(by_axis) == 3
    for row, in_image in enumerate(images.places(batch)):
        attended = batch.attended[row]
        found = by_axis[:, row, attended].long()
        is_image = in_image[attended].tolist()
        due = _in_three_axes(is_image, grids) if has_axes else torch.arange(len(is_image))[None]
        if due is None:
            return True
        is_wrong = (found.diff() != due.diff()).any(dim=0)
        if batch.is_labelled:  # A pack may end in padding that no mask hides, and that nothing learns from.
            is_wrong &= (batch.targets[row, attended] != IGNORED).flip(0).cumsum(dim=0).flip(0)[1:] > 0
        restarts = is_wrong & (found[:, 1:] == 0).all(dim=0)
        if (is_wrong & ~restarts).any() or restarts.sum() >= max(len(batch.held[row]), 1):
            return True
    return False
