"""The kinds of value that a settings file holds."""

import difflib
import re
import shlex
from collections.abc import Iterable
from typing import Annotated, Any

import durationpy
from packaging.requirements import InvalidRequirement, Requirement
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    StringConstraints,
    ValidationError,
    model_validator,
)


def unknown_name(kind: str, name: str, known: Iterable[str], *, or_all: bool = True) -> str:
    """A sentence that names the nearest known word, or else all of them."""
    choices = list(known)
    nearest = difflib.get_close_matches(name, choices, n=1)
    otherwise = f"Choose from: {', '.join(choices)}." if or_all else "The installed version has none like it."
    hint = f"Did you mean {nearest[0]!r}?" if nearest else otherwise
    return f"unknown {kind} {name!r}. {hint}"


def seconds_of(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    text = re.sub(r"\s*([hms])\s*", r"\1", value.strip().replace("min", "m"))
    is_bare_number = text.replace(".", "", 1).isdecimal()
    try:
        seconds = durationpy.from_str(f"{text}s" if is_bare_number else text).total_seconds()
    except durationpy.DurationError:
        raise ValueError(f"{value!r} is not a duration. Write it like 90s, 20m or 1h30m.") from None
    if seconds < 0:
        raise ValueError(f"{value!r} is negative. Write it like 90s, 20m or 1h30m.")
    return seconds


def requirement(text: str) -> str:
    try:
        Requirement(text)
    except InvalidRequirement:
        raise ValueError(f"{text!r} is not a requirement. Write it like torch==2.9.1.") from None
    return text


def _function(text: str) -> str:
    file, _, name = text.rpartition(":")
    if not (file.endswith(".py") and name.isidentifier()):
        raise ValueError(f"{text!r} does not name a function in a file. Write it like losses.py:focal.")
    return text


def _words(value: Any) -> Any:
    return shlex.split(value) if isinstance(value, str) else value


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def switch(value: Any) -> Any:
    return ({} if value else None) if isinstance(value, bool) else value


Duration = Annotated[
    float, Field(gt=0, allow_inf_nan=False), BeforeValidator(seconds_of, json_schema_input_type=str | float)
]
Text = Annotated[str, StringConstraints(pattern=r"^[^\x00]*$")]
Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, pattern=r"^[^\x00\n]*$")]
_ONE_OR_MANY = BeforeValidator(_listed, json_schema_input_type=str | list[str])
Names = Annotated[list[Name], _ONE_OR_MANY]
Requirements = Annotated[list[Annotated[Name, AfterValidator(requirement)]], _ONE_OR_MANY]
Function = Annotated[Name, AfterValidator(_function)]
Functions = Annotated[list[Function], _ONE_OR_MANY]
Variable = Annotated[str, StringConstraints(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
Command = Annotated[list[Text], Field(min_length=1), BeforeValidator(_words, str | list[str])]
Words = Annotated[list[Text], BeforeValidator(_words, str | list[str])]
Reason = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class Section(BaseModel):
    """A mapping in the config: hyphenated keys, closed to unknown ones."""

    model_config = ConfigDict(
        extra="forbid", alias_generator=lambda name: name.replace("_", "-"), serialize_by_alias=True
    )

    @model_validator(mode="wrap")
    @classmethod
    def _known_keys(cls, data: Any, validate: ModelWrapValidatorHandler[Any]) -> Any:
        keys = [field.alias or name for name, field in cls.model_fields.items()]
        unknown = [key for key in data if key not in keys] if isinstance(data, dict) else []
        if not unknown:
            return validate(data)
        problems = [ValueError(unknown_name("key", str(key), keys)) for key in unknown]
        errors: list[Any] = [
            {"type": "value_error", "input": data, "ctx": {"error": one}} for one in problems
        ]
        try:
            validate({key: value for key, value in data.items() if key in keys})
        except ValidationError as others:
            # A key that is missing may be the misspelt one.
            errors += [one for one in others.errors() if one["loc"] and one["type"] != "missing"]
        raise ValidationError.from_exception_data(cls.__name__, errors)
