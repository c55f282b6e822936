"""The trained weights of a large model that are not followed step by step.

They wait on disk twice: as training began, and as it ended. Each rank writes its part of a split tensor.
Of a tensor that all ranks hold, one of them writes it for all.
"""

from collections import ChainMap
from collections.abc import Callable
from typing import Any

import torch

from ..layouts import Layout
from ..peers import Peers
from ..stash import Stash
from ..tensors import Pairs, Tensors, Values, can_move, digest, squared


class Unsampled:
    def __init__(
        self, tensors: Values, layout: Layout, stash: Callable[[Pairs], Stash], peers: Peers
    ) -> None:
        self._tensors = tensors
        self._layout = layout
        self._stash = stash
        self._peers = peers
        self._whole = [name for name, tensor in tensors.items() if not layout.is_split(tensor)]
        self._of_others = set(self._whole) - set(peers.share_of(self._whole))
        self.with_gradient: set[str] = set()
        self.digest: str | None = None
        """Of the tensors that this rank holds whole, as training left them."""
        self._own_initial = self._own_parts()
        self._initial: Tensors = self._own_initial
        self._final: Tensors = self._own_initial
        self._in_place: Tensors = self._own_initial

    def _own_parts(self) -> Stash:
        own = ((name, tensor) for name, tensor in self._tensors.items() if name not in self._of_others)
        return self._stash((name, self._layout.part(tensor)[0]) for name, tensor in own)

    def _with_the_others(self, own: Stash) -> Tensors:
        if not self._whole:
            return own
        stashes: list[Any] = [own, *self._peers.gather(own)]
        self._peers.catch_up(own.folder)
        return ChainMap(*stashes)

    def squared_gradient(self) -> float:
        """A tensor at a time, on its device."""
        gradients = ((name, self._layout.gathered_gradient(tensor)) for name, tensor in self._tensors.items())
        sizes = {name: squared(gradient) for name, gradient in gradients if gradient is not None}
        self.with_gradient |= {name for name, size in sizes.items() if size}
        return sum(sizes.values())

    def finish(self) -> None:
        self._initial = self._with_the_others(self._own_initial)
        self._in_place = self._final = self._with_the_others(self._own_parts())
        if self._whole:
            self.digest = digest(self._tensors[name].detach().cpu() for name in self._whole)
        for tensor in self._tensors.values():
            tensor.grad = None
            tensor.requires_grad_(False)

    def put(self, *, final: bool) -> None:
        if (wanted := self._final if final else self._initial) is not self._in_place:
            self._layout.settle()
            for name, tensor in self._tensors.items():
                self._layout.assign_part(tensor, wanted[name])
            self._in_place = wanted

    def unmoved(self, learning_rate: float) -> tuple[set[str], set[str]]:
        """In what this rank wrote: those that did not change, and those that could have."""
        same = {name for name in self._own_initial if torch.equal(self._initial[name], self._final[name])}
        return same | self._of_others, {
            name for name in same if can_move(self._final[name], learning_rate).any()
        }
