"""The formulas of optimizers, each for one tensor. `store` rounds a value as the optimizer's state would.

At step t, w is the weight, g its gradient, and lr the learning rate.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch

Store = Callable[[torch.Tensor], torch.Tensor]

_BLOCK = 256
_FAINT = 1e-3
_COARSEST = 0.01
"""Storing an element in 8 bits changes it by less than this share of its block's largest."""


@dataclass(frozen=True)
class Settings:
    """Those of one step. Each formula reads its own."""

    learning_rate: float
    weight_decay: float = 0.0
    decays_the_gradient: bool = False
    """Whether the decay is added to the gradient, as in Adam, and not to the update, as in AdamW."""
    beta1: float = 0.0
    beta2: float = 0.0
    epsilon: float = 0.0
    amsgrad: bool = False
    dampening: float = 0.0
    nesterov: bool = False
    # Of Adafactor.
    decay_rate: float = -0.8
    clip_threshold: float = 1.0
    added_to_squares: float = 0.0
    least_scale: float | None = None
    """Set if a step is scaled by the weight's root mean square, and then by at least this."""
    largest_relative_step: float | None = None
    """Set if the step size is min(this, 1 / sqrt(t))."""
    decays_by_step_size: bool = True
    # Of Muon.
    coefficients: tuple[float, ...] = (3.4445, -4.775, 2.0315)
    iterations: int = 5
    matches_adamw: bool = False
    """Whether an update is scaled to AdamW's usual size."""


class Rule(ABC):
    is_by_element = True
    """Whether an element's update owes nothing to the tensor's shape."""

    def __init__(self, like: torch.Tensor, store: Store | None) -> None:
        """Without `store` it is exact."""
        self.store = store or (lambda tensor: tensor)
        self.is_exact = store is None
        self.has_8_bits = store is in_8_bits
        self.count = 0
        self.mean = torch.zeros_like(like)
        self.square = torch.zeros_like(like)
        self.slack: torch.Tensor | float = 0.0
        """How far each element of the last change may rightly be off."""

    def change(self, weight: torch.Tensor, gradient: torch.Tensor, settings: Settings) -> torch.Tensor:
        """Returns -lr * (direction + weight_decay * w)."""
        self.count += 1
        decay = settings.weight_decay * weight
        if settings.decays_the_gradient:
            return -settings.learning_rate * self.direction(gradient + decay, settings)
        return -settings.learning_rate * (self.direction(gradient, settings) + decay)

    @abstractmethod
    def direction(self, gradient: torch.Tensor, settings: Settings) -> torch.Tensor: ...


class Sgd(Rule):
    """m = g at first, and then beta1 * m + (1 - dampening) * g. The direction is m, or g + beta1 * m."""

    def direction(self, gradient: torch.Tensor, settings: Settings) -> torch.Tensor:
        if not settings.beta1:
            return gradient
        share = 1 if self.count == 1 else 1 - settings.dampening
        mean = settings.beta1 * self.mean + share * gradient
        self.mean = self.store(mean)
        return gradient + settings.beta1 * mean if settings.nesterov else mean


class Adam(Rule):
    """Kingma and Ba 2015.

    m = beta1 * m + (1 - beta1) * g
    v = beta2 * v + (1 - beta2) * g ** 2
    direction = (m / (1 - beta1 ** t)) / (sqrt(v / (1 - beta2 ** t)) + epsilon)
    """

    _largest_square: torch.Tensor | None = None

    def direction(self, gradient: torch.Tensor, settings: Settings) -> torch.Tensor:
        mean = self.mean.lerp(gradient, 1 - settings.beta1)
        square = self.square.lerp(gradient.square(), 1 - settings.beta2)
        if self.has_8_bits:
            # Kernels differ in what they store for an element that is small within its block.
            is_faint = self.square < _FAINT * _largest_in_block(self.square)
            self.slack = self.slack + torch.where(is_faint, math.inf, 0.0)
        self.mean = self.store(mean)
        self.square = self.store(square)
        if settings.amsgrad:
            square = square if self._largest_square is None else square.maximum(self._largest_square)
            self._largest_square = square
        spread = (square / (1 - settings.beta2**self.count)).sqrt() + settings.epsilon
        return mean / (1 - settings.beta1**self.count) / spread


class Lion(Rule):
    """Chen et al. 2023: direction = sign(beta1 * m + (1 - beta1) * g), and then m follows g with beta2."""

    def __init__(self, like: torch.Tensor, store: Store | None) -> None:
        super().__init__(like, store)
        self._unrounded = torch.zeros_like(like)
        self._drift = torch.zeros_like(like)

    def direction(self, gradient: torch.Tensor, settings: Settings) -> torch.Tensor:
        """Where the two terms nearly cancel, rounding decides the sign."""
        blend = self._unrounded.lerp(gradient, 1 - settings.beta1)
        doubt = 2 * self._drift + 1e-6 * self._unrounded.abs()
        self.slack = 2 * settings.learning_rate * (blend.abs() < doubt)
        self._unrounded = self._unrounded.lerp(gradient, 1 - settings.beta2)
        self.mean = self.store(self.mean.lerp(gradient, 1 - settings.beta2))
        self._drift = self._drift.maximum((self.mean - self._unrounded).abs())
        if self.has_8_bits:
            self._drift = self._drift + _COARSEST / 2 * _largest_in_block(self.mean)
        return blend.sign()


def _root_mean_square(tensor: torch.Tensor) -> float:
    return float(tensor.square().mean().sqrt())


class Adafactor(Rule):
    """Shazeer and Stern 2018. A matrix keeps the means R and C of g ** 2 over its rows and its columns.

    v = R * C / mean(R), where each follows its new value with the weight t ** decay_rate
    u = g / sqrt(v)
    direction = u / max(1, rms(u) / clip_threshold)
    """

    is_by_element = False
    _rows: torch.Tensor | float = 0.0
    _columns: torch.Tensor | float = 0.0

    def change(self, weight: torch.Tensor, gradient: torch.Tensor, settings: Settings) -> torch.Tensor:
        self.count += 1
        size = settings.learning_rate
        if settings.largest_relative_step is not None:
            size = min(settings.largest_relative_step, 1 / math.sqrt(self.count))
        if settings.least_scale is not None:
            size *= max(settings.least_scale, _root_mean_square(weight))
        self.mean = self.mean.lerp(size * self.direction(gradient, settings), 1 - settings.beta1)
        decay = settings.weight_decay * (size if settings.decays_by_step_size else settings.learning_rate)
        return -self.mean - decay * weight

    def direction(self, gradient: torch.Tensor, settings: Settings) -> torch.Tensor:
        new = self.count**settings.decay_rate
        squares = gradient.square() + settings.added_to_squares
        if gradient.dim() < 2:
            self.square = self.store(self.square.lerp(squares, new))
            variance = self.square
        else:
            rows = self.store((1 - new) * self._rows + new * squares.mean(dim=-1, keepdim=True))
            columns = self.store((1 - new) * self._columns + new * squares.mean(dim=-2, keepdim=True))
            self._rows = rows
            self._columns = columns
            variance = rows / rows.mean(dim=-2, keepdim=True).clamp(min=settings.epsilon) * columns
        update = gradient / variance.sqrt().clamp(min=settings.epsilon)
        return update / max(1.0, _root_mean_square(update) / settings.clip_threshold)


class Muon(Rule):
    """Jordan et al. 2024: the momentum, made nearly orthogonal by a Newton-Schulz iteration in bf16.

    X = a * X + (b * X X' + c * (X X') ** 2) X
    """

    is_by_element = False

    def direction(self, gradient: torch.Tensor, settings: Settings) -> torch.Tensor:
        self.mean = self.store(self.mean.lerp(gradient, 1 - settings.beta1))
        blend = gradient.lerp(self.mean, settings.beta1) if settings.nesterov else self.mean
        rows, columns = blend.shape
        scale = math.sqrt(max(1, rows / columns))
        if settings.matches_adamw:
            scale = 0.2 * math.sqrt(max(rows, columns))
        wide = blend.T if rows > columns else blend
        orthogonal = self._orthogonalised(wide, settings)
        return scale * (orthogonal.T if rows > columns else orthogonal)

    def _orthogonalised(self, matrix: torch.Tensor, settings: Settings) -> torch.Tensor:
        def rounded(tensor: torch.Tensor) -> torch.Tensor:
            return tensor if self.is_exact else tensor.bfloat16().float()

        a, b, c = settings.coefficients
        matrix = rounded(rounded(matrix) / matrix.norm().clamp(min=settings.epsilon))
        for _ in range(settings.iterations):
            gram = rounded(matrix @ matrix.T)
            polynomial = rounded(rounded(b * gram) + rounded(c * gram @ gram))
            matrix = rounded(rounded(a * matrix) + rounded(polynomial @ matrix))
        return matrix


@cache
def _dynamic_levels(*, signed: bool) -> torch.Tensor:
    """Dettmers et al. 2022: seven decades, each with twice as many even levels as the one below it."""
    levels = [torch.tensor([0.0, 1.0])]
    for decade in range(7):
        borders = torch.linspace(0.1, 1, 2 ** (decade if signed else decade + 1) + 1)
        middles = 10.0 ** (decade - 6) * (borders[:-1] + borders[1:]) / 2
        levels += [middles, -middles] if signed else [middles]
    return torch.cat(levels).sort().values


def _largest_in_block(tensor: torch.Tensor) -> torch.Tensor:
    """Returns for each element the largest magnitude in its block."""
    flat = tensor.flatten().abs()
    blocks = torch.nn.functional.pad(flat, (0, -len(flat) % _BLOCK)).view(-1, _BLOCK)
    return blocks.amax(dim=1).repeat_interleave(_BLOCK)[: len(flat)].view(tensor.shape)


def in_8_bits(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the nearest level for each element, relative to the largest in its block."""
    levels = _dynamic_levels(signed=bool((tensor < 0).any()))
    largest = _largest_in_block(tensor).clamp(min=1e-38)
    return levels[torch.bucketize(tensor / largest, (levels[:-1] + levels[1:]) / 2)] * largest
