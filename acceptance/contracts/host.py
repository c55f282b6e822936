"""host.yml: what a machine's operator says about it. None of it is part of a training identity."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, ByteSize, Field, NonNegativeInt, PositiveInt, StringConstraints

from acceptance.contracts.base import FormatVersion
from acceptance.contracts.fields import Command, Duration, Name, Names, Section, Words, seconds_of

Query = Literal["memory", "load", "processes"]


class GpuLimits(Section):
    """When a GPU counts as free, and which ones runs may use."""

    max_used_memory: ByteSize = ByteSize(2**30)
    max_load: int = Field(10, ge=0, le=100)
    settle: Annotated[float, Field(ge=0, le=3600), BeforeValidator(seconds_of, str | float)] = 5
    ignore: list[Query] = []
    ci: list[NonNegativeInt | Annotated[str, StringConstraints(pattern=r"^(GPU|MIG)-\S+$")]] | None = None

    @property
    def for_people(self) -> "GpuLimits":
        """They may use every GPU."""
        return self.model_copy(update={"ci": None})


class Containers(Section):
    """How containers are started."""

    engine: Command | None = None
    options: Words = []
    gpu_access: Literal["cdi", "gpus"] | None = None
    install_network: Name = "host"


class Slurm(Section):
    """What `--executor slurm` asks of the cluster. Without a value, the cluster's default holds."""

    partition: Name | None = None
    account: Name | None = None
    qos: Name | None = None
    constraint: Name | None = None
    gpu_type: Name | None = None
    time_limit: Duration | None = None
    cpus_per_rank: PositiveInt = 1
    memory_per_rank: ByteSize | None = None
    options: Words = []
    file_delay: Duration = 90


class Proxy(Section):
    """For the runner, installs, models, indexes and GitHub."""

    url: Annotated[str, StringConstraints(pattern=r"^https?://\S+$")]
    bypass: Names = []


class Host(Section):
    """One machine's settings."""

    format: FormatVersion = 1
    gpus: GpuLimits = GpuLimits()
    containers: Containers = Containers()
    slurm: Slurm = Slurm()
    models: dict[Name, Name] = {}
    cache: Name | None = None
    model_cache: Name | None = None
    cache_limit: ByteSize = ByteSize(100 * 2**30)
    min_free: ByteSize | None = None
    proxy: Proxy | None = None
