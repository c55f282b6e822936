"""Which functions and lines of a wheel differ from those of a release. Neither is run."""

import ast
import copy
import difflib
import re
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from acceptance.scheduling.signals import checkpoint

Definition = ast.FunctionDef | ast.AsyncFunctionDef

_DATA_FOLDER = re.compile(r"^[^/]+\.data/(purelib|platlib)/")


class Function(NamedTuple):
    file: str
    line: int
    """That of its first decorator, as its code has it."""
    name: str
    full_name: str
    """As module:Class.name."""


def _members(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    """The Python files, by their path in site-packages."""
    named = {_DATA_FOLDER.sub("", member.filename): member for member in archive.infolist()}
    return {path: member for path, member in named.items() if path.endswith(".py") and ".data/" not in path}


def source_of(wheel: Path, file: str) -> bytes:
    with zipfile.ZipFile(wheel) as archive:
        return archive.read(_members(archive)[file])


def _differing_files(wheel: Path, release: Path) -> Iterator[tuple[str, bytes, bytes]]:
    with zipfile.ZipFile(wheel) as ours, zipfile.ZipFile(release) as theirs:
        earlier = _members(theirs)
        for path, member in _members(ours).items():
            checkpoint()
            if path not in earlier:
                yield path, ours.read(member), b""
            elif (member.CRC, member.file_size) != (earlier[path].CRC, earlier[path].file_size):
                yield path, ours.read(member), theirs.read(earlier[path])


def parse(source: bytes | str) -> ast.Module:
    """Raises SyntaxError or ValueError."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(source)


def _definitions(node: ast.AST, scope: str = "") -> Iterator[tuple[str, Definition]]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, Definition):
            yield f"{scope}{child.name}", child
        if isinstance(child, Definition | ast.ClassDef):
            yield from _definitions(child, f"{scope}{child.name}.")
        elif not isinstance(child, ast.expr):
            yield from _definitions(child, scope)


class _Behaviour(ast.NodeTransformer):
    """Drops docstrings, annotations, and the bodies of inner functions, which count by themselves."""

    def visit_FunctionDef(self, node: Definition) -> ast.AST:
        return ast.Name(node.name)

    def visit_AsyncFunctionDef(self, node: Definition) -> ast.AST:
        return ast.Name(node.name)

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if isinstance(node.value, ast.Constant) else self.generic_visit(node)

    def visit_arg(self, node: ast.arg) -> ast.AST:
        return ast.arg(node.arg)


def _behaviour(definition: Definition) -> str:
    bare = copy.deepcopy(definition)
    bare.returns = None
    return ast.dump(_Behaviour().generic_visit(bare))


def _first_line(definition: Definition) -> int:
    return min(node.lineno for node in (definition, *definition.decorator_list))


def _text(definition: Definition, lines: list[bytes]) -> list[bytes]:
    return lines[_first_line(definition) - 1 : definition.end_lineno]


def _is_stub(definition: Definition) -> bool:
    """An overload or an abstract method is not meant to run."""
    return all(
        isinstance(statement, ast.Pass | ast.Raise)
        or (isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant))
        for statement in definition.body
    )


def _changed_in(path: str, source: bytes, before: bytes) -> Iterator[Function]:
    module = path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
    earlier: dict[str, list[Definition]] = {}
    for name, definition in _definitions(parse(before)):
        earlier.setdefault(name, []).append(definition)
    lines, lines_before = source.splitlines(), before.splitlines()
    for name, definition in _definitions(parse(source)):
        namesakes = earlier.get(name, [])
        if any(_text(definition, lines) == _text(other, lines_before) for other in namesakes):
            continue
        if _is_stub(definition) and all(map(_is_stub, namesakes)):
            continue
        if not namesakes or _behaviour(definition) not in map(_behaviour, namesakes):
            yield Function(path, _first_line(definition), definition.name, f"{module}:{name}")


def changed_functions(wheel: Path, release: Path) -> tuple[list[Function], list[str]]:
    """Returns those that are new or behave otherwise, and the files that this Python cannot parse."""
    functions: list[Function] = []
    unread = []
    for path, source, before in _differing_files(wheel, release):
        try:
            functions += _changed_in(path, source, before)
        except (SyntaxError, ValueError, RecursionError):
            unread.append(path)
    return functions, unread


def changed_lines(wheel: Path, release: Path) -> dict[str, set[int]]:
    """By file, the numbers of the wheel's lines that the release does not have."""
    changed = {}
    for path, source, before in _differing_files(wheel, release):
        matcher = difflib.SequenceMatcher(None, before.splitlines(), source.splitlines())
        blocks = (
            range(start + 1, end + 1) for tag, _, _, start, end in matcher.get_opcodes() if tag != "equal"
        )
        changed[path] = {number for block in blocks for number in block}
    return changed
