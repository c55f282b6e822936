"""Healthy cases that share a candidate and an environment."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.stacks import wheels


@dataclass(frozen=True)
class Stack:
    wheel: Callable[[Path], Path]
    requirements: list[str]
    cases: dict[str, dict[str, Any]]
    environment: dict[str, Any] = field(default_factory=dict)


def released(pin: str) -> Callable[[Path], Path]:
    return lambda _folder: wheels.released(pin)
