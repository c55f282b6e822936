"""The rule for finding the model.

It is the outermost module with a trainable tensor that is called with token ids while gradients are on.
Wrappers do not count: those of torch and of a trainer, and any module that only holds a library's model.
A loop with a chunked loss calls a causal model's backbone alone. Then the model is the one around that.
If a backward pass comes before any such call, it is the first trainable module that was called at all.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch

from ..job import Job
from ..patching import Undo, before, wrap
from ..tensors import is_sharded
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


def device_of(module: torch.nn.Module, given: torch.Tensor) -> torch.device:
    """Returns where a call computes. DDP, FSDP2 and accelerate move a batch that is given on the CPU."""
    if not given.is_cpu:
        return given.device
    for parameter in module.parameters():
        if parameter.is_cuda:
            return parameter.device
        if is_sharded(parameter) and parameter.device_mesh.device_type == "cuda":  # It is offloaded.
            return torch.device("cuda", torch.cuda.current_device())
    return given.device


def is_compiled(module: torch.nn.Module) -> bool:
    return "_orig_mod" in module._modules or bool(getattr(module, "_compiled_call_impl", None))


def _hides_its_inside(called: torch.nn.Module) -> bool:
    """A hook within would be traced by the compiler, or copied to each of DataParallel's replicas."""
    if isinstance(called, torch.nn.parallel.DistributedDataParallel):
        return _hides_its_inside(called.module)
    return is_compiled(called) or isinstance(called, torch.nn.DataParallel)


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


def _is_within(inner: torch.nn.Module, outer: torch.nn.Module) -> bool:
    return any(module is inner for module in outer.modules())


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
        self._called_directly: torch.nn.Module | None = None
        self._is_passing_on = False
        self.wrappers: list[torch.nn.Module] = []
        """The modules around the model."""
        self._traps: dict[int, Undo] = {}
        # torch's global pre-hook is not shown keyword arguments, so the first call is caught this way.
        self._stop_looking = [
            wrap(torch.nn.Module, "__call__", self._look),
            before(torch.nn.Module, "named_parameters", self._note_listed),
        ]
        self._listed: WeakValueDictionary[int, torch.nn.Module] = WeakValueDictionary()
        """The modules that have been asked for their parameters."""

    def end(self) -> None:
        if not self._is_over:
            self._is_over = True
            for undo in (*self._stop_looking, *reversed(self._traps.values())):
                undo()

    def whole_of(self, backbone: torch.nn.Module) -> torch.nn.Module:
        """Returns the outermost model of a library around one that the loop calls, or else that one."""
        whole = backbone
        for module in list(self._listed.values()) if is_library_model(backbone) else ():
            if is_library_model(module) and _is_within(whole, module):
                whole = module
        return whole

    def _note_listed(self, module: torch.nn.Module, *_args: object, **_kwargs: object) -> None:
        self._listed[id(module)] = module

    def expect_model_with(self, optimized: set[int]) -> None:
        """A loop may call `model.forward(...)`, which no hook sees. So the method itself is watched.

        That is done on the class, so that a copy of the model stays a copy.
        """
        models = [module for module in list(self._listed.values()) if optimized <= _trainable(module)]
        if self._is_over or any(map(library_model_in, models)):
            return
        for kind in {type(model) for model in models}:
            if id(kind) not in self._traps and not kind.__module__.startswith("torch."):
                self._traps[id(kind)] = wrap(kind, "forward", self._forward_of_a_class)

    def _forward_of_a_class(
        self, forward: Callable[..., Any], model: torch.nn.Module, /, *args: Any, **kwargs: Any
    ) -> Any:
        if model is not self._called_directly or self._is_passing_on:
            return self._trapped(model, partial(forward, model), *args, **kwargs)
        return self._pass_on(model, *args, **kwargs)  # The loop has kept the method from before.

    def _pass_on(self, model: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        self._is_passing_on = True
        try:
            return model.forward(*args, **kwargs)
        finally:
            self._is_passing_on = False

    def _look(self, call: Callable[..., Any], module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not self._is_over and torch.is_grad_enabled() and _trainable(module):
            self._consider(module, Call(args, kwargs))
        return call(module, *args, **kwargs)

    def _consider(self, called: torch.nn.Module, call: Call) -> None:
        module = unwrapped(called)
        held = None if _hides_its_inside(called) else _merely_held(module)
        if held is not None or is_trainers_wrapper(module):
            self.wrappers.append(called)
            if held is not None and id(held) not in self._traps:
                self._traps[id(held)] = wrap(held, "forward", partial(self._trapped, held))
            return
        ids = token_ids(module, call)
        if ids is not None:
            self.end()
            self._on_found(Found(called, device_of(called, ids)))
        elif self._on_candidate and (first := next(call.tensors(), None)) is not None:
            self._on_candidate(Found(called, device_of(called, first)), call)

    def _trapped(
        self, model: torch.nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if self._is_over or not torch.is_grad_enabled() or not _trainable(model):
            return forward(*args, **kwargs)
        ids = token_ids(model, Call(args, kwargs))
        if ids is None:
            return forward(*args, **kwargs)
        self.end()
        self._on_found(Found(model, device_of(model, ids), is_called_directly=True))
        self._called_directly = model
        return self._pass_on(model, *args, **kwargs)
