"""The one-line edits of a source file."""

import ast
import re
import warnings
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from importlib.util import decode_source
from types import CodeType

from acceptance.contracts.base import digest_of
from acceptance.environment.changes import Definition, parse
from acceptance.mutation.slips import slips_of

_ONLY_TELLS = re.compile(r"(logger|logging|log|warnings)\.|print\b")
_NOT_RUN_HERE = ("annotation", "returns", "decorator_list", "args")
_DECLARED_ENCODING = re.compile(r"^([ \t\f]*#.*?coding[:=][ \t]*)[-\w.]+")


@dataclass(frozen=True)
class Edit:
    file: str
    line: int
    function: str
    kind: str
    before: str
    after: str
    lines: list[str] = field(repr=False, compare=False)
    """Of the unedited file."""

    @property
    def id(self) -> str:
        return digest_of([self.file, self.line, self.after])[:12]

    @property
    def source(self) -> str:
        """To be saved in UTF-8."""
        lines = [*self.lines[: self.line - 1], self.after, *self.lines[self.line :]]
        lines[:2] = [_DECLARED_ENCODING.sub(r"\1utf-8", line) for line in lines[:2]]
        return "\n".join(lines)

    def is_valid(self) -> bool:
        """It must compile, and leave each function the same closure, so that it can replace live code."""
        try:
            return _closures(self.source) == _closures("\n".join(self.lines))
        except SyntaxError:
            return False


@lru_cache(maxsize=64)
def _closures(source: str) -> list[tuple[str, ...]]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        codes = [compile(source, "", "exec", dont_inherit=True)]
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return [code.co_freevars for code in codes if not code.co_name.startswith("<")]


def _is_left_alone(node: ast.AST) -> bool:
    """What only words a message or an error has no bearing on training."""
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        return bool(_ONLY_TELLS.match(ast.unparse(node.value.func)))
    if isinstance(node, ast.Expr):
        return isinstance(node.value, ast.Constant)
    return isinstance(node, ast.Raise | ast.Assert | ast.JoinedStr | ast.pattern)


def _children(node: ast.AST) -> Iterator[ast.AST]:
    for name, value in ast.iter_fields(node):
        if name in _NOT_RUN_HERE and not isinstance(node, ast.Call):
            continue
        values = value if isinstance(value, list) else [value]
        yield from (child for child in values if isinstance(child, ast.AST) and not _is_left_alone(child))


def _in_functions(
    node: ast.AST, scope: tuple[str, ...], inside: bool
) -> Iterator[tuple[ast.AST, ast.AST, str]]:
    """Each node with its parent and its function's name."""
    for child in _children(node):
        if isinstance(child, Definition | ast.ClassDef):
            yield from _in_functions(child, (*scope, child.name), inside or isinstance(child, Definition))
            continue
        if inside:
            yield child, node, ".".join(scope)
        yield from _in_functions(child, scope, inside)


def _spliced(line: str, node: ast.expr | ast.stmt, parent: ast.AST, other: ast.AST) -> str:
    text = ast.unparse(other)
    binds = isinstance(parent, ast.BinOp | ast.BoolOp | ast.UnaryOp | ast.Compare | ast.Attribute)
    binds = binds or (isinstance(parent, ast.Subscript) and parent.value is node)
    is_alike = isinstance(node, ast.Compare) and isinstance(other, ast.Compare)
    if (
        binds
        and not is_alike
        and isinstance(other, ast.BinOp | ast.BoolOp | ast.UnaryOp | ast.Compare | ast.IfExp)
    ):
        text = f"({text})"
    encoded = line.encode()  # The columns count bytes.
    return encoded[: node.col_offset].decode() + text + encoded[node.end_col_offset :].decode()


def _without_argument(line: str, keyword: ast.keyword) -> str | None:
    """For an argument on a line of its own."""
    encoded = line.encode()
    rest = encoded[keyword.end_col_offset :].partition(b"#")[0].strip()
    return "" if keyword.arg and not encoded[: keyword.col_offset].strip() and rest in (b"", b",") else None


def edits_of(file: str, source: bytes, numbers: Collection[int]) -> list[Edit]:
    """Those on the lines with these numbers. Raises SyntaxError or ValueError."""
    text = decode_source(source)
    lines = text.split("\n")
    edits = {}
    for node, parent, function in _in_functions(parse(text), (), inside=False):
        if not isinstance(node, ast.expr | ast.stmt | ast.keyword):
            continue
        if node.lineno != node.end_lineno or node.lineno not in numbers:
            continue
        before = lines[node.lineno - 1]
        if isinstance(node, ast.keyword):
            others = [("argument dropped", _without_argument(before, node))]
        else:
            others = [(kind, _spliced(before, node, parent, other)) for kind, other in slips_of(node, parent)]
        for kind, after in others:
            if after is not None and after != before:
                edits[node.lineno, after] = Edit(file, node.lineno, function, kind, before, after, lines)
    return list(edits.values())
