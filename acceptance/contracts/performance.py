"""The config's sections for speed, memory and the comparison with the last release."""

from typing import Annotated

from pydantic import ByteSize, Field, model_validator

from acceptance.contracts.comparing import is_exact
from acceptance.contracts.fields import Duration, Requirements, Section

Length = Annotated[int, Field(ge=64, le=2**20)]
Share = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Perf(Section):
    """The launches behind perf.throughput and perf.memory."""

    lengths: list[Length] = Field([256], min_length=1, max_length=16)
    steps: int = Field(10, ge=3, le=1000)
    warm_up: int = Field(3, ge=1, le=1000)


class Baseline(Section):
    """The release whose speed and memory baseline.drift compares with."""

    releases: Requirements = []

    @model_validator(mode="after")
    def _exact(self) -> "Baseline":
        if not all(map(is_exact, self.releases)):
            raise ValueError("'releases' takes exact versions, like peft==0.17.1.")
        return self


class Limits(Section):
    """What each rank may cost."""

    min_tokens_per_second: Share | None = None
    max_step_time: Duration | None = None
    max_allocated_memory: ByteSize | None = None
    max_reserved_memory: ByteSize | None = None
    max_host_memory: ByteSize | None = None
    max_growth_per_step: ByteSize | None = None


class Budgets(Limits):
    """Limits for every length, for single lengths, and against the last release."""

    at: dict[Length, Limits] = {}
    max_loss_drift: Share | None = None
    max_gradient_drift: Share | None = None
    max_slowdown: Share = 0.25
    max_memory_increase: Share = 0.15

    @property
    def limit_gpu_memory(self) -> bool:
        every = (self, *self.at.values())
        return any(
            own.max_allocated_memory is not None or own.max_reserved_memory is not None for own in every
        )

    @property
    def limit_drift(self) -> bool:
        return bool(self.model_fields_set - {"at", *Limits.model_fields})

    def limit(self, name: str, length: int | None) -> float | None:
        own: float | None = getattr(self.at.get(length or 0, self), name)
        return getattr(self, name) if own is None else own
