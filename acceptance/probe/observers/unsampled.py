"""The trained weights of a large model that are not followed step by step.

Each rank keeps its own part of them on disk twice: as training began, and as it ended.
"""

from collections.abc import Callable

import torch

from ..layouts import Layout
from ..stash import Stash
from ..tensors import Pairs, Values, can_move, squared


class Unsampled:
    def __init__(self, tensors: Values, layout: Layout, stash: Callable[[Pairs], Stash]) -> None:
        self._tensors = tensors
        self._layout = layout
        self._stash = stash
        self.with_gradient: set[str] = set()
        self._in_place = self.initial = self.final = self._parts()

    def _parts(self) -> Stash:
        return self._stash((name, self._layout.part(tensor)[0]) for name, tensor in self._tensors.items())

    def squared_gradient(self) -> float:
        """A tensor at a time, on its device."""
        gradients = ((name, self._layout.gathered_gradient(tensor)) for name, tensor in self._tensors.items())
        sizes = {name: squared(gradient) for name, gradient in gradients if gradient is not None}
        self.with_gradient |= {name for name, size in sizes.items() if size}
        return sum(sizes.values())

    def finish(self) -> None:
        self._in_place = self.final = self._parts()
        for tensor in self._tensors.values():
            tensor.grad = None
            tensor.requires_grad_(False)

    def put(self, *, final: bool) -> None:
        if (wanted := self.final if final else self.initial) is not self._in_place:
            self._layout.settle()
            for name, tensor in self._tensors.items():
                self._layout.assign_part(tensor, wanted[name])
            self._in_place = wanted

    def unmoved(self, learning_rate: float) -> tuple[set[str], set[str]]:
        """In this rank's part: those that did not change, and those that could have."""
        same = {name for name in self._tensors if torch.equal(self.initial[name], self.final[name])}
        return same, {name for name in same if can_move(self.final[name], learning_rate).any()}
