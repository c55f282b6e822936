"""host.yml: what a machine's operator says about it. None of it is part of a training identity."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, ByteSize, Field

from acceptance.contracts.base import FormatVersion
from acceptance.contracts.fields import Command, Name, Section, Words, seconds_of

Query = Literal["memory", "load", "processes"]


class GpuLimits(Section):
    """When a GPU counts as free."""

    max_used_memory: ByteSize = ByteSize(2**30)
    max_load: int = Field(10, ge=0, le=100)
    settle: Annotated[float, Field(ge=0, le=3600), BeforeValidator(seconds_of, str | float)] = 5
    ignore: list[Query] = []


class Containers(Section):
    """How containers are started."""

    engine: Command | None = None
    options: Words = []
    gpu_access: Literal["cdi", "gpus"] | None = None
    install_network: Name = "host"


class Host(Section):
    """One machine's settings."""

    format: FormatVersion = 1
    gpus: GpuLimits = GpuLimits()
    containers: Containers = Containers()
    models: dict[Name, Name] = {}
    cache_limit: ByteSize = ByteSize(100 * 2**30)
