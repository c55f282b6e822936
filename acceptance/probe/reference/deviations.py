"""How far the recorded values are from the reference's, beside how far rounding alone takes them."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from ..subject.names import for_any_expert
from ..subject.roles import has_role
from ..tensors import Values, ratio, squared
from .recording import Point

Deviation = dict[str, Any]

# A token or a tensor is measured against at least this share of a typical one; below it is noise.
_SMALLEST_SHARE = 0.1
_OUTLYING = 3


def _by_rank(
    found: torch.Tensor, exact: torch.Tensor, scale: torch.Tensor, shape: tuple[int, int], *, median: bool
) -> torch.Tensor:
    """Each token counts alike: in a trained model, a few are thousands of times larger than the rest."""
    ranks, tokens = shape
    places = (ranks, tokens if exact.numel() % (ranks * tokens) == 0 else 1, -1)
    gaps, sizes = (
        (tensor.double().reshape(places)).square().sum(dim=-1) for tensor in (found - exact, scale)
    )
    typical = sizes[sizes > 0].median() if sizes.any() else 0
    shares = torch.where(gaps == 0, 0, gaps / sizes.clamp(min=_SMALLEST_SHARE**2 * typical))
    return (
        (shares.median(dim=1).values if median else shares.mean(dim=1)).sqrt().nan_to_num(math.inf, math.inf)
    )


def has_outliers(
    found: dict[Point, torch.Tensor], exact: dict[Point, torch.Tensor], shape: tuple[int, int]
) -> bool:
    """Whether a few tokens leave the layer's modules far worse than the typical one."""
    pairs = ((found[point].float(), expected) for point, expected in exact.items())
    errors = ([_by_rank(*pair, pair[1], shape, median=median) for median in (False, True)] for pair in pairs)
    return any(bool((mean > _OUTLYING * median + 1e-4).any()) for mean, median in errors)


def of_link(
    given: dict[Point, torch.Tensor],
    received: dict[Point, torch.Tensor],
    way: tuple[Point, Point],
    tokens: int,
) -> float:
    sent = given.get(way[0])
    arrived = received.get(way[1], torch.zeros(()))
    if sent is None or (arrived.dim() and arrived.shape != sent.shape):
        return 0.0
    return float(_by_rank(arrived.float(), sent.float(), sent, (1, tokens), median=False))


def of_states(
    found: dict[Point, torch.Tensor],
    exact: dict[Point, torch.Tensor],
    rounded: dict[Point, torch.Tensor],
    carried: dict[Point, torch.Tensor],
    shape: tuple[int, int],
    *,
    median: bool,
) -> Iterator[tuple[Point, Deviation]]:
    """`carried` is what the residual stream brings to a point, and would hide an error under."""
    for point, expected in exact.items():
        scale = (
            expected - carried[point].float()
            if point in carried and carried[point].shape == expected.shape
            else expected
        )
        errors, noise = (
            _by_rank(other.get(point, torch.zeros(())).float(), expected, scale, shape, median=median)
            for other in (found, rounded)
        )
        rank = int(errors.argmax())
        yield point, {"error": float(errors[rank]), "noise": float(noise.max()), "rank": rank}


def of_tensors(
    found: Values, exact: Values, rounded: Values, names: list[str]
) -> Iterator[tuple[str, Deviation]]:
    """A projection's tensors in all experts count as one."""
    sums: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0, 0.0])
    for name in names:
        expected = exact.get(name, torch.zeros(()))
        zero = torch.zeros(())
        parts = (found.get(name, zero).float() - expected, rounded.get(name, zero) - expected, expected)
        key = for_any_expert(name)
        sums[key] = [total + squared(part) for total, part in zip(sums[key], parts, strict=True)]
    for key, (gap, noise, size) in sums.items():
        # After one step B is still tiny, and so are the gradients of all A.
        peers = [
            other[2]
            for name, other in sums.items()
            if has_role(name, "first-factor") == has_role(key, "first-factor")
        ]
        size = max(size, _SMALLEST_SHARE**2 * sorted(peers)[len(peers) // 2])
        yield key, {"error": math.sqrt(ratio(gap, size)), "noise": math.sqrt(ratio(noise, size))}
