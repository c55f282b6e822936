"""Cross-entropy on the supervised tokens, with label smoothing and a router's loss if asked for."""

from functools import cached_property, partial
from typing import Any

import torch

from ..encoding import IGNORED
from ..observers.batches import Batch
from . import Task


def _imbalance(logits: tuple[torch.Tensor, ...], chosen: int, mask: torch.Tensor | None) -> torch.Tensor:
    """The Switch Transformer's: over experts, the share of tokens sent to each times its mean probability."""
    chances = torch.cat(
        [layer.reshape(-1, layer.shape[-1]).to(logits[0].device) for layer in logits]
    ).softmax(-1)
    sent = torch.zeros_like(chances).scatter(1, chances.topk(chosen).indices, 1.0)
    real = slice(None) if mask is None else (mask != 0).flatten().repeat(len(logits)).to(chances.device)
    return (sent[real].float().mean(0) * chances[real].float().mean(0)).sum() * chances.shape[-1]


class CrossEntropy(Task):
    default_objective = "token-mean"
    smoothing = 0.0

    def targets(self, batch: Batch) -> torch.Tensor:
        return batch.targets

    def units(self, batch: Batch) -> int:
        return int((self.targets(batch) != IGNORED).sum())

    def summed(self, batch: Batch) -> tuple[float, torch.Tensor]:
        run = partial(self.replayer.logits, batch, **self.options)
        return self.replayer.head.cross_entropy(run, self.targets(batch), self.smoothing)

    def weights(self, batches: list[Batch]) -> dict[str, list[float]]:
        counts = [self.units(batch) for batch in batches]
        total, ranks = self.replayer.peers.total(sum(counts)), self.replayer.job.world_size
        return {
            "token-mean": [1 / max(total, 1)] * len(counts),
            "rank-mean": [1 / (max(sum(counts), 1) * ranks)] * len(counts),
            "batch-mean": [1 / (max(count, 1) * len(counts) * ranks) for count in counts],
        }

    @property
    def options(self) -> dict[str, Any]:
        return {}


class Sft(CrossEntropy):
    @cached_property
    def smoothing(self) -> float:  # type: ignore[override]
        return self.replayer.setting("smoothing") or 0.0

    @cached_property
    def _config(self) -> Any:
        config = getattr(self.replayer.parameters.peft, "config", None)
        return (
            config.get_text_config() if config is not None and hasattr(config, "get_text_config") else config
        )

    @cached_property
    def _router(self) -> float:
        """Unless it is stated, the model's own weight, if the model was asked for its routers' logits."""
        if not hasattr(self._config, "output_router_logits"):
            return 0.0
        if (stated := self.replayer.setting("router")) is not None:
            return stated
        batches = self.replayer.snapshots[0].batches
        asked = self._config.output_router_logits or any(
            b.kwargs.get("output_router_logits") for b in batches
        )
        return float(asked and getattr(self._config, "router_aux_loss_coef", 0))

    @property
    def options(self) -> dict[str, Any]:
        return {"output_router_logits": True} if self._router else {}

    def penalty(self, batch: Batch) -> torch.Tensor | None:
        if not self._router:
            return None
        output, chosen = self.replayer.outputs, getattr(self._config, "num_experts_per_tok", None)
        if chosen and (logits := tuple(one for one in output.router_logits or () if one is not None)):
            return self._router * _imbalance(logits, chosen, batch.mask)
        return None if output.aux_loss is None else self._router * output.aux_loss

    @property
    def terms(self) -> dict[str, float]:
        return {"label smoothing": self.smoothing, "NEFTune": self.replayer.setting("noise") or 0.0}


TASK = Sft
