"""Runs one part of the reference on what the ranks recorded.

At each recorded point the reference's result is noted, and the recorded one takes its place. So an error
is that of one module alone: it names the module, and rounding does not add up.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from .. import routing
from ..patching import wrap
from ..tensors import Values, map_tensors
from .models import causal_logits, ends_of, is_tied
from .recording import (
    ENTRY,
    EXIT,
    CannotRebuildError,
    Pass,
    Point,
    Tap,
    Trace,
    exchanged,
    find_layers,
    hidden_state,
    tap_layer,
)
from .weightless import Filler, load_buffers

LOGITS = Point("head", "output")
Call = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass
class Result(Trace):
    scores: routing.Scores = ()
    trained: Values = field(default_factory=dict)
    """The gradients of the adapter, as a mean over ranks."""
    bypassing: set[str] = field(default_factory=set)
    """Trained tensors that reach the layers beside the hidden state, by a way that is not recorded."""


def exchange(result: Result, trace: Trace, point: Point, tensor: torch.Tensor) -> torch.Tensor:
    recorded = trace.values.get(point)
    if recorded is None or recorded.shape != tensor.shape:
        return tensor

    def on_value(value: torch.Tensor) -> torch.Tensor:
        result.values[point] = value.float().clone()
        return recorded.to(value.dtype)

    def on_gradient(gradient: torch.Tensor) -> torch.Tensor:
        result.gradients[point] = gradient.float().clone()
        return trace.gradients.get(point, torch.zeros_like(gradient)).to(gradient.dtype)

    return Tap.apply(tensor, on_value, on_gradient)


class Rerun:
    """The reference model, for one pass of all ranks together."""

    def __init__(
        self,
        model: torch.nn.Module,
        filler: Filler,
        recorded: Pass,
        vocabulary: torch.Tensor | None,
        ranks: int,
    ) -> None:
        self._model = model
        self._filler = filler
        self._recorded = recorded
        self._vocabulary = vocabulary
        self._ranks = ranks
        self.requantised = filler.weights.requantised
        self.prefix, self.layers = find_layers(model)
        self._calls: dict[int, Call] = {}
        self._side_inputs: list[torch.Tensor] = []

    def _collect(self, result: Result) -> Result:
        for name, leaf in self._filler.weights.leaves.items():
            if leaf.grad is not None:
                result.trained[name] = leaf.grad / self._ranks
                leaf.grad = None
        return result

    def _hold_ends(self, held: ExitStack) -> None:
        """Whatever is outside the layers, as it is called. Of the embedding and the head, only some rows."""
        model = self._model
        filler = self._filler
        vocabulary = self._vocabulary
        embedding, head = ends_of(model)
        names = {module: name for name, module in model.named_modules()}
        lists = [module for module in names if isinstance(module, torch.nn.ModuleList)]
        lists = [modules for modules in lists if len(modules) == len(self.layers)]
        beside = {module for other in lists for module in other.modules()}

        def fill(module: torch.nn.Module, args: tuple[Any, ...]) -> Any:
            name = names[module]
            parameters = list(module.named_parameters(recurse=False))
            if module in beside:
                raise CannotRebuildError(f"the model runs {name} between its layers")
            if module not in (embedding, head) or vocabulary is None:
                load_buffers(filler.weights.files, module, name)
                held.enter_context(filler.holding(module, filler.read(name, iter(parameters))))
                return None
            # Of two tied weights, the files may hold either.
            other = names[head if module is embedding else embedding]
            tied = other if is_tied(model) and not filler.weights.files.index.holds(name) else None
            rows = {
                key: filler.weights.tensor(
                    f"{name}.{key}",
                    vocabulary,
                    stored_as=f"{tied}.{key}" if tied and key == "weight" else None,
                )
                for key, _ in parameters
            }
            held.enter_context(filler.holding(module, rows))
            return (torch.searchsorted(vocabulary, args[0]), *args[1:]) if module is embedding else None

        embedding.padding_idx = None
        for module, name in names.items():
            if name and not name.startswith(f"{self.prefix}.") and list(module.parameters(recurse=False)):
                held.callback(module.register_forward_pre_hook(fill).remove)

    def _detached(self, hidden: torch.Tensor | None, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.requires_grad and tensor is not hidden:
            self._side_inputs.append(tensor)
        return tensor.detach()

    def _bypassing(self) -> set[str]:
        sides = [side.sum() for side in self._side_inputs]
        leaves = self._filler.weights.leaves
        if not (sides and leaves):
            return set()
        found = torch.autograd.grad(sides, list(leaves.values()), retain_graph=True, allow_unused=True)
        return {name for name, gradient in zip(leaves, found, strict=True) if gradient is not None}

    def _through_stubs(self, held: ExitStack, change: Callable[[int, Any], torch.Tensor]) -> torch.Tensor:
        """The logits. Layers compute nothing but `change`, and note how they are called."""
        traces = self._recorded.traces

        def stub(index: int, _forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            hidden = hidden_state(args, kwargs)
            self._calls[index] = map_tensors((args, kwargs), partial(self._detached, hidden))
            hidden = change(index, hidden)
            outputs = traces.get(index, next(iter(traces.values()))).outputs
            return hidden if outputs is None else (hidden, *[None] * (outputs - 1))

        for index, layer in enumerate(self.layers):
            held.callback(wrap(layer, "forward", partial(stub, index)))
        return causal_logits(self._model, self._recorded.ids)

    def chain(self) -> tuple[list[int], bool]:
        """The order of the layers, and whether each is handed just what the one before gave.

        It needs no weights, and neither do the masks and positions that it notes for `layer`.
        """
        seen: list[tuple[int, torch.Tensor]] = []

        def note(index: int, hidden: torch.Tensor) -> torch.Tensor:
            seen.append((index, hidden))
            return hidden

        with ExitStack() as held, torch.no_grad():
            if (head := ends_of(self._model)[1]) is not None:
                held.callback(wrap(head, "forward", lambda _, hidden: hidden))
            self._through_stubs(held, note)
        return [index for index, _ in seen], all(hidden is seen[0][1] for _, hidden in seen)

    def ends(self) -> Result:
        result = Result()
        traces = self._recorded.traces
        last = len(self.layers) - 1
        entered = []

        def cut(index: int, hidden: torch.Tensor) -> torch.Tensor:
            if index == 0:
                hidden = exchange(result, traces[0], ENTRY, hidden)
                entered.append(hidden)
            if index == last:
                hidden = exchange(result, traces[last], EXIT, hidden.detach().requires_grad_())
                result.values.pop(EXIT, None)
            return hidden

        with ExitStack() as held:
            self._hold_ends(held)
            # A model that computes its own loss may make no logits for the last position.
            logits = self._through_stubs(held, cut)[:, : self._recorded.logits.shape[1]]
            if logits.shape != self._recorded.logits.shape or ENTRY not in result.values:
                raise CannotRebuildError("the reference's embedding or logits have another shape")
            result.values[LOGITS] = logits.detach().float()
            result.bypassing = self._bypassing()
            # From a scalar, since a backward pass that is handed a gradient imports sympy.
            weighted = logits * self._recorded.logits_gradient.to(logits.dtype)
            (weighted.sum() + 0 * entered[0].sum()).backward()
        result.gradients.pop(ENTRY, None)
        return self._collect(result)

    def layer(
        self, index: int, choices: routing.Choices, within: float | None, blur: routing.Scores = ()
    ) -> Result:
        result = Result()
        trace = self._recorded.traces[index]
        layer = self.layers[index]
        args, kwargs = self._calls[index]
        stand_in = hidden_state(args, kwargs)
        hidden = trace.values[ENTRY].to(self._filler.dtype, copy=True).requires_grad_()
        args = exchanged(args, stand_in, hidden)
        kwargs = exchanged(kwargs, stand_in, hidden)
        with ExitStack() as held:
            held.enter_context(self._filler.layer(layer, f"{self.prefix}.{index}"))
            for undo in tap_layer(layer, partial(exchange, result, trace)):
                held.callback(undo)
            with (
                routing.repeated(choices, within, blur) as result.scores,
                routing.recorded() as result.choices,
            ):
                output = hidden_state(layer(*args, **kwargs))
            if output is None or EXIT not in result.values:
                raise CannotRebuildError("the reference layer's output has another shape")
            (0 * output.sum()).backward()
        del result.values[ENTRY], result.gradients[EXIT]
        return self._collect(result)
