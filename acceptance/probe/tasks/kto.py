"""KTO (Ethayarajh et al. 2024): each answer is desirable or not, and stands alone.

Shapes are in rows B and tokens T.
"""

import math
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch

from ..blame import NotUnderstoodError
from ..encoding import IGNORED
from ..job import read_rows
from ..objectives import KtoLoss
from ..observers.history import Snapshot
from ..recipes.objective_arguments import kto_loss_from
from ..replaying.passes import Passes
from ..subject.batch import Batch
from . import SECOND_PASS_WITH_DROPOUT
from .sft import Sft

_UNKNOWN_ROW = (
    "A sequence could not be told from other rows, so its label is not known. Use rows that differ within "
    "their first tokens, or a higher length limit."
)
_CUT = "Prompts were cut, so the pairs of the KL estimate are not known. Raise the length limit."


def kto_losses(
    settings: KtoLoss, rewards: torch.Tensor, kl: float, is_desirable: torch.Tensor
) -> torch.Tensor:
    """Returns (B,) from r = log policy(y|x) - log reference(y|x), and the estimate z of their KL divergence.

    desirable:    weight * (1 - sigmoid(beta * (r - z)))
    undesirable:  weight * (1 - sigmoid(beta * (z - r)))
    """
    value = (settings.beta * (rewards - kl)).sigmoid()
    return torch.where(
        is_desirable, settings.desirable_weight * (1 - value), settings.undesirable_weight * value
    )


def _attended(batch: Batch, row: int) -> torch.Tensor:
    """Returns the positions of a row that are not padding."""
    return torch.arange(batch.ids.shape[1]) if batch.mask is None else batch.mask[row].nonzero().flatten()


def _prompts_and_answers(batch: Batch) -> list[tuple[torch.Tensor, torch.Tensor]]:
    parts = []
    for row, targets in enumerate(batch.targets):
        places = _attended(batch, row)
        learnt = (targets != IGNORED).nonzero().flatten()
        start = int(learnt[0]) + 1 if len(learnt) else batch.ids.shape[1]
        parts.append((batch.ids[row, places[places < start]], targets[learnt]))
    return parts


def _after_the_prompts(call: Batch, prompts: list[torch.Tensor]) -> Batch | None:
    """Returns the call with labels on all that follows those prompts, if its rows begin with them."""
    if len(call.ids) != len(prompts):
        return None
    labels = torch.full_like(call.ids, IGNORED)
    for row, prompt in enumerate(prompts):
        places = _attended(call, row)
        if not call.ids[row, places[: len(prompt)]].equal(prompt):
            return None
        labels[row, places[len(prompt) :]] = call.ids[row, places[len(prompt) :]]
    return replace(call, labels=labels, aligned=None)


class Kto(Sft):
    default_objective = "kto"
    variant: KtoLoss

    def __init__(self, passes: Passes) -> None:
        super().__init__(passes)
        self._settings = kto_loss_from(passes.training.statement.arguments | passes.job.loss_settings)
        self.variant = self._settings
        self._reference_logps: dict[int, torch.Tensor] = {}
        """(B,) under the model as training found it, by the batch's id."""
        self._kl: dict[int, list[float]] = {}
        """Each rank's estimate, by the id of this rank's batch."""
        self._last_losses: dict[int, torch.Tensor] = {}

    @cached_property
    def _labels(self) -> list[bool]:
        return [row["kto_tag"] for row in read_rows(self.passes.job.data)]

    def _is_desirable(self, batch: Batch) -> torch.Tensor:
        if not self.passes.job.given_data:
            raise NotUnderstoodError(
                "KTO's labels are read from the case's rows. Train on them, and offer 'data'."
            )
        if len(batch.rows) != len(batch.ids) or min(batch.rows) < 0:
            raise NotUnderstoodError(_UNKNOWN_ROW)
        return torch.tensor([self._labels[row] for row in batch.rows])

    def _logps(self, batch: Batch) -> torch.Tensor:
        return self.passes.token_logps(batch, batch.targets).sum(dim=1)

    def _mismatched(self, batch: Batch) -> Batch:
        """Returns the batch's prompts with other rows' answers: those that the trainer took, if it did."""
        parts = _prompts_and_answers(batch)
        prompts = [prompt for prompt, _ in parts]
        for call in batch.calls_without_gradients:
            found = None if call.ids.equal(batch.ids) else _after_the_prompts(call, prompts)
            if found is not None:
                return found
        limit = self.passes.setting("max_length") or math.inf
        if len(prompts) > 1 and any(call.ids.shape[1] >= limit for call in batch.calls_without_gradients):
            raise NotUnderstoodError(_CUT)
        rows = [torch.cat([prompt, parts[row - 1][1]]) for row, prompt in enumerate(prompts)]
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
        mask = torch.nn.utils.rnn.pad_sequence(list(map(torch.ones_like, rows)), batch_first=True)
        made = _after_the_prompts(self.passes.architecture.sample(batch, ids, mask), prompts)
        assert made is not None
        return made

    def prepare(self) -> None:
        """z is the mean of r over mismatched pairs on all ranks. It takes no part in the gradient."""
        if self._reference_logps:
            return
        passes = self.passes
        with passes.in_mode(training=False):
            for snapshot in passes.snapshots:
                mismatched = list(map(self._mismatched, snapshot.batches))
                passes.put(snapshot.values)
                under_policy = list(map(self._logps, mismatched))
                passes.put(passes.initial)
                for batch, other, logps in zip(snapshot.batches, mismatched, under_policy, strict=True):
                    self._reference_logps[id(batch)] = self._logps(batch)
                    self._kl[id(batch)] = passes.peers.gather(float((logps - self._logps(other)).mean()))

    def replayable(self) -> list[Snapshot]:
        if self.passes.training.dropout and self._settings.loss_type == "kto":
            raise NotUnderstoodError(SECOND_PASS_WITH_DROPOUT)
        return super().replayable()

    def variants(self, batches: list[Batch]) -> list[Any]:
        """A loop may estimate z on each rank alone. At an epoch's end, accelerate gathers only some."""
        job = self.passes.job
        subsets: list[tuple[int, ...] | None] = [None]
        if not self.passes.training.statement.report:
            subsets += [(job.rank,)] * (job.world_size > 1)
        else:
            full = max(size for step in self.passes.training.steps for size in step.batch_sizes)
            remainder = len(self._labels) % (full * job.world_size)
            subsets += [tuple(range(remainder))] * (0 < remainder < job.world_size)
        return [replace(self._settings, kl_ranks=ranks) for ranks in subsets]

    def units(self, batch: Batch) -> int:
        return len(batch.ids)

    def _loss(self, batch: Batch, token_losses: torch.Tensor, *, swapped: bool = False) -> torch.Tensor:
        """Returns the sum over rows, from each token's cross-entropy (B, T)."""
        settings = self.variant
        is_desirable = (self._is_desirable(batch) ^ swapped).to(token_losses.device)
        logps = -token_losses.sum(dim=1)
        estimates = self._kl[id(batch)]
        estimates = [estimates[rank] for rank in settings.kl_ranks or range(len(estimates))]
        kl = max(sum(estimates) / len(estimates), 0) if settings.loss_type == "kto" else 0.0
        rewards = logps - self._reference_logps[id(batch)].to(logps)
        total = kto_losses(settings, rewards, kl, is_desirable).sum()
        if not (settings.sft_weight and is_desirable.any()):
            return total
        # LLaMA-Factory divides this mean by the share of desirable rows.
        lengths = (batch.targets != IGNORED).sum(dim=1).to(logps)
        cross_entropy = (-logps / lengths)[is_desirable].mean() / is_desirable.to(logps).mean()
        return total + len(logps) * settings.sft_weight * cross_entropy

    def summed(self, batch: Batch) -> tuple[float, torch.Tensor]:
        run = partial(self.logits, batch)
        exact, loss = self.passes.head.by_token(run, batch.targets, partial(self._loss, batch))
        self._last_losses[id(batch)] = exact
        return float(self._loss(batch, exact)), loss

    def weights(self, batches: list[Batch]) -> dict[str, list[float]]:
        return {"kto": super().weights(batches)["batch-mean"]}

    def mistakes(self, batches: list[Batch]) -> dict[str, list[float]]:
        swapped = [float(self._loss(batch, self._last_losses[id(batch)], swapped=True)) for batch in batches]
        return {"desirable and undesirable exchanged": swapped}

    @property
    def terms(self) -> dict[str, float]:
        return {"beta": self.variant.beta, "cross-entropy at a weight": self.variant.sft_weight}


TASK = Kto
