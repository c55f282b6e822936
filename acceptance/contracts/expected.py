"""What a run should do, in our words. Its recipe derives it from the case; it is never stored."""

from dataclasses import dataclass
from typing import Literal

from acceptance.contracts.config import Objective, Sharding


@dataclass(frozen=True)
class Unknown:
    """In the place of a value. A check that needs the value does not apply, and gives this reason."""

    reason: str = ""

    def __bool__(self) -> Literal[False]:
        return False


UNSTATED = Unknown("The case does not state it.")
Premise = Literal[True] | Unknown


def unless(condition: object, reason: str) -> Premise:
    return Unknown(reason) if condition else True


@dataclass(frozen=True)
class Supervision:
    prompts: bool = False
    last_answer_only: bool = False
    own_template: bool = False
    """It may teach a lead-in such as an empty thought, or end an answer its own way."""
    may_cut: bool = False


@dataclass(frozen=True)
class Adapter:
    rank: int
    scaling: float
    dropout: float
    targets: list[str] | Literal["all-linear"] | None


@dataclass(frozen=True)
class Expected:
    # What is computed.
    task: str | Unknown = "sft"
    """The probe's module of that name says what a batch means."""
    objective: Objective | Unknown = "token-mean"
    may_sum_over_ranks: bool = False
    true_gradient: Premise = True
    dtypes: tuple[str, ...] | Unknown = UNSTATED
    sharding: Sharding | Unknown = UNSTATED
    kt: bool | Unknown = UNSTATED
    checkpointing: bool = False
    deterministic: Premise = UNSTATED
    """In training mode too."""

    # The model and the adapter.
    given_model: Premise = True
    unquantised: Premise = True
    quantised_on_loading: bool = False
    base_as_stored: Premise = True
    model_as_stored: Premise = True
    layers_as_stored: Premise = True
    starts_plain: Premise = True
    adapter: Adapter | Unknown = UNSTATED
    saves_peft: Premise = True
    mergeable: Premise = True

    # The data.
    given_data: Premise = True
    supervision: Supervision | Unknown = UNSTATED
    every_row: Premise = True
    shuffles: bool = False
    drops_last: bool | Unknown = UNSTATED
    full_windows: bool = False
    """Whether there is enough data for a step to take all its micro-batches."""

    # The steps.
    steps: int | Unknown = UNSTATED
    epochs: float = 0
    ends_with_epochs: bool = False
    accumulation: int | Unknown = UNSTATED
    clip: float | Unknown = UNSTATED
    learns: Premise = True
    warms_up: bool | Unknown = UNSTATED
    schedule: tuple[str, float] | Unknown = UNSTATED
    """Its shape and its peak, where all groups of the optimizer share them."""
    adam: bool = False
    plain_adam: bool = False
    """With no rules of its own for some tensors."""
    reports_steps: bool = False
    logs_losses: bool = False
    checkpoints: Premise = True
    resumes: Premise = True
    resumes_data: Premise = True

    # What follows from the case, whatever its recipe.
    several_ranks: Premise = True
    whole_sequences: Premise = True
    has_baseline: Premise = True
