"""Every check of a case, as the modules beside this one declare them, and the tables that follow."""

from importlib import import_module
from pkgutil import iter_modules

from acceptance import checks
from acceptance.checks import specification
from acceptance.contracts.catalog import DEPTHS, Depth

_ABOVE = ("applicability", "catalog", "judge")
_FIRST = (
    "job",
    "ranks",
    "setup",
    "steps",
    "loss",
    "grad",
    "model",
    "adapter",
    "base",
    "data",
    "eval",
    "resume",
    "same",
    "perf",
)

for _module in iter_modules(checks.__path__):
    if _module.name not in _ABOVE:
        import_module(f"{checks.__name__}.{_module.name}")


def _place(name: str) -> tuple[int, int]:
    """Causes come before what follows from them."""
    family = name.partition(".")[0]
    return (*DEPTHS, "opt-in").index(specification.DECLARED[name].depth), (*_FIRST, family).index(family)


DECLARED = {name: specification.DECLARED[name] for name in sorted(specification.DECLARED, key=_place)}
CASE_CHECKS = {name: one.depth for name, one in DECLARED.items()}
WAIVABLE = tuple(name for name, one in DECLARED.items() if one.waivable or one.depth in DEPTHS[1:])
ADJUSTABLE = tuple(name for name, one in DECLARED.items() if one.adjustable or one.tolerance)
TOLERANCES = {
    name: dict(zip(("fp32", "fp16", "bf16"), one.tolerance, strict=True))
    for name, one in DECLARED.items()
    if one.tolerance
}


def within_depth(check: str, depth: Depth) -> bool:
    """Whether a case of this depth gets the check without opting in."""
    return DECLARED[check].within(depth)
