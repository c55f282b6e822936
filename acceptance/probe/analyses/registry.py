"""Each analysis, by the field of the rank file that it fills."""

from collections.abc import Callable
from dataclasses import fields
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules
from typing import Any, TypeVar

from .. import wire
from .replayer import Replayer

Analysis = TypeVar("Analysis", bound=Callable[[Replayer], Any])
ANALYSES: dict[str, Callable[[Replayer], Any]] = {}


def analysis(fact: str) -> Callable[[Analysis], Analysis]:
    def declare(function: Analysis) -> Analysis:
        ANALYSES[fact] = function
        return function

    return declare


def in_order(wanted: list[str]) -> list[str]:
    """Those of the wanted facts that an analysis gives. The observers give the others."""
    for module in iter_modules([str(Path(__file__).parent)]):
        import_module(f".{module.name}", __package__)
    return [fact.name for fact in fields(wire.RankEvidence) if fact.name in wanted and fact.name in ANALYSES]
