"""The layers launch: compares what the ranks recorded with the plain embedding, layers and head."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise, zip_longest
from pathlib import Path
from typing import Any, cast

import torch

from .. import wire
from ..blame import lacks_memory, own_work
from ..job import Job
from ..recorder import Recorder, describe, names
from ..tensors import dtype_name
from . import formulas
from .deviations import Deviation, has_outliers, of_states, of_tensors
from .hollow import Filler, from_transformers, hollow, is_experts
from .recording import ENTRY, EXIT, CannotRebuildError, Pass, Recording, Trace, recording_file
from .rerun import LOGITS, Plain
from .weights import ONE_EXPERT, Files, Weights

TRAINERS = ("trl", "llamafactory")
_EMBEDDING, _HEAD = "the embedding", "the head"
# The share of its best score within which a router's scores are tied, beyond what rounding is seen to do.
_TIES = {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1e-2}


def _joined(passes: list[Pass]) -> Pass:
    """All ranks' rows as one batch."""

    def join(
        parts: list[dict[Any, torch.Tensor]], like: list[dict[Any, torch.Tensor]]
    ) -> dict[Any, torch.Tensor]:
        # A gradient that never arrived is zero.
        keys = [key for key in like[0] if all(key in own for own in like)]
        return {
            key: torch.cat(
                [part.get(key, torch.zeros_like(own[key])) for part, own in zip(parts, like, strict=True)]
            )
            for key in keys
        }

    traces = {}
    for index, first in passes[0].traces.items():
        every = [own.traces[index] for own in passes]
        values = [trace.values for trace in every]
        choices = [torch.cat(parts) for parts in zip(*(trace.choices for trace in every), strict=False)]
        traces[index] = Trace(
            join(values, values), join([trace.gradients for trace in every], values), choices, first.outputs
        )
    return Pass(
        torch.cat([own.ids for own in passes]),
        torch.cat([own.logits for own in passes]),
        torch.cat([own.logits_gradient for own in passes]),
        traces,
        passes[0].values,
        {name: sum(own.gradients.get(name, 0) for own in passes) for name in passes[0].gradients},
    )


@dataclass
class Part:
    """What is found of the embedding, a layer or the head."""

    reason: str | None = None
    adrift: bool = False
    found: dict[tuple[str, str, str], wire.Deviation] = field(default_factory=dict)

    def note(self, direction: str, module: str, what: Any, deviation: Deviation) -> None:
        """Of several passes or calls, the worst stands."""
        new, old = (
            wire.Deviation(module=module, what=what, **deviation),
            self.found.get((direction, module, what)),
        )
        if old is None or not new.error - new.noise <= old.error - old.noise:
            self.found[direction, module, what] = new

    def facts(self, name: str) -> wire.Part:
        forward, backward = (
            [one for key, one in self.found.items() if key[0] == direction and not self.reason]
            for direction in ("forward", "backward")
        )
        return wire.Part(
            name=name, reason=self.reason, adrift=self.adrift, forward=forward, backward=backward
        )


class Comparison:
    def __init__(self, files: Files, recordings: list[Recording], beat: Callable[[], None]) -> None:
        self._files, self._recordings, self._first, self._beat = files, recordings, recordings[0], beat
        self.by_formulas = not self._first.remote and formulas.covers(
            files.config | self._first.config, self._first.model_class
        )
        self.parts: dict[str, Part] = defaultdict(Part)
        self.links = Part()
        self.disorder: str | None = None
        self._models: dict[torch.dtype, Any] = {}

    def _model(self, dtype: torch.dtype) -> torch.nn.Module:
        first = self._first
        if dtype not in self._models:
            self._models[dtype] = (
                hollow(partial(formulas.Formulas, self._files.config | first.config))
                if self.by_formulas
                else from_transformers(
                    self._files, first.model_class, remote=first.remote, dtype=dtype, changes=first.config
                )
            )
        return self._models[dtype]

    def _attempt(self, parts: list[str], reason: str | None, compare: Callable[[], None]) -> None:
        try:
            if not reason:
                compare()
        except CannotRebuildError as error:
            reason = str(error)
        except Exception as error:
            # The other parts may still show a fault. The judge decides what a part without results means.
            if self.by_formulas or isinstance(error, OSError) or lacks_memory(error):
                raise
            reason = f"its plain form does not run alone on a CPU ({describe(error).splitlines()[0][:200]})"
        for part in parts:
            self.parts[part].reason = self.parts[part].reason or reason

    def _trained(self, recorded: Pass, inside: Callable[[str], bool]) -> list[str]:
        """The names of the trained tensors that change the weights for which `inside` holds."""
        adapter, model = self._first.adapter, self._model(torch.float32)
        known = {name for name, _ in model.named_parameters(remove_duplicate=False)}
        experts = tuple(f"{name}." for name, module in model.named_modules() if is_experts(name, module))
        used = {weight: [name] for weight, name in adapter.replaced.items()}
        used |= {weight: [name] for weight, (name, _tokens) in adapter.replaced_rows.items()}
        used |= {
            w: [n for one in loras for n in (one.a, one.b, one.magnitude) if n]
            for w, loras in adapter.loras.items()
        }
        for weight in filter(inside, used):
            by_expert = weight.startswith(experts) and (".*." in weight or ONE_EXPERT.fullmatch(weight))
            if weight not in known and not by_expert:
                raise CannotRebuildError(f"the trainer adapts {weight}, which the plain model does not have")
        return [
            name for weight in filter(inside, used) for name in used[weight] if name in recorded.gradients
        ]

    def _plain(self, recorded: Pass, dtype: torch.dtype) -> tuple[Plain, Weights]:
        weights = Weights(self._files, self._first.adapter, recorded.values, dtype)
        filler = Filler(weights, dtype, self._beat)
        return Plain(
            self._model(dtype), filler, recorded, self._first.vocabulary, len(self._recordings)
        ), weights

    def _shape(self, recorded: Pass) -> tuple[int, int]:
        return len(self._recordings), recorded.ids.numel() // len(self._recordings)

    def _ends(self, recorded: Pass, plain: Plain, rounded: Plain | None) -> None:
        trained = self._trained(recorded, lambda weight: not weight.startswith(f"{plain.prefix}."))
        exact = plain.ends()
        trained = [name for name in trained if name not in exact.bypassing]
        noisy = rounded.ends() if rounded else exact
        first, last, shape = recorded.traces[0], recorded.traces[len(plain.layers) - 1], self._shape(recorded)
        found = {ENTRY: first.values[ENTRY], LOGITS: recorded.logits}
        for point, deviation in of_states(found, exact.values, noisy.values, {}, shape, median=False):
            self.parts[_EMBEDDING if point == ENTRY else _HEAD].note("forward", "", "output", deviation)
        for _, deviation in of_states(
            last.gradients, exact.gradients, noisy.gradients, {}, shape, median=False
        ):
            self.parts[_HEAD].note("backward", "", "input", deviation)
        for name, deviation in of_tensors(recorded.gradients, exact.trained, noisy.trained, trained):
            embeds = any(word in name for word in ("embed", "wte", "wpe"))
            self.parts[_EMBEDDING if embeds else _HEAD].note("backward", name, "tensor", deviation)

    def _layer(self, recorded: Pass, index: int, plain: Plain, rounded: Plain | None) -> None:
        prefix, trace, part = (
            f"{plain.prefix}.{index}.",
            recorded.traces[index],
            self.parts[self._first.layers[index]],
        )
        trained = self._trained(recorded, lambda weight: weight.startswith(prefix))
        noisy = rounded.layer(index, trace.choices, None) if rounded else None
        exact = plain.layer(index, trace.choices, _TIES[self._first.dtype], noisy.scores if noisy else ())
        if rounded and noisy and not all(map(torch.equal, noisy.choices, exact.choices)):
            noisy = rounded.layer(index, exact.choices, None)
        noisy = noisy or exact
        # A router that does not call topk cannot be followed through a tie, which then changes a few tokens.
        followed = [choice.shape for choice in exact.choices] == [choice.shape for choice in trace.choices]
        adrift = (
            bool(exact.choices)
            and not followed
            and has_outliers(trace.values, exact.values, self._shape(recorded))
        )
        part.adrift |= adrift
        if adrift:
            routed = tuple(
                name.partition(".experts")[0] + "."
                for name, _ in plain.layers[index].named_modules(prefix=prefix[:-1])
                if name.endswith(".experts")
            )
            trained = self._trained(
                recorded, lambda weight: weight.startswith(prefix) and not weight.startswith(routed)
            )
        for direction, kind, side, carried in (
            ("forward", "values", "output", {EXIT: trace.values[ENTRY]}),
            ("backward", "gradients", "input", {ENTRY: trace.gradients[EXIT]}),
        ):
            seen, right, rounded = (getattr(each, kind) for each in (trace, exact, noisy))
            for point, deviation in of_states(
                seen, right, rounded, carried, self._shape(recorded), median=adrift
            ):
                # What lies between two modules is the layer's own code.
                part.note(direction, point.module if point.side == side else "", side, deviation)
        for name, deviation in of_tensors(recorded.gradients, exact.trained, noisy.trained, trained):
            part.note("backward", name.partition(f".{index}.")[2], "tensor", deviation)

    def _chain(self, plain: Plain) -> None:
        """Of all layers, sampled or not: which of them run, and the way from each to the next."""
        (order, direct), declined = plain.chain(), self._first.declined
        named = f"{plain.prefix.rpartition('.')[2]}.{{}}".format
        for rank, own in ((rank, own) for rank, one in enumerate(self._recordings) for own in one.passes):
            for ran, due in zip_longest(own.order, order):
                if ran != due:
                    ran_one, due_one = ("no further layer" if at is None else named(at) for at in (ran, due))
                    self.disorder = f"the trainer runs {ran_one} where the model runs {due_one}"
                    raise CannotRebuildError(self.disorder)
            for pair, errors in zip(pairwise(order), own.links if direct else (), strict=False):
                for direction, error in zip(("forward", "backward"), errors, strict=True):
                    found = {"error": error, "noise": 0.0, "rank": rank}
                    self.links.note(direction, " and ".join(map(named, pair)), "link", found)
        if len(set(order)) < len(order):
            raise CannotRebuildError("the model runs a layer more than once")
        for index in self._first.layers.keys() - set(order):
            ends = [None] if index in (0, len(plain.layers) - 1) else []
            declined |= dict.fromkeys([index, *ends], f"text does not pass through {named(index)}")

    def _compare(self, recorded: Pass) -> None:
        first = self._first
        plain, weights = self._plain(recorded, torch.float32)
        rounded = None if first.dtype == torch.float32 else self._plain(recorded, first.dtype)[0]
        self._chain(plain)
        if rounded:
            rounded.chain()
        self._attempt(
            [_EMBEDDING, _HEAD], first.declined.get(None), partial(self._ends, recorded, plain, rounded)
        )
        for index, name in first.layers.items():
            self._attempt(
                [name], first.declined.get(index), partial(self._layer, recorded, index, plain, rounded)
            )
            for module, (error, noise) in weights.requantised.items():
                if module.startswith(prefix := f"{plain.prefix}.{index}."):
                    self.parts[name].note(
                        "forward", module.removeprefix(prefix), "weight", {"error": error, "noise": noise}
                    )

    def facts(self) -> Iterator[wire.Part]:
        first = self._first
        every = [_EMBEDDING, *first.layers.values(), _HEAD]
        self._attempt(every, None if first.passes else first.declined[None], lambda: None)
        for passes in zip(*(recording.passes for recording in self._recordings), strict=True):
            self._attempt(every, None, partial(self._compare, _joined(list(passes))))
        yield from (self.parts[name].facts(name) for name in every)
        if self.links.found:
            yield self.links.facts("the links")


@own_work
def compare_layers(job: Job, recorder: Recorder) -> wire.Layers:
    recorder.beat("rebuilding layers")
    recordings = [
        torch.load(recording_file(job.kept, rank), weights_only=False) for rank in range(job.trained_ranks)
    ]
    comparison = Comparison(Files(Path(job.model)), recordings, recorder.beat)
    return wire.Layers(
        parts=list(comparison.facts()),
        disorder=comparison.disorder,
        source="formulas" if comparison.by_formulas else "model code",
        dtype=cast(Any, dtype_name(recordings[0].dtype)),
        uncovered=names(recordings[0].uncovered),
        depth=recordings[0].depth,
        trainer_modules=[name for name in TRAINERS if name in sys.modules],
    )
