"""GRPO (Shao et al. 2024), with the averages of DAPO (Yu et al. 2025) and Dr. GRPO (Liu et al. 2025).

Shapes are in groups N, a group's completions G, and a completion's tokens L.
"""

import torch

from ..blame import NotUnderstoodError
from ..rollouts.rollout import Rollout
from ..rollouts.table import Group
from ..subject.batch import Batch
from .policy import Logps, Policy


class Grpo(Policy):
    default_objective = "grpo"

    def advantages(self, groups: list[Group]) -> torch.Tensor:
        """A = (r - mean of the group) / (standard deviation + epsilon)."""
        settings = self.variant
        rewards = self.rewards(groups)
        centred = rewards - rewards.mean(dim=1, keepdim=True)
        if settings.scale_rewards == "none":
            return centred
        over = 1 if settings.scale_rewards == "group" else (0, 1)
        spread = rewards.std(dim=over, correction=settings.std_correction, keepdim=True)
        return centred / (spread + settings.std_epsilon)

    def log_ratios(self, logps: torch.Tensor, old: torch.Tensor) -> torch.Tensor:
        by_token = logps - old
        if self.variant.ratio_by_sequence:  # Zheng et al. 2025, equation 7.
            return by_token.mean().expand_as(by_token)
        return by_token

    def loss_of(self, logps: torch.Tensor, fixed: Logps, advantage: float) -> torch.Tensor:
        """For each token: -min(r * A, clip(r) * A) + beta * (q - log q - 1), with q = reference / policy."""
        settings = self.variant
        if not len(logps):
            return logps.sum()
        log_q = fixed.reference.to(logps) - logps
        kl = log_q.exp() - log_q - 1
        if settings.weighs_kl_by_ratio:
            kl = kl * (logps - fixed.old.to(logps)).exp()
        losses = settings.beta * kl - self.clipped_objective(logps, fixed, advantage)
        return losses.mean() if settings.loss_type == "grpo" else losses.sum()

    def _tokens(self, rollouts: list[Rollout]) -> int:
        return max(sum(int(self.counted(rollout).sum()) for rollout in rollouts), 1)

    def _tokens_for_each_completion(self, batch: Batch, step: list[Rollout]) -> float:
        """Returns what a completion's summed loss is divided by, before the mean over completions."""
        rollouts = [use.rollout for use in self.uses(batch)]
        kind = self.variant.loss_type
        if kind == "grpo" or not rollouts:
            return 1.0
        if kind == "dr_grpo":
            if not self.sampler.max_completion_length:
                raise NotUnderstoodError("Dr. GRPO divides by 'max_completion_length'. State it in 'args'.")
            return self.sampler.max_completion_length
        among = {"bnpo": rollouts, "dapo": self.table.rounds[rollouts[0].round], "dapo by step": step}[kind]
        return self._tokens(among) / len(among)

    def weights(self, batches: list[Batch]) -> dict[str, list[float]]:
        number = self.step_of(batches[0])
        step = [one for one in self.rollouts_in(number) for _ in range(one.trained_in.count(number))]
        if self.variant.loss_type.startswith("dapo"):
            means = [1 / max(len(step), 1)] * len(batches)
        else:
            means = super().weights(batches)["grpo"]
        lengths = [self._tokens_for_each_completion(batch, step) for batch in batches]
        return {"grpo": [mean / length for mean, length in zip(means, lengths, strict=True)]}


TASK = Grpo
