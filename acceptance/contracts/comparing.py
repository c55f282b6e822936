"""The config's keys for comparing a case with a release, or with another case."""

import re
from collections.abc import Iterable
from typing import Annotated, Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version
from pydantic import AfterValidator, BeforeValidator, Field

from acceptance.contracts.fields import Name, Names, Reason, Section, requirement

LAST_RELEASE = "last-release"
_NONE = "none"


def is_pin(word: str) -> bool:
    """No case can have one of these characters in its name."""
    return bool(re.search(r"[=<>~!@]", word))


def is_exact(line: str) -> bool:
    return [one.operator for one in Requirement(line).specifier] == ["=="] and "*" not in line


def _exact_pin(text: str) -> str:
    if not is_exact(requirement(text)):
        raise ValueError(f"{text!r} is not one release. Write it like trl==1.17.1.")
    return text


def versions_of(pins: Iterable[str]) -> dict[str, Version]:
    """By each project's normal name."""
    parsed = map(Requirement, pins)
    return {canonicalize_name(pin.name): Version(next(iter(pin.specifier)).version) for pin in parsed}


def _as_list(value: Any) -> Any:
    if value is False or value in (_NONE, [_NONE]):
        return []
    if value is True:
        return [LAST_RELEASE]
    return [value] if isinstance(value, str) else value


def _consistent(words: list[str]) -> list[str]:
    pins = [_exact_pin(word) for word in words if is_pin(word)]
    if _NONE in words:
        raise ValueError("'none' stands alone. Remove it, or the other entries.")
    if len(versions_of(pins)) < len(pins) or (pins and LAST_RELEASE in words):
        raise ValueError(
            "a case is compared with one release of a project. Give the other a case of its own."
        )
    return list(dict.fromkeys(words))


def _exact_pins(pins: list[str]) -> list[str]:
    return [_exact_pin(pin) for pin in pins]


SameAs = Annotated[list[Name], AfterValidator(_consistent), BeforeValidator(_as_list, str | bool | list[str])]


class Changed(Section):
    """A difference from one release that is meant."""

    since: Annotated[Names, Field(min_length=1), AfterValidator(_exact_pins)]
    reason: Reason
