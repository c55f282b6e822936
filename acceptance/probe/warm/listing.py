"""Lists a rank's imports, each with the variables that it read, and makes them again in another process."""

import importlib
import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..patching import wrap

_INSTALLED = (sys.prefix, sys.base_prefix, str(Path(__file__).parents[1]))


@contextmanager
def _variables_read() -> Iterator[set[str]]:
    """Those that are asked for by name. A copy of all of them, as for a child process, does not count."""
    read: set[str] = set()
    listed: set[str] = set()

    def get(original: Callable[..., str], variables: Any, name: str) -> str:
        if name in listed:
            listed.remove(name)
        elif variables is os.environ and isinstance(name, str):
            read.add(name)
        return original(variables, name)

    def each(original: Callable[..., Iterator[str]], variables: Any) -> Iterator[str]:
        for name in original(variables):
            listed.add(name)
            yield name

    with ExitStack() as patches:
        patches.callback(wrap(type(os.environ), "__getitem__", get))
        patches.callback(wrap(type(os.environ), "__iter__", each))
        yield read


def _is_installed(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__dict__", {}).get("__file__") or ""
    return file.startswith(_INSTALLED) or "-packages/" in file


@contextmanager
def listed_in(path: Path, module: str) -> Iterator[None]:
    """Around an import that is within no other. The user's own modules are left out."""
    before = dict(os.environ)
    with _variables_read() as read:
        yield
    if _is_installed(module):
        entry = {"module": module, "read": {name: before.get(name) for name in sorted(read)}}
        with path.open("a", encoding="utf-8") as listing:
            print(json.dumps(entry), file=listing)


def import_again(path: Path) -> None:
    """Up to the first that would find a variable otherwise than it did then."""
    for entry in map(json.loads, path.read_text(encoding="utf-8").splitlines()):
        for name, value in entry["read"].items():
            if os.environ.get(name) != value:
                print(f"{entry['module']} reads {name}, so each launch imports it and what follows.")
                return
        # A script's own path is not there yet.
        package = entry["module"].partition(".")[0]
        if package in sys.modules or find_spec(package):
            importlib.import_module(entry["module"])
