"""Compares an encoder or an encoder-decoder model with its reference in one pass through all of it.

Their layers share more than a hidden state, such as the encoder's output and a bias for positions. Each
layer's recorded values still take the place of the reference's, so an error is that of one module alone.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import torch

from ..job import Job
from ..subject.batch import Batch, Call
from ..subject.finding import architecture_of
from ..subject.roles import has_role
from ..tensors import Values
from .comparison import EMBEDDING, HEAD, Comparison, Part
from .deviations import of_states, of_tensors
from .models import ends_of
from .recording import ENTRY, EXIT, CannotRebuildError, Pass, Point, Recording, tap_layer, with_gradient
from .rerun import LOGITS, Result, exchange
from .weightless import Filler, fitted, load_buffers
from .weights import Files


class Whole(Comparison):
    def __init__(
        self, files: Files, recordings: list[Recording], heartbeat: Callable[[], None], job: Job
    ) -> None:
        super().__init__(files, recordings, heartbeat)
        self._job = job

    def _stored_as(self, model: torch.nn.Module, name: str, shape: torch.Size) -> str | None:
        """Returns where the files hold a weight. Of tied tables of the vocabulary, they hold only one."""
        adapter = self.recording.adapter
        if self.files.index.lookup(name) or name in adapter.replaced or name in adapter.new_head:
            return name
        if shape != ends_of(model)[0].weight.shape:
            return None
        parameters = model.named_parameters(remove_duplicate=False)
        return next(
            (
                other
                for other, tensor in parameters
                if tensor.shape == shape and self.files.index.lookup(other)
            ),
            None,
        )

    def _weights(self, model: torch.nn.Module, filler: Filler) -> Values:
        """One that the files lack stays NaN, and shows in the output if the model uses it."""
        weights = {}
        for name, parameter in model.named_parameters(remove_duplicate=False):
            if stored_as := self._stored_as(model, name, parameter.shape):
                weights[name] = fitted(
                    name, filler.weights.tensor(name, stored_as=stored_as), parameter.shape
                )
        return weights

    def _run(self, recorded: Pass, dtype: torch.dtype) -> tuple[dict[int, Result], Result]:
        """Returns each layer's result, and that of the logits and the trained tensors."""
        model = self.model(dtype)
        filler = self.filler(recorded, dtype)
        architecture = architecture_of(model, self._job)
        ids = recorded.ids
        sample = architecture.sample(Batch(Call((), {}), ids), ids, torch.ones_like(ids))
        layers = {index: Result() for index in self.recording.layers}
        order: list[int] = []
        load_buffers(self.files, model, "")
        with ExitStack() as held:
            weights = self._weights(model, filler)
            for embedding in architecture.token_embeddings():
                held.callback(embedding.register_forward_hook(with_gradient).remove)
            held.enter_context(filler.holding(model, weights))
            for index, name in self.recording.layers.items():
                layer = model.get_submodule(name)
                held.callback(layer.register_forward_hook(lambda *_, index=index: order.append(index)).remove)
                if index in recorded.traces:
                    for undo in tap_layer(layer, partial(exchange, layers[index], recorded.traces[index])):
                        held.callback(undo)
            logits = architecture.run(sample.call, sample).logits
            self.ensure_same_order(order, self.recording.layers.__getitem__)
            if logits.shape != recorded.logits.shape or logits.isnan().any():
                raise CannotRebuildError(
                    "the model's files do not hold all the weights that its output needs"
                )
            (logits * recorded.logits_gradient.to(logits.dtype)).sum().backward()
        ends = Result(values={LOGITS: logits.detach().float()})
        for name, leaf in filler.weights.leaves.items():
            if leaf.grad is not None:
                ends.trained[name] = leaf.grad / len(self.recordings)
        return layers, ends

    def _part_at(self, index: int, point: Point) -> tuple[Part, str]:
        """Returns the part that computes what enters a layer, or the gradient that comes back to its exit."""
        names = self.recording.layers
        neighbour = index - 1 if point == ENTRY else index + 1
        stack = names[index].rpartition(".")[0]
        if names.get(neighbour, "").rpartition(".")[0] != stack:
            return self.parts[EMBEDDING if point == ENTRY else HEAD], ""
        return self.links, " and ".join(names[at] for at in sorted((index, neighbour)))

    def _compare_layer(self, recorded: Pass, index: int, exact: Result, rounded: Result) -> None:
        trace = recorded.traces[index]
        part = self.parts[self.recording.layers[index]]
        shape = self.shape(recorded)
        for point, deviation in of_states(
            trace.values, exact.values, rounded.values, {}, shape, median=False
        ):
            if point == ENTRY:
                other, between = self._part_at(index, point)
                other.note("forward", between, "link" if between else "output", deviation)
            else:
                part.note("forward", point.module if point.side == "output" else "", "output", deviation)
        gradients = (trace.gradients, exact.gradients, rounded.gradients)
        for point, deviation in of_states(*gradients, {}, shape, median=False):
            if point == EXIT:
                other, between = self._part_at(index, point)
                other.note("backward", between, "link" if between else "input", deviation)
            else:
                part.note("backward", point.module if point.side == "input" else "", "input", deviation)

    def _part_of(self, tensor: str) -> tuple[Part, str]:
        for layer in self.recording.layers.values():
            if f".{layer}." in f".{tensor}":
                return self.parts[layer], tensor.partition(f"{layer}.")[2]
        return self.parts[EMBEDDING if has_role(tensor, "embedding") else HEAD], tensor

    def compare(self, recorded: Pass) -> None:
        recording = self.recording
        if recording.declined:
            raise CannotRebuildError(next(iter(recording.declined.values())))
        trained = self.trained(recorded, lambda _weight: True)
        exact, exact_ends = self._run(recorded, torch.float32)
        rounded = exact
        rounded_ends = exact_ends
        if recording.dtype != torch.float32:
            rounded, rounded_ends = self._run(recorded, recording.dtype)
        for index in recorded.traces:
            self._compare_layer(recorded, index, exact[index], rounded[index])
        logits = ({LOGITS: recorded.logits}, exact_ends.values, rounded_ends.values)
        for _, deviation in of_states(*logits, {}, self.shape(recorded), median=False):
            self.parts[HEAD].note("forward", "", "output", deviation)
        for name, deviation in of_tensors(
            recorded.gradients, exact_ends.trained, rounded_ends.trained, trained
        ):
            part, within = self._part_of(name)
            part.note("backward", within, "tensor", deviation)
