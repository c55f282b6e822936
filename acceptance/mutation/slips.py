"""The slips that a programmer could make in one expression or statement."""

import ast
import copy
from collections.abc import Iterator
from typing import Any, TypeVar

Node = TypeVar("Node", bound=ast.AST)
Slip = tuple[str, ast.AST]
"""Its kind, and what takes the node's place."""

_OPERATORS: dict[type, Any] = {
    ast.Add: ast.Sub,
    ast.Sub: ast.Add,
    ast.Mult: ast.Div,
    ast.Div: ast.Mult,
    ast.FloorDiv: ast.Mult,
    ast.Mod: ast.FloorDiv,
    ast.Pow: ast.Mult,
    ast.BitAnd: ast.BitOr,
    ast.BitOr: ast.BitAnd,
    ast.And: ast.Or,
    ast.Or: ast.And,
    ast.Lt: ast.LtE,
    ast.LtE: ast.Lt,
    ast.Gt: ast.GtE,
    ast.GtE: ast.Gt,
    ast.Eq: ast.NotEq,
    ast.NotEq: ast.Eq,
}
_KIN = (
    *(("sum", "mean"), ("min", "max"), ("any", "all"), ("zeros", "ones"), ("zeros_like", "ones_like")),
    *(("zeros_", "ones_"), ("floor", "ceil"), ("softmax", "log_softmax"), ("sigmoid", "logsigmoid")),
    *(("sin", "cos"), ("std", "var"), ("sqrt", "rsqrt"), ("exp", "log"), ("train", "eval")),
)
_OTHER_NAME = {one: other for pair in _KIN for one, other in (pair, pair[::-1])}
_OTHER_WORD = {"left": "right", "right": "left", "sum": "mean", "mean": "sum"}


def _changed(node: Node, **fields: Any) -> Node:
    other = copy.copy(node)
    vars(other).update(fields)
    return other


def _constant(value: object) -> Iterator[Slip]:
    if isinstance(value, bool):
        yield "flag", ast.Constant(not value)
    elif isinstance(value, int):
        yield "number", ast.Constant(0 if value == 1 else value + 1)
    elif isinstance(value, float):
        yield "number", ast.Constant(2 * value or 1.0)
    elif isinstance(value, str) and value in _OTHER_WORD:
        yield "word", ast.Constant(_OTHER_WORD[value])


def _operation(node: ast.AST) -> Iterator[Slip]:
    if isinstance(node, ast.BinOp | ast.BoolOp | ast.AugAssign) and type(node.op) in _OPERATORS:
        yield "operator", _changed(node, op=_OPERATORS[type(node.op)]())
    if isinstance(node, ast.BinOp):
        yield "term dropped", node.left
    if isinstance(node, ast.Compare) and type(node.ops[0]) in _OPERATORS:
        yield "comparison", _changed(node, ops=[_OPERATORS[type(node.ops[0])](), *node.ops[1:]])
    if isinstance(node, ast.UnaryOp):
        yield "negation dropped", node.operand


def _call(node: ast.Call, parent: ast.AST) -> Iterator[Slip]:
    function = node.func
    if isinstance(function, ast.Name) and function.id in _OTHER_NAME:
        yield "function", _changed(node, func=ast.Name(_OTHER_NAME[function.id]))
    if isinstance(function, ast.Attribute) and function.attr in _OTHER_NAME:
        yield "function", _changed(node, func=_changed(function, attr=_OTHER_NAME[function.attr]))
    # A loop or a test would nearly always crash on the object itself.
    is_a_value = not isinstance(parent, ast.For | ast.comprehension | ast.If | ast.withitem | ast.Expr)
    if isinstance(function, ast.Attribute) and is_a_value and not (node.args or node.keywords):
        yield "call dropped", function.value
    for keyword in (keyword for keyword in node.keywords if keyword.arg):
        yield (
            "argument dropped",
            _changed(node, keywords=[one for one in node.keywords if one is not keyword]),
        )


def _only_updates(node: ast.AST) -> bool:
    """Whether what follows can still run without the statement."""
    if isinstance(node, ast.Expr):
        return isinstance(node.value, ast.Call)
    if not isinstance(node, ast.Assign):
        return isinstance(node, ast.AugAssign | ast.Break | ast.Continue)
    target = node.targets[0]
    read = {part.id for part in ast.walk(node.value) if isinstance(part, ast.Name)}
    return isinstance(target, ast.Subscript | ast.Attribute) or getattr(target, "id", None) in read


def slips_of(node: ast.AST, parent: ast.AST) -> Iterator[Slip]:
    if isinstance(node, ast.Constant):
        yield from _constant(node.value)
    if isinstance(node, ast.Call):
        yield from _call(node, parent)
    yield from _operation(node)
    is_test = isinstance(parent, ast.If | ast.IfExp) and parent.test is node
    if is_test and isinstance(node, ast.expr) and not isinstance(node, ast.UnaryOp):
        yield "condition", ast.UnaryOp(ast.Not(), node)
    if _only_updates(node):
        yield "statement dropped", ast.Pass()
