"""Keeps a released name working after what it stood for has moved, perhaps to a higher layer."""

from collections.abc import Callable
from importlib import import_module
from operator import attrgetter
from typing import Any


def find(place: str) -> Any:
    """`place` is a module of this package, a colon, and a name in it."""
    module, _, name = place.partition(":")
    return attrgetter(name)(import_module(f"acceptance.{module}"))


def moved(module: str, names: str, **renamed: str) -> Callable[[str], Any]:
    """For a module's `__getattr__`."""
    now = dict(zip(names.split(), names.split(), strict=True)) | renamed

    def get(name: str) -> Any:
        if name not in now:
            raise AttributeError(name)
        return find(f"{module}:{now[name]}")

    return get
