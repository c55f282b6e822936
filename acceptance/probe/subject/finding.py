"""The rule for finding the model.

It is the outermost module with a trainable tensor that is called with token ids while gradients are on.
Wrappers do not count: those of torch and of a trainer, and any module that only holds a library's model.
If a backward pass comes before any such call, it is the first trainable module that was called at all.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..job import Job
from ..patching import Undo, wrap
from ..trainers import held_by_engine, is_trainers_wrapper
from .adapters import Adapters, NamedModules
from .architecture import Architecture, token_ids
from .batch import Call
from .libraries import exported, is_library_model

_DATA_PARALLEL = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)


class Found(NamedTuple):
    called: torch.nn.Module
    """The model, or the wrapper of torch's through which it is called."""
    device: torch.device
    is_called_directly: bool = False
    """Whether its `forward` is called without `__call__`, so that no hook runs."""


def unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    """Returns the model within wrappers that hand their arguments on as they are."""
    if isinstance(module, _DATA_PARALLEL):
        return unwrapped(module.module)
    if "_orig_mod" in module._modules:
        return unwrapped(module._orig_mod)
    held = held_by_engine(module)
    return module if held is None else unwrapped(held)


def is_compiled(module: torch.nn.Module) -> bool:
    return "_orig_mod" in module._modules or bool(getattr(module, "_compiled_call_impl", None))


def _trainable(module: torch.nn.Module) -> set[int]:
    return {id(parameter) for parameter in module.parameters() if parameter.requires_grad}


def library_model_in(module: torch.nn.Module) -> tuple[str, torch.nn.Module] | None:
    """Returns the outermost model of a library that is trained, with its name within the module."""
    models = [(name, inner) for name, inner in module.named_modules() if is_library_model(inner)]
    trained = (entry for entry in models if _trainable(entry[1]))
    return next(trained, models[0] if models else None)


def _merely_held(module: torch.nn.Module) -> torch.nn.Module | None:
    """Returns a library's model that has all of the module's trainable tensors."""
    if hasattr(type(module), "reshard"):  # Only a call of FSDP2's root gathers the root's tensors.
        return None
    name, inner = library_model_in(module) or ("", module)
    return inner if name and _trainable(inner) == _trainable(module) else None


def architecture_of(model: torch.nn.Module, job: Job) -> Architecture:
    for kind in exported("ARCHITECTURE"):
        if any(map(kind.is_model, model.modules())):
            architecture: Architecture = kind(model, job)
            return architecture
    return Architecture(model, job)


def adapters_of(architecture: Architecture, modules: NamedModules) -> Adapters:
    kind = next((kind for kind in exported("ADAPTERS") if kind.is_in(architecture.model)), Adapters)
    adapters: Adapters = kind(architecture, modules)
    return adapters


class Search:
    """Looks at every call of a module until the model is found, just before its first call."""

    def __init__(
        self, on_found: Callable[[Found], None], on_candidate: Callable[[Found, Call], None] | None = None
    ) -> None:
        """`on_candidate` is shown the calls that would count, if they had token ids."""
        self._on_found = on_found
        self._on_candidate = on_candidate
        self._is_over = False
        self.wrappers: list[torch.nn.Module] = []
        """The modules around the model."""
        self._traps: dict[int, Undo] = {}
        # torch's global pre-hook is not shown keyword arguments, so the first call is caught this way.
        self._stop_looking = wrap(torch.nn.Module, "__call__", self._look)

    def end(self) -> None:
        if not self._is_over:
            self._is_over = True
            for undo in (self._stop_looking, *self._traps.values()):
                undo()

    def _look(self, call: Callable[..., Any], module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not self._is_over and torch.is_grad_enabled() and _trainable(module):
            self._consider(module, Call(args, kwargs))
        return call(module, *args, **kwargs)

    def _consider(self, called: torch.nn.Module, call: Call) -> None:
        module = unwrapped(called)
        held = _merely_held(module)
        if held is not None or is_trainers_wrapper(module):
            self.wrappers.append(called)
            if held is not None and id(held) not in self._traps:
                self._set_trap(held)
            return
        ids = token_ids(module, call)
        if ids is not None:
            self.end()
            self._on_found(Found(called, ids.device))
        elif self._on_candidate and (first := next(call.tensors(), None)) is not None:
            self._on_candidate(Found(called, first.device), call)

    def _set_trap(self, model: torch.nn.Module) -> None:
        def forward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            ids = token_ids(model, Call(args, kwargs))
            if self._is_over or ids is None or not torch.is_grad_enabled():
                return original(*args, **kwargs)
            self.end()
            self._on_found(Found(model, ids.device, is_called_directly=True))
            return model.forward(*args, **kwargs)

        self._traps[id(model)] = wrap(model, "forward", forward)
