"""Computes a cross-entropy without holding all logits.

For a long batch and a real vocabulary they have gigabytes, which a trainer with a fused loss never allocates.
Shapes are in rows B, positions U, supervised positions N, hidden width D, and vocabulary V.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from ..encoding import IGNORED
from ..layouts import shape_of
from ..patching import wrap
from ..subject.architecture import Architecture
from ..tensors import digest, relative_error

Pass = Callable[[], torch.Tensor]
"""Runs the model, and returns its logits."""
Transform = Callable[[torch.Tensor], torch.Tensor]

MOST_LOGITS = 2**23
SHORT = 8
_SAME = 1e-6


def _cross_entropies(
    logits: torch.Tensor, targets: torch.Tensor, smoothing: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns (N,) for logits (N, V), twice.

    The first is in float64, because differences of nearly equal sums are taken. The second can be
    differentiated.
    """
    cross_entropy = partial(
        torch.nn.functional.cross_entropy, ignore_index=IGNORED, reduction="none", label_smoothing=smoothing
    )
    targets = targets.to(logits.device)
    size = max(MOST_LOGITS // 8 // logits.shape[-1], 1)
    pieces = zip(logits.detach().split(size), targets.split(size), strict=True)
    exact = torch.cat([cross_entropy(piece.double(), wanted) for piece, wanted in pieces])
    return exact.cpu(), cross_entropy(logits.float(), targets)


class _PieceCrossEntropy(torch.autograd.Function):  # type: ignore[misc]
    """The same for a piece of a large head's logits z, with one exponential for the value and the gradient.

    With label smoothing e and the target y:
        loss = log sum exp(z) - (1 - e) * z[y] - e * mean(z)
        gradient = softmax(z) - (1 - e) * onehot(y) - e / V
    """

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
        if smoothing:
            aimed += smoothing * shifted.mean(dim=1).double()
        powers = shifted.exp_()
        sums = powers.sum(dim=1)
        context.smoothing = smoothing
        context.dtype = logits.dtype
        context.save_for_backward(powers, sums, targets)
        return sums.double().log() - aimed

    @staticmethod
    def backward(
        context: torch.autograd.function.FunctionCtx, incoming: torch.Tensor
    ) -> tuple[torch.Tensor, None, None]:
        powers, sums, targets = context.saved_tensors
        weights = incoming.float()[:, None]
        gradient = powers * (weights / sums[:, None])
        if context.smoothing:
            gradient -= weights * context.smoothing / gradient.shape[1]
        gradient.scatter_add_(1, targets[:, None], (context.smoothing - 1) * weights)
        return gradient.to(context.dtype), None, None


def _in_one_pass(losses_of: Transform, hidden: torch.Tensor) -> torch.Tensor:
    """Through a frozen head, a token's loss has a gradient at its own row alone. That is kept, not logits."""
    leaf = hidden.detach().requires_grad_()
    losses = losses_of(leaf)
    (slopes,) = torch.autograd.grad(losses.sum(), leaf)
    return losses.detach() + ((hidden - hidden.detach()).float() * slopes).sum(dim=1)


def _at(hidden: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    """From (B, U, D) to (N, D). Prompt tuning puts tokens of its own first."""
    return hidden[:, -places.shape[1] :][places.to(hidden.device)]


def _scattered(pieces: list[torch.Tensor], places: torch.Tensor) -> torch.Tensor:
    """From pieces of (N,) to (B, U), with zeros outside the places."""
    joined = torch.cat(pieces)
    return joined.new_zeros(places.shape).masked_scatter(places.to(joined.device), joined)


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
    def __init__(self, architecture: Architecture, most_tokens: int, short_pass: Pass) -> None:
        """`most_tokens` is the size of the largest batch on any rank."""
        self.is_intercepted = False
        """Whether the model's output is, for the moment, something else than its logits."""
        self._module: torch.nn.Module = architecture.head if architecture.takes_any_text else None
        self._transform: Transform | None = None
        """What the model does to its head's output. None if logits are made whole."""
        self._keeps_slopes = False
        self._known: dict[tuple[str, float, float], torch.Tensor] | None = None
        """A frozen head's losses by what it was given. Several analyses make the same pass."""
        weight = getattr(self._module, "weight", None)
        self._vocabulary = 0 if weight is None else shape_of(weight)[0]
        if most_tokens * self._vocabulary > MOST_LOGITS:
            self._transform = self._find_transform(short_pass, architecture.logit_transforms())

    @contextmanager
    def _intercepted(self, wrapper: Callable[..., torch.Tensor]) -> Iterator[None]:
        undo = wrap(self._module, "forward", wrapper)
        self.is_intercepted = True
        try:
            yield
        finally:
            self.is_intercepted = False
            undo()

    def _find_transform(self, short_pass: Pass, known: list[Transform]) -> Transform | None:
        raw: list[torch.Tensor] = []

        def note(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> torch.Tensor:
            output = forward(*args, **kwargs)
            raw.append(output[:, -SHORT:].clone())
            return output

        with torch.no_grad(), self._intercepted(note):
            logits = short_pass()
        # Dropout in the head would draw other masks for pieces than it drew in training.
        has_dropout = any(
            isinstance(module, torch.nn.Dropout) and module.p for module in self._module.modules()
        )
        if has_dropout or [output.shape for output in raw] != [logits.shape]:
            return None
        is_frozen = not any(parameter.requires_grad for parameter in self._module.parameters())
        # In fp16 a gradient that is not scaled yet would underflow.
        self._keeps_slopes = is_frozen and raw[0].dtype != torch.float16
        # A GPU computes a head faster than its input is hashed.
        self._known = {} if is_frozen and logits.device.type == "cpu" else None
        return next((change for change in known if relative_error(change(raw[0]), logits) < _SAME), None)

    def logits_at(self, run: Pass, places: torch.Tensor) -> torch.Tensor:
        if self._transform is None:
            logits = run()
            return logits[places.to(logits.device)]
        with self._intercepted(lambda forward, hidden: forward(_at(hidden, places)[:, None])):
            return run()[:, 0]

    def digest_of_input(self, run: Pass, places: torch.Tensor) -> str | None:
        """Of all that the logits at those places depend on, without making them. None for a small head."""
        digests = []

        def note(forward: Callable[..., Any], hidden: torch.Tensor) -> torch.Tensor:
            digests.append(digest([_at(hidden, places)]))
            return forward(hidden[:, :1])

        if self._transform is None:
            return None
        with torch.no_grad(), self._intercepted(note):
            run()
        return "".join(digests)

    def cross_entropy(
        self, run: Pass, targets: torch.Tensor, smoothing: float = 0.0
    ) -> tuple[float, torch.Tensor]:
        """Returns its sum over the targets: the exact value, and a scalar that has its gradient."""
        exact, loss = self.by_token(run, targets, torch.sum, smoothing)
        return float(exact.sum()), loss

    def by_token(
        self,
        run: Pass,
        targets: torch.Tensor,
        combine: Transform,
        smoothing: float = 0.0,
        temperature: float = 1.0,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns each target's exact cross-entropy (B, U), and a scalar with the gradient of `combine`."""

        def tempered(logits: torch.Tensor) -> torch.Tensor:
            return logits if temperature == 1 else logits.float() / temperature

        transform = self._transform
        if transform is not None:
            settings = (smoothing, temperature)
            return self._in_pieces(run, targets, combine, settings, lambda raw: tempered(transform(raw)))
        exact, losses = _cross_entropies(tempered(run()).flatten(0, 1), targets.flatten(), smoothing)
        return exact.view_as(targets), combine(losses.view_as(targets))

    def _in_pieces(
        self,
        run: Pass,
        targets: torch.Tensor,
        combine: Transform,
        settings: tuple[float, float],
        transform: Transform,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """`settings` are the smoothing, and the temperature that `transform` applies."""
        known = {} if self._known is None else self._known
        supervised = targets != IGNORED
        # glibc gives blocks above 32 MiB back as they are freed. Smaller ones would fragment its heap.
        size = MOST_LOGITS // self._vocabulary + 1
        exact: dict[int, torch.Tensor] = {}
        weight: list[torch.Tensor] = []

        def head(forward: Callable[..., Any], hidden: torch.Tensor) -> torch.Tensor:
            def losses_of(number: int, wanted: torch.Tensor, piece: torch.Tensor) -> torch.Tensor:
                key = (str(number) if self._known is None else digest([piece, wanted]), *settings)
                if key in known and not torch.is_grad_enabled():
                    exact[number] = known[key]
                    return known[key].float()
                logits = transform(forward(piece[None]))[0]
                losses = _PieceCrossEntropy.apply(logits, wanted.to(logits.device), settings[0])
                exact[number] = known[key] = losses.detach().cpu()
                return losses.float()

            keeps_slopes = self._keeps_slopes and hidden.requires_grad
            run_piece = _in_one_pass if keeps_slopes else partial(checkpoint, use_reentrant=False)
            pieces = zip(targets[supervised].split(size), _at(hidden, supervised).split(size), strict=True)
            losses = [
                run_piece(partial(losses_of, number, wanted), piece)
                for number, (wanted, piece) in enumerate(pieces)
            ]
            stand_in = hidden.new_zeros(1, 1, self._vocabulary)
            return _Carry.apply(combine(_scattered(losses, supervised)), stand_in, weight)

        with self._intercepted(head):
            loss = run().float().sum()
        if loss.requires_grad:
            loss.register_hook(weight.append)
        return _scattered(list(exact.values()), supervised), loss
