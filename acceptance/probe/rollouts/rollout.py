"""One completion of a prompt, and each place where it was trained on."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ..observers.sampling import Moment

Tokens = tuple[int, ...]


@dataclass(eq=False)
class Rollout:
    prompt: Tokens
    """Without padding."""
    completion: Tokens
    """With its end token, if it has one."""
    round: Moment
    """When it was sampled."""
    has_ended: bool
    """False if it was cut off."""
    sampled_logps: list[float] | None = None
    """Each token's log-probability in the sampler, if that was seen."""
    had_every_token: bool = True
    """Whether those are of the whole vocabulary."""
    generation: tuple[int, int] | None = None
    """The rank and the number of the sampler's run."""
    padding_removed: int = 0
    """How many sampled padding tokens the trainer took out of it."""
    trained_in: list[int] = field(default_factory=list)
    """A step for each time."""
    reward: float = 0.0
    reward_with_special_tokens: float = 0.0
    """If its text has them, all but padding and the end token."""


class Sequence(NamedTuple):
    """A row of a micro-batch, or one of the sequences that are packed into it. It has no left padding."""

    moment: Moment
    row: int
    start: int
    tokens: Tokens
    attended: tuple[bool, ...]
    learnt: tuple[bool, ...]
    """Whether the loss had a gradient at the logits that follow each token. Empty if that was not seen."""


class Use(NamedTuple):
    """Where a rollout stands in a micro-batch."""

    rollout: Rollout
    row: int
    logits: slice
    """The positions whose logits predict its completion."""
