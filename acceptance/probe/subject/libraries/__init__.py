"""One module for each library. It may export `ARCHITECTURE`, `ADAPTERS` and `KERNELS`.

None of them imports its library before it has met one of its objects.
"""

from functools import cache
from importlib import import_module
from pkgutil import iter_modules
from typing import Any

import torch


@cache
def exported(name: str) -> list[Any]:
    modules = (import_module(f".{module.name}", __name__) for module in iter_modules(__path__))
    return [getattr(module, name) for module in modules if hasattr(module, name)]


def is_library_model(module: torch.nn.Module) -> bool:
    return any(kind.is_model(module) for kind in (*exported("ARCHITECTURE"), *exported("ADAPTERS")))
