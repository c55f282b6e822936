"""Holds a router's choice of experts still between forward passes that are to be compared.

A rounding error or a tiny step can tip a close choice, and the output then jumps. That is no fault.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from .patching import wrap

Choices = list[torch.Tensor]
"""The indices of each top-k call of a forward pass, in order."""

Scores = Sequence[torch.Tensor]
"""What each of those calls chose from."""

_BLURS = 3
_TOPK = (torch.topk, torch.Tensor.topk)


@contextmanager
def _intercepted(wrapper: Callable[..., Any]) -> Iterator[None]:
    undos = [wrap(owner, "topk", wrapper) for owner in (torch, torch.Tensor)]
    try:
        yield
    finally:
        for undo in undos:
            undo()


@contextmanager
def unobserved() -> Iterator[None]:
    """For a pass that is none of those being compared."""
    present = torch.topk, torch.Tensor.topk
    torch.topk, torch.Tensor.topk = _TOPK
    try:
        yield
    finally:
        torch.topk, torch.Tensor.topk = present


@contextmanager
def recorded() -> Iterator[Choices]:
    choices: Choices = []

    def topk(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        choices.append(result.indices.to("cpu", copy=True))
        return result

    with _intercepted(topk):
        yield choices


def close_call(dtype: torch.dtype) -> float:
    """The relative gap between two scores that rounding in this dtype can bridge."""
    return {torch.float32: 1e-4, torch.float16: 1e-2}.get(dtype, 1e-1)


@contextmanager
def repeated(choices: Choices, within: float | None = None, blur: Scores = ()) -> Iterator[Scores]:
    """Makes the same choices again: all of them, or only those that are `within` a tie.

    `blur` are the same scores in a lower precision. What that moves them by widens a tie.
    """
    pending = iter(choices)
    blurred = iter(blur)
    seen: list[torch.Tensor] = []

    def topk(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        chosen = original(*args, **kwargs)
        earlier = next(pending, None)
        scores = args[0] if args else kwargs["input"]
        seen.append(scores.detach())
        rounded = next(blurred, scores)
        if (
            earlier is None
            or earlier.shape != chosen.indices.shape
            or earlier.shape[:-1] != scores.shape[:-1]
        ):
            return chosen
        indices = earlier.to(scores.device).clamp(max=scores.shape[-1] - 1)
        if within is not None:
            gap = (chosen.values.float() - scores.gather(-1, indices).float()).sum(-1, keepdim=True).abs()
            tie = within * chosen.values.abs().amax(-1, keepdim=True)
            if rounded.shape == scores.shape:
                tie = tie + _BLURS * (rounded - scores).nan_to_num(0, 0, 0).abs().amax(-1, keepdim=True)
            indices = torch.where(gap <= tie, indices, chosen.indices)
        return type(chosen)((scores.gather(-1, indices), indices))

    with _intercepted(topk):
        yield seen
