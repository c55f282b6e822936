"""A chosen and a rejected answer to each prompt: DPO and its kin, ORPO, SimPO and reward models.

Shapes are in pairs P, sequences 2P, and tokens T.
"""

from functools import cached_property, partial

import torch
from torch.nn.functional import logsigmoid

from ..blame import NotUnderstoodError
from ..encoding import IGNORED
from ..preference import OBJECTIVES, Preference
from ..recipes.preference_arguments import preference_from
from ..replaying.passes import Passes
from ..subject.batch import Batch
from .custom import every_token
from .sft import Sft

_WITHOUT_REFERENCE = ("orpo", "simpo", "reward")
_BY_LENGTH = ("ipo", "sigmoid_norm", "orpo", "simpo")


def _log_odds(mean_logps: torch.Tensor) -> torch.Tensor:
    """Returns log(p / (1 - p)) for log p."""
    return mean_logps - torch.log1p(-mean_logps.exp())


def _losses_without_reference(
    settings: Preference, chosen: torch.Tensor, rejected: torch.Tensor
) -> torch.Tensor:
    margin = chosen - rejected
    if settings.loss == "orpo":
        # Hong et al. 2024, equation 7.
        return -settings.beta * logsigmoid(_log_odds(chosen) - _log_odds(rejected))
    if settings.loss == "simpo":
        # Meng et al. 2024, equation 6.
        logit = settings.beta * margin - settings.simpo_gamma
        flipped = settings.label_smoothing
        return -(1 - flipped) * logsigmoid(logit) - flipped * logsigmoid(-logit)
    # Bradley-Terry, with a pull of the rewards' sum towards zero.
    return -logsigmoid(margin) + settings.centring_weight * (chosen + rejected) ** 2


def pair_losses(settings: Preference, chosen: torch.Tensor, rejected: torch.Tensor) -> torch.Tensor:
    """Returns (P,) from the two sides' scores (P,).

    A score is a reward; or a mean log-probability; or for DPO's kin, log policy(y|x) - log reference(y|x).
    """
    if settings.loss in _WITHOUT_REFERENCE:
        return _losses_without_reference(settings, chosen, rejected)
    beta = settings.beta
    flipped = settings.label_smoothing
    margin = chosen - rejected
    if_right = -logsigmoid(beta * margin)
    if_flipped = -logsigmoid(-beta * margin)
    by_name = {
        # Rafailov et al. 2023, equation 7, with a chance that the label is flipped.
        "sigmoid": (1 - flipped) * if_right + flipped * if_flipped,
        "sigmoid_norm": if_right,
        # Chowdhury et al. 2024: the same without the bias that flipped labels bring.
        "robust": ((1 - flipped) * if_right - flipped * if_flipped) / (1 - 2 * flipped),
        # Liu et al. 2023.
        "hinge": (1 - beta * margin).clamp(min=0),
        # Chen et al. 2024.
        "nca_pair": -logsigmoid(beta * chosen)
        - (logsigmoid(-beta * chosen) + logsigmoid(-beta * rejected)) / 2,
        # D'Oosterlinck et al. 2024.
        "apo_zero": (-beta * chosen).sigmoid() + (beta * rejected).sigmoid(),
        "apo_down": (beta * chosen).sigmoid() + (-beta * margin).sigmoid(),
    }
    if settings.loss == "ipo":
        # Azar et al. 2023, equation 17.
        return (margin - 0.5 / beta) ** 2
    if settings.loss == "sppo_hard":
        # Wu et al. 2024.
        return (chosen - 0.5 / beta) ** 2 + (rejected + 0.5 / beta) ** 2
    return by_name[settings.loss]


class Pairs(Sft):
    default_objective = "batch-mean"

    def __init__(self, passes: Passes) -> None:
        super().__init__(passes)
        self._reference_logps: dict[int, torch.Tensor] = {}
        """(2P,) under the model as training found it, by the batch's id."""
        self._last_outputs: dict[int, torch.Tensor] = {}
        """What the last pass over each batch gave `_loss`."""

    @cached_property
    def settings(self) -> Preference:
        job = self.passes.job
        if job.preference:
            return Preference(**job.preference)
        return preference_from(job.objective, self.passes.training.statement.arguments | job.args)

    def prepare(self) -> None:
        passes = self.passes
        if self._reference_logps or self.settings.loss in _WITHOUT_REFERENCE:
            return
        passes.put(passes.initial)
        batches = [batch for snapshot in passes.snapshots for batch in snapshot.batches]
        if "evaluations" in passes.job.analyses:
            batches += [batch for evaluation in passes.training.evaluations for batch in evaluation.batches]
        with passes.in_mode(training=False):
            for batch in batches:
                self._reference_logps[id(batch)] = passes.token_logps(batch, batch.targets).sum(dim=1)

    def units(self, batch: Batch) -> int:
        if len(batch.ids) % 2:
            raise NotUnderstoodError("A micro-batch does not hold whole pairs. Set 'objective: custom'.")
        return len(batch.ids) // 2

    def _sides(self, batch: Batch) -> tuple[list[int], list[int]]:
        """Returns the chosen and the rejected sequences. Unless the data tells, the chosen come first."""
        count = self.units(batch)
        pairs = batch.pairs or [(at, count + at) for at in range(count)]
        return [pair[0] for pair in pairs], [pair[1] for pair in pairs]

    def _sft_loss(self, batch: Batch, token_losses: torch.Tensor, chosen: list[int]) -> torch.Tensor:
        """Returns the cross-entropy of the chosen sequences, averaged as the trainer is known to."""
        if self.settings.sft_mean_over == "all tokens":
            return token_losses[chosen].sum() / (every_token(batch)[chosen] != IGNORED).sum()
        is_answer = (batch.targets != IGNORED).to(token_losses.device)
        sums = (token_losses * is_answer).sum(dim=1)[chosen]
        lengths = is_answer.sum(dim=1).clamp(min=1)[chosen]
        if self.settings.sft_mean_over == "answer tokens":
            return sums.sum() / lengths.sum()
        return (sums / lengths).mean()

    def _loss_of_tokens(
        self, batch: Batch, token_losses: torch.Tensor, chosen: list[int], rejected: list[int]
    ) -> torch.Tensor:
        """Returns the sum over pairs, from each token's cross-entropy (2P, T)."""
        settings = self.settings
        is_answer = (batch.targets != IGNORED).to(token_losses.device)
        logps = -(token_losses * is_answer).sum(dim=1)
        if settings.loss not in _WITHOUT_REFERENCE:
            logps = logps - self._reference_logps[id(batch)].to(logps)
        if settings.loss in _BY_LENGTH:
            logps = logps / is_answer.sum(dim=1).clamp(min=1)
        losses = pair_losses(settings, logps[chosen], logps[rejected])
        return (losses + settings.sft_weight * self._sft_loss(batch, token_losses, chosen)).sum()

    def _loss(self, batch: Batch, outputs: torch.Tensor, *, swapped: bool = False) -> torch.Tensor:
        """`outputs` are a reward model's rewards (2P,), and otherwise each token's cross-entropy (2P, T)."""
        chosen, rejected = self._sides(batch)
        if swapped:
            chosen, rejected = rejected, chosen
        if self.settings.loss == "reward":
            return pair_losses(self.settings, outputs[chosen], outputs[rejected]).sum()
        return self._loss_of_tokens(batch, outputs, chosen, rejected)

    def _rewards(self, batch: Batch) -> torch.Tensor:
        """Returns (2P,): the score at each sequence's last token."""
        logits = self.logits(batch)
        values = self.passes.outputs.values
        is_text = torch.ones_like(batch.ids, dtype=torch.bool) if batch.mask is None else batch.mask != 0
        padding = self.passes.architecture.padding_token()
        if values is None and padding is not None:
            is_text = is_text & (batch.ids != padding)  # A classifier finds the end by its padding token.
        last = (is_text * torch.arange(is_text.shape[1])).argmax(dim=1)
        scores = logits[..., 0] if values is None else values
        return scores[range(len(last)), last.tolist()].float()

    def summed(self, batch: Batch) -> tuple[float, torch.Tensor]:
        if self.settings.loss == "reward":
            rewards = self._rewards(batch)
            exact = rewards.detach().cpu().double()
            loss = self._loss(batch, rewards)
        else:
            targets = every_token(batch) if self.settings.sft_mean_over == "all tokens" else batch.targets
            run = partial(self.logits, batch)
            exact, loss = self.passes.head.by_token(run, targets, partial(self._loss, batch))
        self._last_outputs[id(batch)] = exact
        return float(self._loss(batch, exact)), loss

    def weights(self, batches: list[Batch]) -> dict[str, list[float]]:
        means = super().weights(batches)["batch-mean"]
        objective = self.passes.job.objective
        return {"batch-mean": means} | ({objective: means} if objective in OBJECTIVES else {})

    def mistakes(self, batches: list[Batch]) -> dict[str, list[float]]:
        swapped = [self._loss(batch, self._last_outputs[id(batch)], swapped=True) for batch in batches]
        found = {"chosen and rejected exchanged": list(map(float, swapped))}
        if self.settings.loss not in _WITHOUT_REFERENCE:
            at_zero = float(pair_losses(self.settings, torch.zeros(1), torch.zeros(1)))
            found["a reference that moves with the policy"] = [
                at_zero * self.units(batch) for batch in batches
            ]
        return found

    @property
    def terms(self) -> dict[str, float]:
        settings = self.settings
        return {
            "beta": 0.0 if settings.loss == "reward" else settings.beta,
            "label smoothing": settings.label_smoothing,
            "cross-entropy at a weight": settings.sft_weight,
        }


TASK = Pairs
