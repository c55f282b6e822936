"""What the ranks record of a few layers, and how. The reference taps its own layers in the same places."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch

from ..patching import Undo
from ..routing import Choices
from ..subject.architecture import Reference, stacks_of
from ..subject.batch import Call
from ..subject.names import canonical_name
from ..tensors import Values, tensors_in


class CannotRebuildError(Exception):
    """Something about the model keeps a part of it from being rebuilt. Its message says what."""


class Point(NamedTuple):
    """The input or the output of a layer, or of one of its own modules."""

    module: str
    """Empty for the layer itself."""
    side: Literal["input", "output"]
    call: int = 0


FP8 = 0
ENTRY = Point("", "input")
EXIT = Point("", "output")


@dataclass
class Trace:
    """One layer in one pass."""

    values: dict[Point, torch.Tensor] = field(default_factory=dict)
    gradients: dict[Point, torch.Tensor] = field(default_factory=dict)
    choices: Choices = field(default_factory=list)
    outputs: int | None = None
    """The length of the tuple that it returns, if it returns one."""


@dataclass
class Lora:
    """A pair of factors. Its strings name tensors of the adapter."""

    a: str
    b: str
    scaling: float
    transposed: bool = False
    packed: int = 0
    """How many experts peft has packed into the two matrices."""
    a_rows: tuple[int, int] | None = None
    b_rows: tuple[int, int] | None = None
    """Where the factors of several projections are stacked: the start and the stop of this one's rows."""
    magnitude: str | None = None
    origin: tuple[torch.Tensor, torch.Tensor, torch.Tensor] | None = None
    """Where it did not start at zero: A and B as they began, and the start of the weight that was loaded."""


@dataclass
class Adapter:
    """What training adds to the sampled parts of the model, by the names of the weights that it changes."""

    loras: dict[str, list[Lora]] = field(default_factory=dict)
    """KT's are under `EXPERTS.*.gate`, `.up` and `.down`, and stack their factors by expert."""
    replaced: dict[str, str] = field(default_factory=dict)
    replaced_rows: dict[str, tuple[str, list[int]]] = field(default_factory=dict)
    """For an embedding or a head with trainable tokens: the tensor of their rows, and the tokens."""
    quantised: dict[str, Values] = field(default_factory=dict)
    """The state of the modules that were quantised as they were loaded."""
    rounded: dict[str, int] = field(default_factory=dict)
    """Modules whose weights or inputs are rounded out of sight, and to how many bits, or FP8."""
    new_head: Values = field(default_factory=dict)
    """Frozen weights that the model's files do not have."""

    def by_weight(self) -> dict[str, list[str]]:
        """Returns the trained tensors that change each weight."""
        trained = {weight: [name] for weight, name in self.replaced.items()}
        trained |= {weight: [name] for weight, (name, _tokens) in self.replaced_rows.items()}
        for weight, loras in self.loras.items():
            factors = [name for lora in loras for name in (lora.a, lora.b, lora.magnitude) if name]
            trained[weight] = [*trained.get(weight, ()), *factors]
        return trained


@dataclass
class Pass:
    """One rank's forward and backward pass."""

    ids: torch.Tensor
    logits: torch.Tensor
    logits_gradient: torch.Tensor
    traces: dict[int, Trace]
    values: Values
    """Of the adapter; on rank 0 only."""
    gradients: Values
    """This rank's share of their mean over ranks."""
    order: list[int] = field(default_factory=list)
    """In which all the layers ran."""
    links: list[tuple[float, float]] = field(default_factory=list)
    """How far the hidden state, and its gradient, changed between each of those and the next."""


@dataclass
class TowerPass:
    """One rank's pass with images."""

    call: Call
    places: torch.Tensor
    """(B, T): the image tokens."""
    layers: dict[str, Trace]
    features: Trace
    """What the language model is given for those tokens."""
    gradients: Values = field(default_factory=dict)
    """As in a Pass."""


@dataclass
class Recording:
    reference: Reference = field(default_factory=Reference)
    is_whole: bool = False
    """Whether all layers of all stacks are recorded, to be compared in one pass."""
    has_known_names: bool = True
    """Whether the trainer's modules are named as the reference's are."""
    dtype: torch.dtype = torch.float32
    vocabulary: torch.Tensor | None = None
    """The tokens whose rows of the embedding and the head are used."""
    adapter: Adapter = field(default_factory=Adapter)
    layers: dict[int, str] = field(default_factory=dict)
    depth: int | None = None
    declined: dict[int | None, str] = field(default_factory=dict)
    """Why a layer cannot be rebuilt. None stands for the embedding and the head."""
    uncovered: list[str] = field(default_factory=list)
    """Trained tensors of no known kind, which were put back to their neutral start."""
    passes: list[Pass] = field(default_factory=list)
    tower_layers: dict[str, str] = field(default_factory=dict)
    """Where images flow: the sampled layers' names, each with that of its part."""
    tower: TowerPass | None = None
    tower_declined: str | None = None


def recording_file(kept: str, rank: int) -> Path:
    return Path(kept) / f"layers-{rank}.pt"


def find_layers(model: torch.nn.Module) -> tuple[str, Any]:
    """Returns the name of the language model's list of layers, and the list."""
    for name, layers in stacks_of(model).items():
        return name, layers
    raise CannotRebuildError("the model has no list of layers")


class Tap(torch.autograd.Function):  # type: ignore[misc]
    """A node of its own, so that the hooks of the code on either side stay on their side."""

    @staticmethod
    def forward(
        context: torch.autograd.function.FunctionCtx,
        tensor: torch.Tensor,
        on_value: Callable[[torch.Tensor], torch.Tensor],
        on_gradient: Callable[[torch.Tensor], torch.Tensor],
    ) -> torch.Tensor:
        context.on_gradient = on_gradient
        return on_value(tensor).clone()

    @staticmethod
    def backward(
        context: torch.autograd.function.FunctionCtx, gradient: torch.Tensor
    ) -> tuple[torch.Tensor, None, None]:
        return context.on_gradient(gradient), None, None


def with_gradient(_embedding: torch.nn.Module, _args: object, output: torch.Tensor) -> torch.Tensor:
    """Is a hook for an embedding, without which no gradient is passed back below the first adapter."""
    return output if output.requires_grad else output.detach().requires_grad_().clone()


def hidden_state(args: object, kwargs: dict[str, Any] | None = None) -> torch.Tensor | None:
    """Among a call's arguments, or in its result."""
    named = kwargs or {}
    found = tensors_in((args, named.get("hidden_states"), named))
    return next((tensor for tensor in found if tensor.is_floating_point()), None)


def exchanged(value: Any, old: torch.Tensor, new: torch.Tensor) -> Any:
    if type(value) is dict:
        return {key: new if item is old else item for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(new if item is old else item for item in value)
    return new if value is old else value


def tap_layer(
    layer: torch.nn.Module,
    at_point: Callable[[Point, torch.Tensor], torch.Tensor],
    *,
    modules: bool = True,
    first: bool = False,
) -> list[Undo]:
    """Passes the hidden state through `at_point` as it enters and leaves the layer and its modules.

    With `first`, other hooks get the output after it. A tower's hidden states are collected by hooks.
    """
    calls: Counter[str] = Counter()

    def enter(name: str, _module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not name:
            calls.clear()  # Checkpointing runs a layer twice.
        if (old := hidden_state(args, kwargs)) is None:
            return None
        new = at_point(Point(name, "input", calls[name]), old)
        return exchanged(args, old, new), exchanged(kwargs, old, new)

    def leave(name: str, _module: torch.nn.Module, _args: object, output: Any) -> Any:
        calls[name] += 1
        if (old := hidden_state(output)) is None:
            return None
        return exchanged(output, old, at_point(Point(name, "output", calls[name] - 1), old))

    # Hooks inside a compiled layer would split its graph, and so change what is tested.
    compiled = "_orig_mod" in layer._modules or getattr(layer, "_compiled_call_impl", None)
    inside = (
        {}
        if compiled or not modules
        else {canonical_name(name): module for name, module in reversed(list(layer.named_modules()))}
    )
    children = {name: module for name, module in inside.items() if name and "." not in name}
    undos: list[Undo] = []
    for name, module in (children | {"": layer}).items():
        before, after = (
            torch.compiler.disable(partial(hook, name)) if compiled else partial(hook, name)
            for hook in (enter, leave)
        )
        undos.append(module.register_forward_pre_hook(before, with_kwargs=True, prepend=True).remove)
        undos.append(module.register_forward_hook(after, prepend=first).remove)
    return undos


def tap_features(
    language_model: torch.nn.Module,
    places: torch.Tensor,
    at_point: Callable[[Point, torch.Tensor], torch.Tensor],
) -> Undo:
    """Passes the images' features through `at_point`: those among the embeddings, and any for the layers."""

    def tapped(name: str, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(tapped(f"{name}.{number}", item) for number, item in enumerate(value))
        if not (torch.is_tensor(value) and value.is_floating_point()):
            return value
        if value.dim() == 3 and value.shape[:2] == places.shape:
            where = places.to(value.device)
            return value.index_put((where,), at_point(Point(name, "input"), value[where]))
        is_for_images = value.dim() == 2 and len(value) == places.sum()
        return at_point(Point(name, "input"), value) if is_for_images else value

    def enter(_module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return args, {name: tapped(name, value) for name, value in kwargs.items()}

    return language_model.register_forward_pre_hook(enter, with_kwargs=True, prepend=True).remove  # type: ignore[no-any-return]
