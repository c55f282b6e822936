"""A chosen and a rejected answer to each prompt: DPO and its kin, ORPO, SimPO and reward models."""

from functools import cached_property, partial

import torch
from torch.nn.functional import logsigmoid

from ..encoding import IGNORED
from ..observers.batches import Batch
from ..preference import OBJECTIVES, Preference, from_trl
from .custom import every_token
from .sft import Sft

_WITHOUT_REFERENCE = ("orpo", "simpo", "reward")
_BY_LENGTH = ("ipo", "sigmoid_norm", "orpo", "simpo")


def _losses(settings: Preference, chosen: torch.Tensor, rejected: torch.Tensor) -> torch.Tensor:
    """Of each pair. The scores are rewards, log-probabilities, or their excess over the reference's."""
    beta, flipped, gap = settings.beta, settings.smoothing, chosen - rejected

    def smoothed(logit: torch.Tensor, sign: int = 1) -> torch.Tensor:
        return -(1 - flipped) * logsigmoid(logit) - sign * flipped * logsigmoid(-logit)

    def log_odds(mean: torch.Tensor) -> torch.Tensor:
        return mean - torch.log1p(-mean.exp())

    formulas = {
        "sigmoid": lambda: smoothed(beta * gap),
        "sigmoid_norm": lambda: -logsigmoid(beta * gap),
        "robust": lambda: smoothed(beta * gap, -1) / (1 - 2 * flipped),
        "hinge": lambda: (1 - beta * gap).clamp(min=0),
        "ipo": lambda: (gap - 0.5 / beta) ** 2,
        "nca_pair": lambda: (
            -logsigmoid(beta * chosen) - (logsigmoid(-beta * chosen) + logsigmoid(-beta * rejected)) / 2
        ),
        "sppo_hard": lambda: (chosen - 0.5 / beta) ** 2 + (rejected + 0.5 / beta) ** 2,
        "apo_zero": lambda: (-beta * chosen).sigmoid() + (beta * rejected).sigmoid(),
        "apo_down": lambda: (beta * chosen).sigmoid() + (-beta * gap).sigmoid(),
        "orpo": lambda: -beta * logsigmoid(log_odds(chosen) - log_odds(rejected)),
        "simpo": lambda: smoothed(beta * gap - settings.margin),
        "reward": lambda: -logsigmoid(gap) + settings.centring * (chosen + rejected) ** 2,
    }
    return formulas[settings.loss]()


class Pairs(Sft):
    default_objective = "batch-mean"

    @cached_property
    def settings(self) -> Preference:
        job = self.replayer.job
        told = self.replayer.training.told | job.args
        return Preference(**job.preference) if job.preference else from_trl(job.objective, told)

    @cached_property
    def _references(self) -> dict[int, torch.Tensor]:
        """Each sequence's log-probability under the model as training found it, by its batch's id."""
        return {}

    @cached_property
    def _last(self) -> dict[int, torch.Tensor]:
        return {}

    def prepare(self) -> None:
        replayer = self.replayer
        if self._references or self.settings.loss in _WITHOUT_REFERENCE:
            return
        modes = [(module, module.training) for module, _ in replayer.training.modes]
        replayer.put(replayer.initial)
        replayer.set_mode(training=False)
        evaluated = replayer.training.evaluations if "evaluations" in replayer.job.analyses else ()
        with torch.no_grad():
            for batch in (batch for one in (*replayer.snapshots, *evaluated) for batch in one.batches):
                exact = replayer.head.by_token(partial(replayer.logits, batch), batch.targets, torch.sum)[0]
                self._references[id(batch)] = -exact.sum(dim=1)
        for module, training in modes:
            module.training = training

    def units(self, batch: Batch) -> int:
        if len(batch.ids) % 2:
            raise LookupError("a micro-batch does not hold whole pairs; set 'objective: custom'")
        return len(batch.ids) // 2

    def _sides(self, batch: Batch) -> tuple[list[int], list[int]]:
        """As the data has them. For rows that it does not tell, the chosen ones come first."""
        count = self.units(batch)
        pairs = batch.pairs or [(at, count + at) for at in range(count)]
        return [pair[0] for pair in pairs], [pair[1] for pair in pairs]

    def _total(self, batch: Batch, found: torch.Tensor, *, swapped: bool = False) -> torch.Tensor:
        """From each sequence's reward, or each token's cross-entropy."""
        settings, (chosen, rejected) = self.settings, self._sides(batch)[:: -1 if swapped else 1]
        if settings.loss == "reward":
            return _losses(settings, found[chosen], found[rejected]).sum()
        answers = (batch.targets != IGNORED).to(found.device)
        scores, lengths = -(found * answers).sum(dim=1), answers.sum(dim=1).clamp(min=1)
        imitation = {
            "answers": lambda: -(scores / lengths)[chosen].mean(),
            "answer tokens": lambda: -scores[chosen].sum() / lengths[chosen].sum(),
            "all tokens": lambda: found[chosen].sum() / (every_token(batch)[chosen] != IGNORED).sum(),
        }[settings.imitates]()
        if settings.loss not in _WITHOUT_REFERENCE:
            scores = scores - self._references[id(batch)].to(scores)
        scores = scores / lengths if settings.loss in _BY_LENGTH else scores
        return (_losses(settings, scores[chosen], scores[rejected]) + settings.imitation * imitation).sum()

    def _rewards(self, batch: Batch) -> torch.Tensor:
        """At each sequence's last token."""
        logits, values = self.replayer.logits(batch, **self.options), self.replayer.outputs.values
        real = torch.ones_like(batch.ids, dtype=torch.bool) if batch.mask is None else batch.mask != 0
        if values is None and (pad := getattr(self._config, "pad_token_id", None)) is not None:
            real = real & (batch.ids != pad)  # As transformers' classifiers have it.
        last = (real * torch.arange(real.shape[1])).argmax(dim=1)
        return (logits[..., 0] if values is None else values)[range(len(last)), last.tolist()].float()

    def summed(self, batch: Batch) -> tuple[float, torch.Tensor]:
        if self.settings.loss == "reward":
            rewards = self._rewards(batch)
            exact, loss = rewards.detach().cpu().double(), self._total(batch, rewards)
        else:
            targets = every_token(batch) if self.settings.imitates == "all tokens" else batch.targets
            run = partial(self.replayer.logits, batch, **self.options)
            exact, loss = self.replayer.head.by_token(run, targets, partial(self._total, batch))
        self._last[id(batch)] = exact
        return float(self._total(batch, exact)), loss

    def weights(self, batches: list[Batch]) -> dict[str, list[float]]:
        means = super().weights(batches)["batch-mean"]
        return {
            name: means
            for name in ("batch-mean", *OBJECTIVES)
            if name in (self.default_objective, self.replayer.job.objective)
        }

    def mistakes(self, batches: list[Batch]) -> dict[str, list[float]]:
        swapped = [float(self._total(batch, self._last[id(batch)], swapped=True)) for batch in batches]
        found = {"chosen and rejected exchanged": swapped}
        if self.settings.loss not in _WITHOUT_REFERENCE:
            level = float(_losses(self.settings, torch.zeros(1), torch.zeros(1)))
            found["a reference that moves with the policy"] = [level * self.units(one) for one in batches]
        return found

    @property
    def terms(self) -> dict[str, float]:
        settings = self.settings
        own = {"beta": settings.beta * (settings.loss != "reward"), "label smoothing": settings.smoothing}
        return own | {"cross-entropy at a weight": settings.imitation}


TASK = Pairs
