"""A model of any size without its weights, which are put in for as long as they are needed."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.checkpoint import checkpoint

from ..patching import Undo, wrap
from ..subject.libraries.transformers import let_gradients_through_experts
from ..subject.roles import has_role
from .recording import CannotRebuildError
from .weights import Files, Weights

_LARGE = 2**20


def placeholder(like: torch.Tensor) -> torch.Tensor:
    """It takes no memory, yet is on the CPU as far as any code can tell. Using it gives NaN."""
    filler = math.nan if like.is_floating_point() else 0
    return torch.full((), filler, dtype=like.dtype, device="cpu").expand(like.shape)


def without_weights(build: Callable[[], Any]) -> torch.nn.Module:
    """Buffers stay real: they hold what the model computes from its config."""

    def on_meta(_module: torch.nn.Module, _name: str, parameter: Any) -> Any:
        return None if parameter.is_meta else torch.nn.Parameter(parameter.to("meta"), requires_grad=False)

    def empty(original: Callable[..., Any], *args: Any, **kwargs: Any) -> torch.Tensor:
        sized = original(*args, **kwargs | {"device": "meta"})
        return sized if sized.numel() > _LARGE else original(*args, **kwargs)

    undos = [register_module_parameter_registration_hook(on_meta).remove, wrap(torch, "empty", empty)]
    try:
        model = build().eval()
    finally:
        for undo in undos:
            undo()
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            module._parameters[name] = torch.nn.Parameter(placeholder(parameter), requires_grad=False)
    return model


def load_buffers(files: Files, module: torch.nn.Module, prefix: str) -> None:
    """Those that the files hold, such as a router's bias."""
    for name, owner in module.named_modules(prefix=prefix):
        for key, buffer in list(owner.named_buffers(recurse=False)):
            stored = files.index.lookup(f"{name}.{key}")
            if stored and key not in owner._non_persistent_buffers_set and stored.shape == buffer.shape:
                owner._buffers[key] = stored.load().to(buffer.dtype)


def is_experts(name: str, module: torch.nn.Module) -> bool:
    fused = any(parameter.dim() == 3 for parameter in module.parameters(recurse=False))
    return has_role(name, "experts-module") and (fused or isinstance(module, torch.nn.ModuleList))


def fitted(name: str, tensor: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    if tensor.shape != shape:
        raise CannotRebuildError(
            f"the files have {name} as {list(tensor.shape)}, and the model as {list(shape)}"
        )
    return tensor


class Filler:
    """Puts weights into a model that has none, so that gradients flow through them, to the adapter."""

    def __init__(self, weights: Weights, dtype: torch.dtype, heartbeat: Callable[[], None]) -> None:
        self.weights = weights
        self.dtype = dtype
        self._heartbeat = heartbeat

    @contextmanager
    def holding(self, module: torch.nn.Module, tensors: dict[str, torch.Tensor]) -> Iterator[None]:
        """`tensors` are by their names within the module."""
        places = [
            (module.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2]) for name in tensors
        ]
        before = [owner._parameters[key] for owner, key in places]
        for (owner, key), tensor in zip(places, tensors.values(), strict=True):
            owner._parameters[key] = tensor.to(self.dtype)
        try:
            yield
        finally:
            for (owner, key), parameter in zip(places, before, strict=True):
                owner._parameters[key] = parameter

    def read(self, prefix: str, parameters: Iterator[tuple[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
        self._heartbeat()
        return {
            name: fitted(f"{prefix}.{name}", self.weights.tensor(f"{prefix}.{name}"), parameter.shape)
            for name, parameter in parameters
        }

    @staticmethod
    def _transient(compute: Callable[..., torch.Tensor], *args: Any) -> torch.Tensor:
        """An expert's weights are read again for the backward pass, so only one expert is ever in memory."""
        if not torch.is_grad_enabled():
            raise CannotRebuildError("its reference computes the experts without gradients")
        return checkpoint(compute, *args, use_reentrant=False)

    def _listed(
        self,
        prefix: str,
        expert: torch.nn.Module,
        forward: Callable[..., Any],
        tokens: torch.Tensor,
        *args: Any,
    ) -> torch.Tensor:
        def compute(tokens: torch.Tensor) -> torch.Tensor:
            with self.holding(expert, self.read(prefix, expert.named_parameters())):
                return forward(tokens, *args)

        return self._transient(compute, tokens) if tokens.numel() else torch.zeros_like(tokens)

    def _slices(self, prefix: str, module: torch.nn.Module, experts: list[int]) -> dict[str, torch.Tensor]:
        stacks = {}
        for name, parameter in module.named_parameters(recurse=False):
            stacks[name] = stack = torch.empty(len(experts), *parameter.shape[1:], dtype=self.dtype)
            for place, at in enumerate(experts):
                self._heartbeat()
                stack[place] = fitted(name, self.weights.expert(f"{prefix}.{name}", at), stack.shape[1:])
        return stacks

    def _fused(
        self, prefix: str, module: torch.nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        given = [*args, *kwargs.values()]
        if (
            len(given) != 3
            or given[0].dim() != 2
            or given[1].is_floating_point()
            or given[1].shape != given[2].shape
        ):
            every = list(range(len(next(module.parameters(recurse=False)))))
            with self.holding(module, self._slices(prefix, module, every)):
                return forward(*args, **kwargs)
        tokens, routes, shares = given

        def compute(expert: int, tokens: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
            with self.holding(module, self._slices(prefix, module, [expert])):
                return forward(tokens, torch.zeros_like(shares, dtype=routes.dtype), shares)

        total = torch.zeros_like(tokens)
        for expert in routes.unique().tolist():
            rows, slots = (routes == expert).nonzero(as_tuple=True)
            result = self._transient(compute, expert, tokens[rows], shares[rows, slots, None])
            total = total.index_add(0, rows, result.to(total.dtype))
        return total

    @contextmanager
    def layer(self, layer: torch.nn.Module, prefix: str) -> Iterator[None]:
        """All of it but the experts, each of which is read only if a token is routed to it."""
        undos: list[Undo] = []
        streamed: set[int] = set()
        for name, module in list(layer.named_modules(prefix=prefix)):
            undos += let_gradients_through_experts(module)
            if not is_experts(name, module):
                continue
            listed = isinstance(module, torch.nn.ModuleList)
            streamed.update(map(id, module.parameters(recurse=listed)))
            for at, expert in enumerate(module) if listed else ():
                undos.append(wrap(expert, "forward", partial(self._listed, f"{name}.{at}", expert)))
            if not listed:
                undos.append(wrap(module, "forward", partial(self._fused, name, module)))
        load_buffers(self.weights.files, layer, prefix)
        try:
            rest = ((name, p) for name, p in layer.named_parameters() if id(p) not in streamed)
            with self.holding(layer, self.read(prefix, rest)):
                yield
        finally:
            for undo in undos:
                undo()
