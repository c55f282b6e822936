"""Names the first module to produce a NaN or an infinity, in either direction."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from .. import wire
from ..blame import own_work
from ..subject.finding import is_compiled
from ..subject.names import canonical_name
from ..tensors import dtype_name, is_sharded, tensors_in

_DUMPED_TENSORS = 4
_DUMPED_VALUES = 64
_KEY = -1
"""torch numbers hooks from 0."""


def _floats(value: Any) -> list[torch.Tensor]:
    return [t for t in tensors_in(value) if t.is_floating_point() and t.numel() and not is_sharded(t)]


def _is_finite(tensor: torch.Tensor) -> bool:
    low, high = torch.aminmax(tensor.detach())  # Unlike isfinite, this allocates nothing.
    return bool(low.isfinite() & high.isfinite())


def _dump(tensor: torch.Tensor) -> wire.TensorDump:
    flat = tensor.detach().reshape(-1).float()
    return wire.TensorDump(
        shape=list(tensor.shape),
        dtype=dtype_name(tensor.dtype),
        non_finite=int((~flat.isfinite()).sum()),
        largest=float(flat.abs().max()) if flat.numel() else 0.0,
        sample=flat[:_DUMPED_VALUES].tolist(),
    )


class Anomalies:
    """Some modules emit infinities by design, so a finding counts only once a loss or gradient is hit."""

    def __init__(self) -> None:
        self.first: dict[str, Any] | None = None
        self.called: set[int] = set()
        self._last_finite: tuple[str, torch.Tensor] | None = None
        self._names: dict[int, str] = {}
        self._undo: list[Callable[[], None]] = []

    def watch(self, model: torch.nn.Module, around: list[torch.nn.Module]) -> None:
        if any(is_compiled(module) for outer in around for module in outer.modules()):
            return  # Hooks inside a compiled model would split its graph, and so change what is tested.

        def hook(module: torch.nn.Module, args: Any, kwargs: Any, output: Any) -> None:
            if not torch.compiler.is_compiling():
                self._after_forward(self._names.get(id(module), "a copy"), module, args, kwargs, output)

        # One hook under one key: a compiled function that all layers share must see no difference in them.
        for name, module in model.named_modules():
            self._names[id(module)] = canonical_name(name) or type(module).__name__
            for table, entry in ((module._forward_hooks, hook), (module._forward_hooks_with_kwargs, True)):
                table[_KEY] = entry
                self._undo.append(partial(table.pop, _KEY, None))

    def close(self) -> None:
        for undo in self._undo:
            undo()

    def next_batch(self) -> None:
        self._last_finite = None

    def reset(self) -> None:
        self.first = self._last_finite = None

    def _note(self, module: str, direction: str, inputs: Any) -> None:
        dumps = [_dump(t) for t in list(tensors_in(inputs))[:_DUMPED_TENSORS] if not is_sharded(t)]
        self.first = {"module": module, "direction": direction, "inputs": dumps}

    @own_work
    def _after_forward(self, name: str, module: torch.nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        self.called.add(id(module))
        if self.first:
            return
        for tensor in _floats(output):
            if not _is_finite(tensor):
                self._note(name, "forward", (args, kwargs))
                return
            # The innermost module to return a tensor is the one that made it.
            if tensor.grad_fn is not None and not tensor._backward_hooks:
                tensor.register_hook(partial(self._on_gradient, name))

    @own_work
    def _on_gradient(self, name: str, gradient: torch.Tensor | None) -> None:
        if self.first or gradient is None:
            return
        if _is_finite(gradient):
            self._last_finite = (name, gradient.detach())
        else:
            culprit, incoming = self._last_finite or (f"the loss, after {name}", None)
            self._note(culprit, "backward", incoming)
