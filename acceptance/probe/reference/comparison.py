"""What the two ways of comparing a recording with the reference share."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import zip_longest
from typing import Any

import torch

from .. import wire
from ..blame import lacks_memory
from ..recorder import describe
from ..subject.names import ONE_EXPERT_WEIGHT
from . import formulas
from .deviations import Deviation
from .models import build_without_weights
from .recording import CannotRebuildError, Pass, Point, Recording, Trace
from .weightless import Filler, is_experts, without_weights
from .weights import Files, Weights

EMBEDDING = "the embedding"
HEAD = "the head"
PROJECTOR = "the projector"


def _joined_points(
    by_rank: list[dict[Point, torch.Tensor]], values: list[dict[Point, torch.Tensor]]
) -> dict[Point, torch.Tensor]:
    """A gradient that never arrived is zero."""
    joined = {}
    for point in values[0]:
        if all(point in of_rank for of_rank in values):
            ranks = zip(by_rank, values, strict=True)
            joined[point] = torch.cat([got.get(point, torch.zeros_like(like[point])) for got, like in ranks])
    return joined


def _joined(passes: list[Pass]) -> Pass:
    """Returns all ranks' rows as one batch."""
    traces = {}
    for index, first in passes[0].traces.items():
        of_ranks = [recorded.traces[index] for recorded in passes]
        values = [trace.values for trace in of_ranks]
        traces[index] = Trace(
            values=_joined_points(values, values),
            gradients=_joined_points([trace.gradients for trace in of_ranks], values),
            choices=[torch.cat(parts) for parts in zip(*(trace.choices for trace in of_ranks), strict=False)],
            outputs=first.outputs,
        )
    return Pass(
        ids=torch.cat([recorded.ids for recorded in passes]),
        logits=torch.cat([recorded.logits for recorded in passes]),
        logits_gradient=torch.cat([recorded.logits_gradient for recorded in passes]),
        traces=traces,
        values=passes[0].values,
        gradients={
            name: sum(result.gradients.get(name, 0) for result in passes) for name in passes[0].gradients
        },
    )


@dataclass
class Part:
    """What is found of the embedding, a layer or the head."""

    reason: str | None = None
    adrift: bool = False
    found: dict[tuple[str, str, str], wire.Deviation] = field(default_factory=dict)

    def note(self, direction: str, module: str, what: Any, deviation: Deviation) -> None:
        """Of several passes or calls, the worst stands."""
        new = wire.Deviation(module=module, what=what, **deviation)
        old = self.found.get((direction, module, what))
        if old is None or not new.error - new.noise <= old.error - old.noise:
            self.found[direction, module, what] = new

    def _deviations(self, direction: str) -> list[wire.Deviation]:
        return (
            [] if self.reason else [deviation for key, deviation in self.found.items() if key[0] == direction]
        )

    def facts(self, name: str) -> wire.Part:
        return wire.Part(
            name=name,
            reason=self.reason,
            adrift=self.adrift,
            forward=self._deviations("forward"),
            backward=self._deviations("backward"),
        )


class Comparison:
    def __init__(self, files: Files, recordings: list[Recording], heartbeat: Callable[[], None]) -> None:
        self.files = files
        self.recordings = recordings
        self.recording = recordings[0]
        self._heartbeat = heartbeat
        reference = self.recording.reference
        self._config = files.config | dict(reference.config)
        self.by_formulas = reference.is_causal and not reference.remote and formulas.covers(self._config)
        self.parts: dict[str, Part] = defaultdict(Part)
        self.links = Part()
        self.disorder: str | None = None
        self._models: dict[torch.dtype, Any] = {}

    def compare(self, recorded: Pass) -> None:
        raise NotImplementedError

    def model(self, dtype: torch.dtype) -> torch.nn.Module:
        if dtype not in self._models and self.by_formulas:
            self._models[dtype] = without_weights(partial(formulas.Formulas, self._config))
        elif dtype not in self._models:
            self._models[dtype] = build_without_weights(self.files, self.recording.reference, dtype)
        return self._models[dtype]

    def filler(self, recorded: Pass, dtype: torch.dtype) -> Filler:
        weights = Weights(self.files, self.recording.adapter, recorded.values, dtype)
        return Filler(weights, dtype, self._heartbeat)

    def shape(self, recorded: Pass) -> tuple[int, int]:
        """Returns the number of ranks, and of tokens on each."""
        ranks = len(self.recordings)
        return ranks, recorded.ids.numel() // ranks

    def attempt(self, parts: list[str], reason: str | None, compare: Callable[[], None]) -> None:
        try:
            if not reason:
                compare()
        except CannotRebuildError as error:
            reason = str(error)
        except Exception as error:
            # The other parts may still show a fault. The judge decides what a part without results means.
            if self.by_formulas or isinstance(error, OSError) or lacks_memory(error):
                raise
            reason = f"its reference does not run alone on a CPU ({describe(error).splitlines()[0][:200]})"
        for part in parts:
            self.parts[part].reason = self.parts[part].reason or reason

    def trained(self, recorded: Pass, inside: Callable[[str], bool]) -> list[str]:
        """Returns the trained tensors that change the weights for which `inside` holds."""
        model = self.model(torch.float32)
        known = {name for name, _ in model.named_parameters(remove_duplicate=False)}
        experts = tuple(f"{name}." for name, module in model.named_modules() if is_experts(name, module))
        trained = []
        for weight, names in self.recording.adapter.by_weight().items():
            if not inside(weight):
                continue
            by_expert = weight.startswith(experts) and (
                ".*." in weight or ONE_EXPERT_WEIGHT.fullmatch(weight)
            )
            if weight not in known and not by_expert:
                raise CannotRebuildError(f"the trainer adapts {weight}, which the reference does not have")
            trained += [name for name in names if name in recorded.gradients]
        return list(dict.fromkeys(trained))

    def ensure_same_order(self, due: list[int], name_of: Callable[[int], str]) -> None:
        for recorded in (recorded for recording in self.recordings for recorded in recording.passes):
            for pair in zip_longest(recorded.order, due):
                if pair[0] != pair[1]:
                    ran, planned = ("no further layer" if index is None else name_of(index) for index in pair)
                    self.disorder = f"the trainer runs {ran} where the model runs {planned}"
                    raise CannotRebuildError(self.disorder)
        if len(set(due)) < len(due):
            raise CannotRebuildError("the model runs a layer more than once")

    def facts(self, compare_tower: Callable[[], None]) -> Iterator[wire.Part]:
        every = [EMBEDDING, *self.recording.layers.values(), HEAD]
        if not self.recording.passes:
            self.attempt(every, self.recording.declined[None], lambda: None)
        for passes in zip(*(recording.passes for recording in self.recordings), strict=True):
            self.attempt(every, None, partial(self.compare, _joined(list(passes))))
        if self.recording.tower or self.recording.tower_declined:
            of_tower = [*self.recording.tower_layers.values(), PROJECTOR]
            self.attempt(of_tower, self.recording.tower_declined, compare_tower)
            every = [*of_tower, *every]
        for name in every:
            yield self.parts[name].facts(name)
        if self.links.found:
            yield self.links.facts("the links")
