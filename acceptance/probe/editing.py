"""Gives one launch an edited source in the place of an installed file, which stays as it is."""

import gc
import sysconfig
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, FunctionType

from .patching import wrap


@cache
def index_functions() -> dict[str, list[FunctionType]]:
    """Those that exist by now, by their file."""
    by_file = defaultdict(list)
    for thing in gc.get_objects():
        if type(thing) is FunctionType:
            by_file[thing.__code__.co_filename].append(thing)
    return by_file


def _within(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _within(constant)


def _place(code: CodeType) -> tuple[int, str]:
    return code.co_firstlineno, code.co_name


def apply_edit(file: str, source: str) -> None:
    """The edit must move no line, and leave each function the same variables of the functions around it."""
    path = f"{sysconfig.get_paths()['purelib']}/{file}"
    edited = compile(Path(source).read_bytes(), path, "exec", dont_inherit=True)

    def get_code(original: Callable[..., CodeType], loader: SourceFileLoader, name: str) -> CodeType:
        return edited if loader.path == path else original(loader, name)

    wrap(SourceFileLoader, "get_code", get_code)
    by_place = defaultdict(list)
    for code in _within(edited):
        by_place[_place(code)].append(code)
    for function in index_functions().get(path, ()):
        if len(found := by_place[_place(function.__code__)]) == 1:
            function.__code__ = found[0]
