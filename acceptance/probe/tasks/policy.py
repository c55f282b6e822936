"""What the policy-gradient losses share: rollouts, the policy that sampled them, and the clipped ratio.

Shapes are in rows B, positions T, and a completion's tokens L.
"""

import math
from abc import abstractmethod
from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch

from .. import wire
from ..blame import NotUnderstoodError
from ..encoding import IGNORED
from ..objectives import PolicyLoss
from ..observers.history import Snapshot
from ..recipes.objective_arguments import policy_conventions, reports_its_sampling, sampler_from
from ..replaying.passes import Passes
from ..rollouts.rollout import Rollout, Use
from ..rollouts.table import Group, Table
from ..subject.batch import Batch
from ..tensors import Tensors
from . import SECOND_PASS_WITH_DROPOUT
from .sft import Sft

_LEAST_ROUNDING = 1e-5
NO_ADVANTAGE = (
    "In every group all completions got the same reward, so all advantages are zero and the run proves "
    "nothing. Use a reward that tells this model's completions apart, such as the built-in one."
)
_NO_WHOLE_ROUND = (
    "No step with an advantage has all of its rollouts known. If data.rollouts passed, train for at least "
    "one whole round of sampling."
)


class Logps(NamedTuple):
    """(L,) each: a completion's log-probabilities that take no part in the gradient."""

    at_step: torch.Tensor
    """Under the weights of the step that trains on it."""
    old: torch.Tensor
    """Under those that sampled it."""
    reference: torch.Tensor
    """Under those that training began with."""


def has_advantage(group: Group) -> bool:
    return not math.isclose(min(one.reward for one in group), max(one.reward for one in group), abs_tol=1e-6)


class Policy(Sft):
    variant: PolicyLoss
    has_separate_old_pass = False
    """Whether trainers compute the old policy's log-probabilities in a pass of their own in any case."""

    def __init__(self, passes: Passes) -> None:
        super().__init__(passes)
        reported = passes.training.statement.arguments
        stated = passes.job.loss_settings
        self.sampler = sampler_from(reported | stated)
        self._conventions = policy_conventions(self.default_objective, reported, stated)
        self.variant = self._conventions[0]
        self._logps: dict[tuple[int, int], torch.Tensor] = {}
        """(B, T), by the batch's id and the step of the weights. The reference's is step 0."""
        self._step_of = {id(batch): one.facts.number for one in passes.snapshots for batch in one.batches}
        self._last_losses: dict[int, torch.Tensor] = {}
        """(B, T): each token's cross-entropy in the last pass over a batch."""
        self._as_reinforce = False
        self._advantages: dict[PolicyLoss, dict[Rollout, float]] = {}

    # What an objective supplies.

    @abstractmethod
    def advantages(self, groups: list[Group]) -> torch.Tensor:
        """Returns (groups, completions in each) for one round."""

    @abstractmethod
    def log_ratios(self, logps: torch.Tensor, old: torch.Tensor) -> torch.Tensor:
        """Returns the logarithms of the ratios that are clipped: (L,), or (1,) for a whole completion."""

    @abstractmethod
    def loss_of(self, logps: torch.Tensor, fixed: Logps, advantage: float) -> torch.Tensor:
        """Returns one completion's term, from its log-probabilities (L,)."""

    # The rollouts.

    @cached_property
    def table(self) -> Table:
        table = Table(self.passes, self.sampler, self.variant)
        table.add_rewards()
        return table

    def uses(self, batch: Batch) -> list[Use]:
        return self.table.uses[id(batch)]

    def units(self, batch: Batch) -> int:
        return len(self.uses(batch))

    def step_of(self, batch: Batch) -> int:
        return self._step_of[id(batch)]

    def rollouts_in(self, step: int) -> list[Rollout]:
        """Returns those of all ranks."""
        return [one for rollouts in self.table.rounds.values() for one in rollouts if step in one.trained_in]

    def counted(self, rollout: Rollout) -> torch.Tensor:
        """Returns (L,): which of the completion's tokens count."""
        tokens = torch.tensor(rollout.completion)
        counts = torch.full(tokens.shape, not self.table.is_masked(rollout))
        tokenizer = self.table.prompts.tokenizer
        if self.variant.learns_padding_token or tokenizer.pad == tokenizer.eos:
            return counts
        return counts & (tokens != tokenizer.pad)

    def targets(self, batch: Batch) -> torch.Tensor:
        targets = torch.full_like(batch.ids, IGNORED)
        for use in self.uses(batch):
            if not self.table.is_masked(use.rollout):
                targets[use.row, use.logits] = torch.tensor(use.rollout.completion)
        return targets

    def rewards(self, groups: list[Group]) -> torch.Tensor:
        """Returns (groups, completions in each)."""
        shows = self.variant.shows_special_tokens
        rewards = [
            [one.reward_with_special_tokens if shows else one.reward for one in group] for group in groups
        ]
        return torch.tensor(rewards, dtype=torch.float64)

    def advantage(self, rollout: Rollout) -> float:
        known = self._advantages.setdefault(self.variant, {})
        if rollout not in known:
            groups = self.table.groups[rollout.round]
            for group, advantages in zip(groups, self.advantages(groups).tolist(), strict=True):
                known.update(zip(group, advantages, strict=True))
        return known[rollout]

    def teaches(self, step: int) -> bool:
        groups = (group for of_round in self.table.groups.values() for group in of_round)
        return any(
            step in rollout.trained_in and not self.table.is_masked(rollout)
            for group in filter(has_advantage, groups)
            for rollout in group
        )

    # The policies that take no part in the gradient.

    def _sampling_step(self, rollout: Rollout) -> int:
        """A step that an fp16 scaler skipped has the weights of the next."""
        made = (step.number for step in self.passes.training.steps if step.skipped_at_scale is None)
        return next((number for number in made if number >= rollout.round[0]), rollout.round[0])

    def _known_steps(self) -> list[Snapshot]:
        """Their rollouts, and the weights that sampled them, must all be known."""
        kept = set(self._step_of.values())
        return [
            snapshot
            for snapshot in self.passes.snapshots
            if snapshot.batches
            and snapshot.facts.number not in self.table.spoilt_steps
            and all(
                rollout.round in self.table.groups and self._sampling_step(rollout) in kept
                for rollout in self.rollouts_in(snapshot.facts.number)
            )
        ]

    def _put(self, step: int) -> None:
        values: dict[int, Tensors] = {one.facts.number: one.values for one in self.passes.snapshots}
        self.passes.put(values.get(step, self.passes.initial))

    def prepare(self) -> None:
        if self._logps:
            return
        with self.passes.in_mode(training=True):
            for snapshot in self.known:
                number = snapshot.facts.number
                steps = {number, *map(self._sampling_step, self.rollouts_in(number))}
                for step in sorted(steps | {0} if self.variant.beta else steps):
                    self._put(step)
                    for batch in snapshot.batches:
                        self._logps[id(batch), step] = self.passes.token_logps(
                            batch, self.targets(batch), self.sampler.temperature
                        )

    def fixed_logps(self, batch: Batch, use: Use) -> Logps:
        """Returns them for the tokens that count."""
        step = self.step_of(batch)
        steps = (step, self._sampling_step(use.rollout), 0 if self.variant.beta else step)
        return Logps(*(self.of_completion(self._logps[id(batch), at], use) for at in steps))

    def of_completion(self, by_position: torch.Tensor, use: Use) -> torch.Tensor:
        """From (B, T) to (L,)."""
        values = by_position[use.row, use.logits]
        return values[self.counted(use.rollout)[: len(values)].to(values.device)]

    def _is_off_policy(self, snapshot: Snapshot) -> bool:
        number = snapshot.facts.number
        return any(self._sampling_step(rollout) != number for rollout in self.rollouts_in(number))

    def replayable(self) -> list[Snapshot]:
        """In a step with no advantage the gradient is rounding alone."""
        telling = [one for one in self.known if self.teaches(one.facts.number)]
        if not telling:
            has_none = self.table.groups and not any(map(self.teaches, self._step_of.values()))
            raise NotUnderstoodError(NO_ADVANTAGE if has_none else _NO_WHOLE_ROUND)
        has_old_pass = self.has_separate_old_pass or any(map(self._is_off_policy, self.known))
        dropout = self.passes.training.dropout
        if (has_old_pass and dropout) or (self.variant.beta and "model" in dropout):
            raise NotUnderstoodError(SECOND_PASS_WITH_DROPOUT)
        return telling

    def variants(self, batches: list[Batch]) -> list[Any]:
        pad = self.table.prompts.tokenizer.pad
        rounds = {rollout.round for rollout in self.rollouts_in(self.step_of(batches[0]))}
        rollouts = [rollout for moment in rounds for rollout in self.table.rounds[moment]]
        has_padding = any(pad in rollout.completion for rollout in rollouts)
        has_special_tokens = any(one.reward != one.reward_with_special_tokens for one in rollouts)
        return [
            variant
            for variant in self._conventions
            if variant.learns_padding_token or has_padding
            if has_special_tokens or not variant.shows_special_tokens
        ]

    # The loss.

    def clipped_objective(self, logps: torch.Tensor, fixed: Logps, advantage: float) -> torch.Tensor:
        """Returns PPO's min(r * A, clip(r, 1 - low, 1 + high) * A) for each ratio r.

        Which ratios are clipped is settled at the step's own weights, so that the loss is smooth around them.
        """
        if self._as_reinforce:
            return advantage * self.log_ratios(logps, torch.zeros_like(logps))
        ratios = self.log_ratios(logps, fixed.old.to(logps)).exp()
        at_step = self.log_ratios(fixed.at_step, fixed.old).exp().to(logps.device)
        lowest, highest = self._limits(advantage)
        is_clipped = (at_step < lowest) | (at_step > highest)
        return advantage * torch.where(is_clipped, at_step.clamp(lowest, highest).to(ratios), ratios)

    def _limits(self, advantage: float) -> tuple[float, float]:
        """The minimum clips a ratio only on the side on which it would gain."""
        if advantage > 0:
            return 0.0, 1 + self.variant.clip_high
        return 1 - self.variant.clip_low, self.variant.largest_ratio or math.inf

    def _loss(self, batch: Batch, token_losses: torch.Tensor, *, sign: int = 1) -> torch.Tensor:
        total = 0 * token_losses.sum()
        for use in self.uses(batch):
            logps = -self.of_completion(token_losses, use)
            advantage = sign * self.advantage(use.rollout)
            total = total + self.loss_of(logps, self.fixed_logps(batch, use), advantage)
        return total

    def summed(self, batch: Batch) -> tuple[float, torch.Tensor]:
        exact, loss = self.passes.head.by_token(
            partial(self.logits, batch),
            self.targets(batch),
            partial(self._loss, batch),
            temperature=self.sampler.temperature,
        )
        self._last_losses[id(batch)] = exact
        return float(self._loss(batch, exact)), loss

    def weights(self, batches: list[Batch]) -> dict[str, list[float]]:
        return {self.default_objective: super().weights(batches)["batch-mean"]}

    def mistakes(self, batches: list[Batch]) -> dict[str, list[float]]:
        negated = [float(self._loss(batch, self._last_losses[id(batch)], sign=-1)) for batch in batches]
        return {"the advantages negated": negated}

    @property
    def terms(self) -> dict[str, float]:
        temperature = self.sampler.temperature
        return {"a KL weight": self.variant.beta, "a temperature": 0.0 if temperature == 1 else temperature}

    # How exactly a trainer can be held to it.

    @cached_property
    def rounding(self) -> float:
        """How far two passes may differ in one token's log-probability."""
        training = self.passes.training
        dtype = torch.float16 if training.setup.tf32 else training.compute_dtype
        return max(4 * float(torch.finfo(dtype).eps), _LEAST_ROUNDING)

    def ratio_rounding(self, tokens: int) -> float:
        return self.rounding

    def ratios_in(self, batches: list[Batch]) -> Iterator[tuple[torch.Tensor, Rollout]]:
        for batch in batches:
            for use in self.uses(batch):
                fixed = self.fixed_logps(batch, use)
                if len(fixed.old):
                    yield self.log_ratios(fixed.at_step, fixed.old).exp(), use.rollout

    def margins(self, batches: list[Batch]) -> wire.Margins:
        """A ratio within rounding of its limit may be clipped in one pass and not in another.

        The terms' gradients are about at right angles, so their squares add up.
        """
        doubtful = 0.0
        unclipped = 0.0
        clipped = 0
        for ratios, rollout in self.ratios_in(batches):
            advantage = self.advantage(rollout)
            lowest, highest = self._limits(advantage)
            rounding = self.ratio_rounding(len(rollout.completion))
            is_near = ((ratios - lowest).abs() < rounding) | ((ratios - highest).abs() < rounding)
            is_free = (ratios >= lowest) & (ratios <= highest)
            doubtful += advantage**2 * float(is_near.double().mean())
            doubtful += (advantage * rounding) ** 2 * self.has_separate_old_pass
            unclipped += advantage**2 * float((is_free | is_near).double().mean())
            clipped += int((~is_free).sum()) if advantage else 0
        total = self.passes.peers.total
        weights = self.weights(batches)[self.default_objective]
        size = sum(weight * self._size(batch) for weight, batch in zip(weights, batches, strict=True))
        uncertainty = math.sqrt(total(doubtful) / max(total(unclipped), 1e-30))
        return wire.Margins(
            size=total(size),
            uncertainty=uncertainty,
            clipped=int(total(clipped)),
            reinforce=self._reinforce(batches, weights),
        )

    def _reinforce(self, batches: list[Batch], weights: list[float]) -> float | None:
        """Returns the loss with log policy in the place of the ratio. On policy, it has the same gradient."""
        if reports_its_sampling(self.passes.training.statement.arguments):
            return None
        self._as_reinforce = True
        sums = [float(self._loss(batch, self._last_losses[id(batch)])) for batch in batches]
        self._as_reinforce = False
        return self.passes.peers.total(sum(weight * loss for weight, loss in zip(weights, sums, strict=True)))

    def _size(self, batch: Batch) -> float:
        """Returns what the loss would be if its terms did not cancel."""
        size = 0.0
        for use in self.uses(batch):
            fixed = self.fixed_logps(batch, use)
            size += abs(float(self.loss_of(fixed.at_step, fixed, self.advantage(use.rollout))))
        return size
