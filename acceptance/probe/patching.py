"""Ways to stand beside a function or an import."""

import functools
import gc
import importlib
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

Undo = Callable[[], None]

_MARK = "put_in_place_by_the_probe"


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> Undo:
    """Routes calls of `owner.name` through `wrapper(original, *args, **kwargs)`."""
    original = getattr(owner, name)
    was_inherited = name not in vars(owner)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    def undo() -> None:
        if was_inherited and vars(owner).get(name) is wrapped:
            delattr(owner, name)
        else:
            setattr(owner, name, original)

    setattr(wrapped, _MARK, True)
    setattr(owner, name, wrapped)
    return undo


def is_the_probes(function: Any) -> bool:
    """Tells whether a hook or a wrapper was put in place by the probe."""
    module = getattr(getattr(function, "func", function), "__module__", None) or ""
    return hasattr(function, _MARK) or module.startswith(f"{__package__}.")


def before(owner: Any, name: str, observer: Callable[..., None]) -> Undo:
    """Shows `observer` the arguments of each call of `owner.name`."""

    def wrapper(original: Any, *args: Any, **kwargs: Any) -> Any:
        observer(*args, **kwargs)
        return original(*args, **kwargs)

    return wrap(owner, name, wrapper)


class Imports:
    """Sees each import end, and keeps the profiler and the cycle collector out of it.

    Code that runs during an import does not count as exercised. And importing a training stack
    takes twice as long with the collector on, to no gain.
    """

    def __init__(self) -> None:
        self._waiting: dict[str, list[Callable[[Any], object]]] = {}
        self.observers: list[Callable[[str], AbstractContextManager[None]]] = []
        """Each is entered around a module's first import, unless that is within another."""
        self._is_observing = False
        self.undo = wrap(importlib.import_module("_frozen_importlib"), "_find_and_load", self._load)

    def after(self, module: str, callback: Callable[[Any], object]) -> None:
        if module in sys.modules:
            callback(sys.modules[module])
        else:
            self._waiting.setdefault(module, []).append(callback)

    def _observed(self, original: Any, name: str, *args: Any) -> Any:
        self._is_observing = True
        try:
            with ExitStack() as entered:
                for observer in self.observers:
                    entered.enter_context(observer(name))
                return original(name, *args)
        finally:
            self._is_observing = False

    def _load(self, original: Any, name: str, *args: Any) -> Any:
        profiler = sys.getprofile()
        collecting = gc.isenabled()
        fresh = name not in sys.modules
        sys.setprofile(None)
        gc.disable()
        try:
            is_outermost = fresh and not self._is_observing
            module = self._observed(original, name, *args) if is_outermost else original(name, *args)
            if fresh:
                for callback in self._waiting.pop(name, ()):
                    callback(module)
            return module
        finally:
            sys.setprofile(profiler)
            if collecting:
                gc.enable()
