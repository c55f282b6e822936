"""Ways to stand beside a function or an import."""

import functools
import gc
import importlib
import sys
from collections.abc import Callable
from typing import Any

Undo = Callable[[], None]


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> Undo:
    """Routes calls of `owner.name` through `wrapper(original, *args, **kwargs)`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)
    return lambda: setattr(owner, name, original)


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
        self._waiting: dict[str, Callable[[Any], object]] = {}
        self.undo = wrap(importlib.import_module("_frozen_importlib"), "_find_and_load", self._load)

    def after(self, module: str, callback: Callable[[Any], object]) -> None:
        if module in sys.modules:
            callback(sys.modules[module])
        else:
            self._waiting[module] = callback

    def _load(self, original: Any, name: str, *args: Any) -> Any:
        profiler, collecting = sys.getprofile(), gc.isenabled()
        fresh = name not in sys.modules
        sys.setprofile(None)
        gc.disable()
        try:
            module = original(name, *args)
            if fresh and name in self._waiting:
                self._waiting.pop(name)(module)
            return module
        finally:
            sys.setprofile(profiler)
            if collecting:
                gc.enable()
