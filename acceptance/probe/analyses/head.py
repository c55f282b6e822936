"""Keeps logits small. For a long batch and a real vocabulary they have gigabytes, which a trainer with a
fused loss never allocates.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from ..encoding import IGNORED
from ..patching import wrap
from ..tensors import relative_error, shape_of

Pass = Callable[[], torch.Tensor]
"""Runs the model, and returns its logits."""
Finish = Callable[[torch.Tensor], torch.Tensor]
"""What a model does to its head's output."""

MOST_LOGITS = 2**23
SHORT = 8
_SAME = 1e-6


def _entropies(
    logits: torch.Tensor, targets: torch.Tensor, smoothing: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """In float64, because differences of nearly equal sums are taken; and in fp32, to differentiate."""
    entropy = partial(
        torch.nn.functional.cross_entropy, ignore_index=IGNORED, reduction="none", label_smoothing=smoothing
    )
    targets = targets.to(logits.device)
    step = max(MOST_LOGITS // 8 // logits.shape[-1], 1)
    pieces = zip(logits.detach().split(step), targets.split(step), strict=True)
    exact = torch.cat([entropy(a.double(), b) for a, b in pieces]).cpu()
    return exact, entropy(logits.float(), targets)


class _PieceEntropies(torch.autograd.Function):  # type: ignore[misc]
    """The same for a piece of a large head's logits, with one exponential for the value and the gradient."""

    @staticmethod
    def forward(
        context: torch.autograd.function.FunctionCtx,
        logits: torch.Tensor,
        targets: torch.Tensor,
        smoothing: float,
    ) -> torch.Tensor:
        shifted = logits.to(torch.float32, copy=True)
        shifted -= shifted.amax(dim=1, keepdim=True)
        aimed = (1 - smoothing) * shifted.gather(1, targets[:, None])[:, 0].double()
        aimed += smoothing and smoothing * shifted.mean(dim=1).double()
        sums = shifted.exp_().sum(dim=1)
        context.smoothing, context.dtype = smoothing, logits.dtype
        context.save_for_backward(shifted, sums, targets)
        return sums.double().log() - aimed

    @staticmethod
    def backward(
        context: torch.autograd.function.FunctionCtx, weights: torch.Tensor
    ) -> tuple[torch.Tensor, None, None]:
        (powers, sums, targets), weights = context.saved_tensors, weights.float()[:, None]
        gradient = powers * (weights / sums[:, None])
        if context.smoothing:
            gradient -= weights * context.smoothing / gradient.shape[1]
        gradient.scatter_add_(1, targets[:, None], (context.smoothing - 1) * weights)
        return gradient.to(context.dtype), None, None


def _in_one_pass(losses_of: Finish, rows: torch.Tensor) -> torch.Tensor:
    """Through a frozen head, a token's loss has a gradient at its own row alone. That is kept, not logits."""
    losses = losses_of(own := rows.detach().requires_grad_())
    (slopes,) = torch.autograd.grad(losses.sum(), own)
    return losses.detach() + ((rows - rows.detach()).float() * slopes).sum(dim=1)


def _at(hidden: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    """Prompt tuning puts tokens of its own first."""
    return hidden[:, -places.shape[1] :][places.to(hidden.device)]


class _Carry(torch.autograd.Function):  # type: ignore[misc]
    """Stands for the logits, and hands the loss its weight when a backward pass comes through.

    That pass has to start at the model's output, in whose hooks FSDP2 gathers its parameters again.
    """

    @staticmethod
    def forward(
        context: torch.autograd.function.FunctionCtx,
        _loss: torch.Tensor,
        logits: torch.Tensor,
        weight: list[torch.Tensor],
    ) -> torch.Tensor:
        context.weight = weight
        return logits.clone()

    @staticmethod
    def backward(
        context: torch.autograd.function.FunctionCtx, _gradient: torch.Tensor
    ) -> tuple[torch.Tensor, None, None]:
        return context.weight[0], None, None


class Head:
    def __init__(self, model: torch.nn.Module, tokens: int, short_pass: Pass) -> None:
        """`tokens` is the size of the largest batch on any rank."""
        owner = next((module for module in model.modules() if hasattr(module, "get_output_embeddings")), None)
        self._module: torch.nn.Module = owner.get_output_embeddings() if owner is not None else None
        self._finish: Finish | None = None
        self._is_frozen = self._in_fp16 = False
        weight = getattr(self._module, "weight", None)
        self._words = 0 if weight is None else shape_of(weight)[0]
        if tokens * self._words > MOST_LOGITS:
            self._finish = self._find_finish(short_pass, getattr(owner, "config", None))

    @contextmanager
    def _intercepted(self, wrapper: Callable[..., torch.Tensor]) -> Iterator[None]:
        undo = wrap(self._module, "forward", wrapper)
        try:
            yield
        finally:
            undo()

    def _find_finish(self, short_pass: Pass, config: Any) -> Finish | None:
        """Nothing, a scale or a soft cap. With any other, logits are made whole."""
        raw: list[torch.Tensor] = []

        def note(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> torch.Tensor:
            output = forward(*args, **kwargs)
            raw.append(output[:, -SHORT:].clone())
            return output

        with torch.no_grad(), self._intercepted(note):
            logits = short_pass()
        # Dropout in the head would draw other masks for pieces than it drew in training.
        drops = any(isinstance(m, torch.nn.Dropout) and m.p for m in self._module.modules())
        if drops or [output.shape for output in raw] != [logits.shape]:
            return None
        self._is_frozen = not any(parameter.requires_grad for parameter in self._module.parameters())
        self._in_fp16 = raw[0].dtype == torch.float16
        text = config.get_text_config() if hasattr(config, "get_text_config") else config
        cap, times, over = (
            getattr(text, key, None) or 1
            for key in ("final_logit_softcapping", "logit_scale", "logits_scaling")
        )
        finishes: list[Finish] = [lambda z: z, lambda z: z * times / over, lambda z: (z / cap).tanh() * cap]
        return next((finish for finish in finishes if relative_error(finish(raw[0]), logits) < _SAME), None)

    def logits_at(self, run: Pass, places: torch.Tensor) -> torch.Tensor:
        if self._finish is None:
            logits = run()
            return logits[places.to(logits.device)]
        with self._intercepted(lambda forward, hidden: forward(_at(hidden, places)[:, None])):
            return run()[:, 0]

    def cross_entropy(
        self, run: Pass, targets: torch.Tensor, smoothing: float = 0.0
    ) -> tuple[float, torch.Tensor]:
        """Summed over the targets: its exact value, and a scalar that has its gradient."""
        exact, loss = self.by_token(run, targets, torch.sum, smoothing)
        return float(exact.sum()), loss

    def by_token(
        self, run: Pass, targets: torch.Tensor, combine: Finish, smoothing: float = 0.0
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Each target's exact cross-entropy, and a scalar that has the gradient of their combination."""
        if (finish := self._finish) is None:
            exact, losses = _entropies(run().flatten(0, 1), targets.flatten(), smoothing)
            return exact.view_as(targets), combine(losses.view_as(targets))
        exacts: dict[int, torch.Tensor] = {}
        chosen, step = targets != IGNORED, max(MOST_LOGITS // self._words, 1)

        def placed(pieces: list[torch.Tensor]) -> torch.Tensor:
            joined = torch.cat(pieces)
            return joined.new_zeros(targets.shape).masked_scatter(chosen.to(joined.device), joined)

        def in_pieces(forward: Callable[..., Any], hidden: torch.Tensor) -> torch.Tensor:
            def piece(number: int, wanted: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
                logits = finish(forward(rows[None]))[0]
                exact = _PieceEntropies.apply(logits, wanted.to(logits.device), smoothing)
                exacts[number] = exact.detach().cpu()
                return exact.float()

            # In fp16 a gradient that is not scaled yet would underflow.
            at_once = hidden.requires_grad and self._is_frozen and not self._in_fp16
            run_piece = _in_one_pass if at_once else partial(checkpoint, use_reentrant=False)
            pieces = zip(targets[chosen].split(step), _at(hidden, chosen).split(step), strict=True)
            losses = [run_piece(partial(piece, at, own), rows) for at, (own, rows) in enumerate(pieces)]
            return _Carry.apply(combine(placed(losses)), hidden.new_zeros(1, 1, self._words), weight)

        weight: list[torch.Tensor] = []
        with self._intercepted(in_pieces):
            loss = run().float().sum()
        if loss.requires_grad:
            loss.register_hook(weight.append)
        return placed(list(exacts.values())), loss
