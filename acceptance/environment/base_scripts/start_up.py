"""Runs as an inheriting environment's Python starts, and puts the base's packages behind its own."""

import os
import re
import site
import sys
from collections.abc import Iterator
from importlib import machinery
from typing import Any


def _hide(folders: list[str], projects: list[str], modules: list[str]) -> None:
    """A shadowed release must not supply a module that its successor lacks, nor answer for its version."""

    class Finder(machinery.FileFinder):
        def find_spec(self, fullname: str, target: Any = None) -> Any:
            return None if fullname in modules else super().find_spec(fullname, target)

    loaders = (
        (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
        (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES),
        (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
    )
    sys.path_importer_cache.update({folder: Finder(folder, *loaders) for folder in folders})
    find = machinery.PathFinder.find_distributions

    def find_distributions(*args: Any, **kwargs: Any) -> Iterator[Any]:
        for distribution in find(*args, **kwargs):
            folder, name = os.path.split(str(getattr(distribution, "_path", "")))
            project = re.sub(r"[_.]+", "-", re.split(r"-|\.(dist|egg)-info", name)[0]).lower()
            if folder not in folders or project not in projects:
                yield distribution

    machinery.PathFinder.find_distributions = staticmethod(find_distributions)  # type: ignore[method-assign]


def _keep_bytecode_inside() -> None:
    write = machinery.SourceFileLoader.set_data

    def set_data(loader: Any, path: str, *args: Any, **kwargs: Any) -> None:
        if path.startswith(sys.prefix + os.sep):
            write(loader, path, *args, **kwargs)

    machinery.SourceFileLoader.set_data = set_data  # type: ignore[method-assign,assignment]
    sys.dont_write_bytecode = False


def _holds_any(folder: str, modules: list[str]) -> bool:
    places = (os.path.join(folder, module) for module in modules)
    return any(os.path.isdir(place) or os.path.isfile(f"{place}.py") for place in places)


def _add_site(folder: str, projects: list[str], modules: list[str], path_files: dict[str, bool]) -> None:
    """As site.addsitedir does, but no .pth file may lead to the checkout of a project that is replaced."""
    sys.path.append(folder)
    for name in sorted(os.listdir(folder)):
        if not name.endswith(".pth") or name.startswith(".") or path_files.get(name) is False:
            continue
        before = set(sys.path)
        site.addpackage(folder, name, None)
        checkouts = [path for path in sys.path if path not in before and _holds_any(path, modules)]
        if name not in path_files:  # It belongs to no package, as easy-install.pth and conda.pth do.
            sys.path[:] = [path for path in sys.path if path not in checkouts]
        elif checkouts:
            _hide(checkouts, projects, modules)


def inherit(folders: list[str], projects: list[str], modules: list[str], path_files: dict[str, bool]) -> None:
    """`path_files` says of each package's .pth file whether that package is inherited."""
    if not set(folders) <= set(sys.path):  # Python reads a virtual environment's .pth files twice.
        _keep_bytecode_inside()
        _hide(folders, projects, modules)
        for folder in folders:
            _add_site(folder, projects, modules, path_files)
