"""What `plan` resolves once, so that the legs of a matrix install the same versions."""

from typing import Annotated

from pydantic import StringConstraints

from acceptance.contracts.base import FormatVersion, Record

Pin = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][\w.-]*==[\w.+!-]+$")]


class SharedLock(Record):
    format: FormatVersion
    environments: dict[str, list[Pin]]
    """By a digest of the config's `environment` section."""
    python: str | None = None
    """What it was resolved for, where the config sets none."""
