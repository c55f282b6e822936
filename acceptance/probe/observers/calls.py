"""Stands before and after each call of the model, and stays out of its copies."""

from collections.abc import Callable
from typing import Any

import torch

from ..patching import Undo, is_the_probes, wrap
from ..subject.batch import Call
from ..subject.finding import Found

_HOOKS = ("_forward_hooks", "_forward_pre_hooks")


def _state_without_the_probe(get_state: Callable[..., Any], module: torch.nn.Module) -> dict[str, Any]:
    """`torch.save(model)` and `deepcopy(model)` would otherwise take the probe along."""
    state = dict(get_state(module))
    for name in _HOOKS:
        state[name] = type(state[name])(item for item in state[name].items() if not is_the_probes(item[1]))
    if is_the_probes(state.get("forward")):
        del state["forward"]
    return state


def watch_calls(found: Found, before: Callable[[Call], None], after: Callable[[Any], None]) -> Undo:
    def around(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        before(Call(args, kwargs))
        output = forward(*args, **kwargs)
        after(output)
        return output

    def pre_hook(_module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        before(Call(args, kwargs))

    def hook(_module: torch.nn.Module, _args: object, output: Any) -> None:
        after(output)

    undos = [wrap(torch.nn.Module, "__getstate__", _state_without_the_probe)]
    if found.is_called_directly:
        undos.append(wrap(found.called, "forward", around))
    elif getattr(found.called, "_compiled_call_impl", None):  # `model.compile()` would compile hooks too.
        undos.append(wrap(found.called, "_compiled_call_impl", around))
    else:
        undos.append(found.called.register_forward_pre_hook(pre_hook, prepend=True, with_kwargs=True).remove)
        undos.append(found.called.register_forward_hook(hook).remove)

    def undo() -> None:
        for each in undos:
            each()

    return undo
