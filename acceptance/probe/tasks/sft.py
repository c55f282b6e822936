"""Cross-entropy on the supervised targets, with label smoothing and a router's loss if asked for.

The targets are a causal model's next tokens, a decoder's tokens, or the classes of sequences or of tokens.
"""

from functools import cached_property, partial

import torch

from ..encoding import IGNORED
from ..subject.batch import Batch
from . import Task


def load_balancing_loss(
    router_logits: list[torch.Tensor], experts_per_token: int, mask: torch.Tensor | None
) -> torch.Tensor:
    """Returns the Switch Transformer's E * sum over experts of f[e] * p[e].

    f is the share of tokens that is sent to an expert, and p its mean probability. `router_logits` has
    (B * T, E) for each layer, and `mask` is (B, T).
    """
    device = router_logits[0].device
    logits = torch.cat([layer.reshape(-1, layer.shape[-1]).to(device) for layer in router_logits])
    probabilities = logits.softmax(dim=-1)
    chosen = probabilities.topk(experts_per_token).indices
    sent = torch.zeros_like(probabilities).scatter(1, chosen, 1.0)
    if mask is not None:
        is_text = (mask != 0).flatten().repeat(len(router_logits)).to(device)
        sent = sent[is_text]
        probabilities = probabilities[is_text]
    return (sent.float().mean(dim=0) * probabilities.float().mean(dim=0)).sum() * logits.shape[-1]


class CrossEntropy(Task):
    """The sum over supervised positions u of -log softmax(logits[u])[targets[u]]."""

    default_objective = "token-mean"

    @property
    def label_smoothing(self) -> float:
        return 0.0

    def targets(self, batch: Batch) -> torch.Tensor:
        return batch.targets

    def logits(self, batch: Batch) -> torch.Tensor:
        return self.passes.logits(batch)

    def units(self, batch: Batch) -> int:
        self.passes.architecture.ensure_planned_head()
        return int((self.targets(batch) != IGNORED).sum())

    def summed(self, batch: Batch) -> tuple[float, torch.Tensor]:
        run = partial(self.logits, batch)
        return self.passes.head.cross_entropy(run, self.targets(batch), self.label_smoothing)


class Sft(CrossEntropy):
    @property
    def label_smoothing(self) -> float:
        return self.passes.setting("label_smoothing") or 0.0

    @cached_property
    def _auxiliary_loss_weight(self) -> float:
        stated = self.passes.setting("auxiliary_loss_weight")
        return self.passes.architecture.auxiliary_loss_weight(stated, self.passes.snapshots[0].batches)

    def logits(self, batch: Batch) -> torch.Tensor:
        return self.passes.logits(batch, router_logits=bool(self._auxiliary_loss_weight))

    def digest_of_inputs(self, batch: Batch) -> str | None:
        if self._auxiliary_loss_weight:
            return None
        return self.passes.head.digest_of_input(partial(self.logits, batch), self.targets(batch) != IGNORED)

    def auxiliary_loss(self, batch: Batch) -> torch.Tensor | None:
        weight = self._auxiliary_loss_weight
        if not weight:
            return None
        outputs = self.passes.outputs
        router_logits = [layer for layer in outputs.router_logits or () if layer is not None]
        experts_per_token = self.passes.architecture.experts_per_token
        if experts_per_token and router_logits:
            return weight * load_balancing_loss(router_logits, experts_per_token, batch.mask)
        return None if outputs.auxiliary_loss is None else weight * outputs.auxiliary_loss

    @property
    def terms(self) -> dict[str, float]:
        return {
            "label smoothing": self.label_smoothing,
            "NEFTune": self.passes.setting("neftune_alpha") or 0.0,
        }


TASK = Sft
