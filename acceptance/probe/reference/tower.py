"""Compares the vision tower and the projector with their reference, up to the language model's inputs."""

from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch

from ..job import Job
from ..subject.finding import architecture_of
from ..subject.roles import has_role
from ..tensors import Values
from .comparison import PROJECTOR, Comparison, Part
from .deviations import of_states, of_tensors
from .recording import ENTRY, EXIT, CannotRebuildError, Pass, Point, TowerPass, tap_features, tap_layer
from .rerun import Result, exchange
from .weightless import Filler, fitted, load_buffers


class _EnoughError(Exception):
    """The language model is about to run."""


def _add(total: Values, gradients: Values, weight: float) -> None:
    for name, gradient in gradients.items():
        total[name] = total.get(name, 0) + weight * gradient


class Tower:
    def __init__(self, comparison: Comparison, job: Job) -> None:
        self._comparison = comparison
        self._job = job

    def _weights(self, model: torch.nn.Module, filler: Filler) -> Values:
        """One that the files lack stays NaN, and shows in some output if the model uses it."""
        comparison = self._comparison
        return {
            name: fitted(name, filler.weights.tensor(name), parameter.shape)
            for name, parameter in model.named_parameters()
            if has_role(name, "for-images")
            and (comparison.files.index.lookup(name) or name in comparison.recording.adapter.replaced)
        }

    def _run(self, text: Pass, recorded: TowerPass, dtype: torch.dtype) -> tuple[dict[str, Result], Result]:
        """Returns each sampled layer's result, and that of the features and the trained tensors."""
        model = self._comparison.model(dtype)
        filler = self._comparison.filler(text, dtype)
        language_model = architecture_of(model, self._job).language_model
        layers = {name: Result() for name in recorded.layers}
        features = Result()
        reached: list[torch.Tensor] = []

        def at_feature(point: Point, tensor: torch.Tensor) -> torch.Tensor:
            reached.append(exchange(features, recorded.features, point, tensor))
            return reached[-1]

        def stop(*_call: Any) -> None:
            raise _EnoughError

        load_buffers(self._comparison.files, model, "")
        with ExitStack() as held:
            held.enter_context(filler.holding(model, self._weights(model, filler)))
            for name, result in layers.items():
                for undo in tap_layer(
                    model.get_submodule(name), partial(exchange, result, recorded.layers[name]), first=True
                ):
                    held.callback(undo)
            held.callback(tap_features(language_model, recorded.places, at_feature))
            held.callback(language_model.register_forward_pre_hook(stop).remove)
            with suppress(_EnoughError):
                model(
                    **recorded.call.changed(
                        lambda one: one.to(dtype) if one.is_floating_point() else one
                    ).kwargs
                )
            values = [value for result in (features, *layers.values()) for value in result.values.values()]
            if not features.values:
                raise CannotRebuildError("its features have another shape than the trainer's")
            if any(value.isnan().any() for value in values):
                raise CannotRebuildError("the model's files hold some of the tower's weights in another form")
            if differentiable := [tensor.sum() for tensor in reached if tensor.requires_grad]:
                torch.stack(differentiable).sum().backward()  # The recorded gradient takes this one's place.
        features.trained = {
            name: leaf.grad for name, leaf in filler.weights.leaves.items() if leaf.grad is not None
        }
        return layers, features

    def _part(self, layer: str) -> Part:
        return self._comparison.parts[self._comparison.recording.tower_layers[layer]]

    def _compare_layer(
        self, name: str, recorded: TowerPass, exact: Result, rounded: Result, rank: int
    ) -> None:
        trace, part = recorded.layers[name], self._part(name)
        if ENTRY not in trace.values:
            part.note("forward", "", "output", {"error": 1.0, "noise": 0.0, "rank": rank})
            return
        shape = (1, trace.values[ENTRY][..., 0].numel())
        for point, deviation in of_states(
            trace.values, exact.values, rounded.values, {}, shape, median=False
        ):
            module = (
                "all that comes before it"
                if point == ENTRY
                else point.module
                if point.side == "output"
                else ""
            )
            part.note("forward", module, "output", deviation | {"rank": rank})
        gradients = (trace.gradients, exact.gradients, rounded.gradients)
        for point, deviation in of_states(*gradients, {}, shape, median=False):
            module = (
                "all that comes after it" if point == EXIT else point.module if point.side == "input" else ""
            )
            part.note("backward", module, "input", deviation | {"rank": rank})

    def _compare_tensors(self, text: Pass, found: Values, exact: Values, rounded: Values) -> None:
        comparison = self._comparison
        trained = comparison.trained(text, lambda weight: has_role(weight, "for-images"))
        for name, deviation in of_tensors(found, exact, rounded, trained):
            layer = next((one for one in comparison.recording.tower_layers if f".{one}." in f".{name}"), None)
            part = self._part(layer) if layer else comparison.parts[PROJECTOR]
            part.note("backward", name.partition(f"{layer}.")[2] if layer else name, "tensor", deviation)

    def _compare_rank(self, text: Pass, recorded: TowerPass, rank: int) -> tuple[Values, Values]:
        """Returns the reference's gradients of the trained tensors, in fp32 and in the dtype of training."""
        dtype = self._comparison.recording.dtype
        exact, features = self._run(text, recorded, torch.float32)
        rounded, rounded_features = exact, features
        if dtype != torch.float32:
            rounded, rounded_features = self._run(text, recorded, dtype)
        for name in recorded.layers:
            self._compare_layer(name, recorded, exact[name], rounded[name], rank)
        values = (recorded.features.values, features.values, rounded_features.values)
        for _, deviation in of_states(*values, {}, (1, int(recorded.places.sum())), median=False):
            self._comparison.parts[PROJECTOR].note("forward", "", "output", deviation | {"rank": rank})
        return features.trained, rounded_features.trained

    def compare(self) -> None:
        recordings = self._comparison.recordings
        text = recordings[0].passes[-1]  # It has the adapter's values.
        found: Values = {}
        exact: Values = {}
        rounded: Values = {}
        for rank, recording in enumerate(recordings):
            if recording.tower is None:
                raise CannotRebuildError(f"rank {rank} has recorded no pass with images")
            of_exact, of_rounded = self._compare_rank(text, recording.tower, rank)
            _add(found, recording.tower.gradients, 1)  # Those are shares of the mean already.
            _add(exact, of_exact, 1 / len(recordings))
            _add(rounded, of_rounded, 1 / len(recordings))
        self._compare_tensors(text, found, exact, rounded)
