"""RLOO (Ahmadian et al. 2024): a whole completion is one action, and the rest of its group is its baseline.

Shapes are in groups N, a group's completions G, and a completion's tokens L.
"""

import math

import torch

from ..observers.history import Snapshot
from ..replaying.passes import Passes
from ..rollouts.rollout import Rollout
from ..rollouts.table import Group
from .policy import Logps, Policy


class Rloo(Policy):
    default_objective = "rloo"
    has_separate_old_pass = True

    def __init__(self, passes: Passes) -> None:
        super().__init__(passes)
        self._kl: dict[Rollout, float] = {}
        """log old(completion) - log reference(completion)."""

    def _known_steps(self) -> list[Snapshot]:
        """With a KL term, a reward takes passes over its completion, so a whole round must be kept."""
        known = super()._known_steps()
        steps = {snapshot.facts.number for snapshot in known}

        def has_whole_rounds(snapshot: Snapshot) -> bool:
            rounds = {rollout.round for rollout in self.rollouts_in(snapshot.facts.number)}
            return all(steps & set(one.trained_in) for moment in rounds for one in self.table.rounds[moment])

        return list(filter(has_whole_rounds, known)) if self.variant.beta else known

    def prepare(self) -> None:
        super().prepare()
        if self._kl or not self.variant.beta:
            return
        rollouts = [rollout for of_round in self.table.rounds.values() for rollout in of_round]
        own = {}
        for batch in (batch for snapshot in self.known for batch in snapshot.batches):
            for use in self.uses(batch):
                fixed = self.fixed_logps(batch, use)
                own[rollouts.index(use.rollout)] = float((fixed.old - fixed.reference).sum())
        self._kl = {rollouts[at]: kl for some in self.passes.peers.gather(own) for at, kl in some.items()}

    def advantages(self, groups: list[Group]) -> torch.Tensor:
        """A = R - mean of the other G - 1, where R = reward - beta * KL."""
        settings = self.variant
        rewards = self.rewards(groups)
        if settings.reward_range:
            rewards = rewards.clamp(*settings.reward_range)
        if settings.beta:
            kl = torch.tensor([[self._kl[one] for one in group] for group in groups], dtype=torch.float64)
            rewards = rewards - settings.beta * kl
        others = (rewards.sum(dim=1, keepdim=True) - rewards) / (rewards.shape[1] - 1)
        advantages = rewards - others
        if settings.scale_rewards == "none":
            return advantages
        return advantages / (advantages.std(correction=settings.std_correction) + settings.std_epsilon)

    def log_ratios(self, logps: torch.Tensor, old: torch.Tensor) -> torch.Tensor:
        return (logps - old).sum(dim=0, keepdim=True)

    def ratio_rounding(self, tokens: int) -> float:
        return self.rounding * math.sqrt(tokens)

    def loss_of(self, logps: torch.Tensor, fixed: Logps, advantage: float) -> torch.Tensor:
        """-min(r * A, clip(r) * A), with r = policy(completion) / old(completion)."""
        return -self.clipped_objective(logps, fixed, advantage).sum()


TASK = Rloo
