"""Sees the job sample tokens. Sampling can turn one bit of rounding into another rollout.

Shapes are in rows B, the prompts' tokens P, and vocabulary V.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from ..blame import own_work
from ..patching import before, wrap

Moment = tuple[int, int]
"""The step that is under way, and how many of its micro-batches have had their backward pass."""


@dataclass
class Generation:
    """One run of a sampler over a batch of prompts. Each list has (B,) for each draw."""

    moment: Moment
    prompts: torch.Tensor
    """(B, P), with their padding."""
    drawn: list[torch.Tensor] = field(default_factory=list)
    probabilities: list[torch.Tensor] = field(default_factory=list)
    """Of the tokens that were drawn."""
    had_every_token: list[torch.Tensor] = field(default_factory=list)
    """False where top-k or the like had ruled some out."""
    fed: list[torch.Tensor] = field(default_factory=list)
    """What the model was given after each draw but the last. A row that has stopped is given padding."""

    def may_go_on_with(self, ids: torch.Tensor) -> bool:
        """With a cache the model is given the last token alone, and without one all of them."""
        length = self.prompts.shape[1]
        if ids.shape[1] == 1:
            return True
        if ids.shape[1] != length + len(self.drawn):
            return False
        return bool((self.prompts == ids[0, :length]).all(dim=1).any())


class Sampling:
    def __init__(self, now: Callable[[], Moment], *, keeps_generations: bool) -> None:
        self.was_seen = False
        self.generations: list[Generation] = []
        """Empty unless all sampling could be followed."""
        self._now = now
        self._is_following = keeps_generations
        self._looked_up: dict[int, torch.Tensor] = {}
        """The last ids that an embedding was given, by its number of rows."""
        self._undo = [wrap(torch, "multinomial", self._draw)]
        if keeps_generations:
            self._undo.append(before(torch.nn.functional, "embedding", self._note_ids))

    def close(self) -> None:
        for undo in self._undo:
            undo()

    def _note_ids(self, *args: Any, **_kwargs: object) -> None:
        if len(args) > 1 and not torch.compiler.is_compiling() and args[0].dim() == 2:
            self._looked_up[len(args[1])] = args[0]

    def _draw(self, multinomial: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
        """A sampler of rows draws from one distribution, and generation from one for each sequence."""
        drawn = multinomial(*args, **kwargs)
        probabilities = args[0] if args else kwargs["input"]
        self.was_seen |= probabilities.dim() == 2
        if self._is_following and drawn.shape[-1] == 1:
            self._note_draw(probabilities.detach().reshape(-1, probabilities.shape[-1]), drawn.reshape(-1, 1))
        return drawn

    def _give_up(self) -> None:
        """The sampler drops rows as they end, or draws from tokens in another order."""
        self._is_following = False
        self.generations = []

    @own_work
    def _note_draw(self, probabilities: torch.Tensor, drawn: torch.Tensor) -> None:
        """`probabilities` is (B, V), and `drawn` (B, 1)."""
        ids = self._looked_up.pop(probabilities.shape[1], None)
        if ids is None or len(ids) != len(drawn):
            return
        last = self.generations[-1] if self.generations else None
        if last and last.moment == self._now() and last.may_go_on_with(ids):
            is_first = not last.fed
            if len(ids) != len(last.prompts) or (is_first and not ids[:, -1].equal(last.drawn[0])):
                self._give_up()
                return
            last.fed.append(ids[:, -1].clone())
        else:
            last = Generation(self._now(), ids.clone())
            self.generations.append(last)
        last.drawn.append(drawn[:, 0].clone())
        last.probabilities.append(probabilities.gather(1, drawn)[:, 0] / probabilities.sum(dim=1))
        last.had_every_token.append(probabilities.amin(dim=1) > 0)
