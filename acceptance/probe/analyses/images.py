"""Whether each row reached the model with its own images, and whether those act on that row alone."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch

from .. import routing, wire
from ..blame import NotUnderstoodError
from ..job import read_rows
from ..recorder import names
from ..reference.pixels import pixels_of
from ..subject.batch import Batch
from ..subject.images import GRIDS, PIXELS, Images, Processed, open_image
from ..tensors import relative_error
from .positions import is_misplaced
from .registry import analysis
from .replayer import Replayer

_ALIKE = 0.03
"""Two libraries' ways of resizing, or 16 bits, move pixels by less than this share of their spread."""
_LAST_PLACES = 4


def _images_of(replayer: Replayer) -> Images:
    if replayer.architecture.images is None:
        raise NotUnderstoodError("The model is not one of transformers' with a processor for images.")
    return replayer.architecture.images


def _is_like(found: torch.Tensor, due: torch.Tensor) -> bool:
    """A batch may be padded to its largest image."""
    if found.dim() != due.dim() or len(found) != len(due) or any(map(int.__lt__, found.shape, due.shape)):
        return False
    inner = found[tuple(slice(size) for size in due.shape)]
    if not due.is_floating_point():
        return bool(inner.equal(due))
    gap = (inner.float() - due).square().mean().sqrt()
    return bool(gap <= _ALIKE * max(float(due.std()), 0.5))


class _Reader:
    def __init__(self, replayer: Replayer) -> None:
        self._replayer = replayer
        self._images = _images_of(replayer)
        self._rows = read_rows(replayer.job.data)
        self._due: dict[tuple[str, ...], Processed] = {}
        self.found: dict[str, dict[str, None]] = defaultdict(dict)
        self.compared: set[int] = set()
        self.has_formula = True
        self.unknown = 0

    def _processed(self, row: int) -> Processed:
        paths = tuple(self._rows[row].get("images", ()))
        if paths and paths not in self._due:
            images = [open_image(path, self._replayer.job.image_pixels) for path in paths]
            due = self._due[paths] = self._images.of_images(images)
            by_formula = pixels_of(images, self._images.processor.image_processor)
            self.has_formula = by_formula is not None
            pixels = due.features[PIXELS]
            if by_formula is not None and not (
                pixels.shape == by_formula.shape and _is_like(pixels, by_formula)
            ):
                self.found["misprocessed"][f"row {row + 1}"] = None
        return self._due.get(paths) or Processed({}, {})

    @staticmethod
    def _advanced(given: dict[str, Any], taken: dict[str, int], due: Processed) -> dict[str, int] | None:
        """Returns how much of each tensor is taken once the row's part is, or None if that is another."""
        after = dict(taken)
        for key, value in due.features.items():
            tensor, start = given.get(key), taken.get(key, 0)
            if not isinstance(tensor, torch.Tensor):
                if key in (PIXELS, GRIDS):
                    return None
                continue
            # Some layouts have a place for each row, which holds zeros if the row has no image.
            while value.dim() == 5 and start < len(tensor) and not given[PIXELS][start].any():
                start += 1
            after[key] = start + len(value)
            if not _is_like(tensor[start : after[key]], value):
                return None
        return after

    def _look_at_pixels(self, batch: Batch, place: str) -> None:
        """The batch's images follow each other as its rows do. Rows with the same text are tried in turn."""
        given, taken = batch.call.kwargs, dict[str, int]()
        for sequence, rows in enumerate(batch.held):
            tokens = 0
            for alike in rows:
                tried = ((row, self._advanced(given, taken, self._processed(row))) for row in alike)
                row, after = next((pair for pair in tried if pair[1] is not None), (alike[0], None))
                if after is None:
                    self.found["other_pixels"][f"row {row + 1}"] = None
                    return
                taken = after
                tokens += self._processed(row).ids.count(self._images.token)
                self.compared.update([row] if "images" in self._rows[row] else [])
            if tokens != int(self._images.places(batch)[sequence].sum()):
                self.found["miscounted"][f"row {rows[0][0] + 1}" if len(rows) == 1 else place] = None

    def _positions(self, batch: Batch) -> torch.Tensor | None:
        """Returns those that the language model's rotary embedding is given, whoever has made them."""
        seen: list[torch.Tensor] = []
        with ExitStack() as hooks, torch.no_grad():
            for undo in self._replayer.architecture.watch_positions(seen.append):
                hooks.callback(undo)
            first = torch.zeros_like(batch.ids, dtype=torch.bool)
            first[0, 0] = True
            self._replayer.logits_at(batch, first)
        return seen[0].cpu() if seen else batch.positions

    def read(self, batch: Batch, place: str) -> None:
        if batch.is_labelled and (batch.targets == self._images.token).any():
            self.found["supervised"][place] = None
        if all(batch.held) and all(alike for rows in batch.held for alike in rows):
            self._look_at_pixels(batch, place)
        else:
            self.unknown += 1
        if self._images.misses_types(batch):
            self.found["mistyped"][place] = None
        positions = self._positions(batch)
        if positions is not None and is_misplaced(batch, positions, self._images):
            self.found["misplaced"][place] = None


def _kept_batches(replayer: Replayer) -> Iterator[Batch]:
    """Each rank takes the same number, since a pass may be a collective."""
    for snapshot in replayer.training.history.snapshots:
        yield from snapshot.batches[: min(replayer.peers.gather(len(snapshot.batches)))]


@analysis("images", needs=("rows",))
def read_images(replayer: Replayer) -> wire.Images:
    reader = _Reader(replayer)
    numbers = {id(batch): number for number, batch in enumerate(replayer.training.seen, 1)}
    replayer.set_mode(training=True)
    for batch in _kept_batches(replayer):
        reader.read(batch, f"micro-batch {numbers[id(batch)]}")
    return wire.Images(
        rows=len(reader.compared),
        unknown=reader.unknown,
        has_formula=reader.has_formula,
        found={kind: names(reader.found[kind]) for kind in wire.IMAGE_FINDINGS},
    )


@analysis("image_reach", tokens=True)
def measure_reach(replayer: Replayer) -> wire.ImageReach:
    """Of two rows, the second gets another image. Only what follows that image may move, and it must."""
    images = _images_of(replayer)
    batch = images.sample()
    changed = images.sample(seeds=(0, 2))
    last = batch.last_places(_LAST_PLACES)
    before = replace(batch, mask=images.places(batch).cumsum(dim=1) == 0).last_places(_LAST_PLACES)
    places = last | before
    follows = (last & (torch.arange(len(last)) == 1)[:, None])[places]
    replayer.put(replayer.final)
    replayer.set_mode(training=False)
    with torch.no_grad():
        with routing.recorded() as choices:
            first = replayer.logits_at(batch, places)
        with routing.repeated(choices):
            second = replayer.logits_at(changed, places)
    return wire.ImageReach(
        own=relative_error(second[follows], first[follows]),
        other=relative_error(second[~follows], first[~follows]),
    )
