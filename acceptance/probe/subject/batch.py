"""One call of the model as it was made, and what its arguments mean."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ..blame import NotUnderstoodError
from ..encoding import IGNORED
from ..tensors import map_tensors, tensors_in

NO_LABELS = "No labels were seen: pass them to the model, or compute the loss with F.cross_entropy."


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def tensors(self) -> Iterator[torch.Tensor]:
        return tensors_in((self.args, self.kwargs))

    def changed(self, change: Any) -> "Call":
        """Returns the same call, with `change` applied to each tensor."""
        return Call(*map_tensors((self.args, self.kwargs), change))

    def replacing(self, old: torch.Tensor, new: torch.Tensor) -> "Call":
        return self.changed(lambda tensor: new if tensor is old else tensor)


@dataclass
class Batch:
    """Shapes are in rows B, tokens T, and positions U of the logits."""

    call: Call
    ids: torch.Tensor
    """(B, T): the very tensor that `call` holds. T is 0 for a model that takes no tokens."""
    mask: torch.Tensor | None = None
    positions: torch.Tensor | None = None
    labels: torch.Tensor | None = None
    """(B, T), beside the tokens: the logits at one position are to predict the label at the next."""
    aligned: torch.Tensor | None = None
    """(B, U), beside the logits. U is 1 for a sequence's class, and otherwise a number of tokens."""
    decoder_ids: torch.Tensor | None = None
    """(B, U), if the call gives the decoder its tokens."""
    random_state: tuple[torch.Tensor, torch.Tensor | None] | None = None
    """Of the CPU's generator and the GPU's, just before the call."""
    borders: list[tuple[int, int] | None] = field(default_factory=list)
    """For each sequence that is found to be packed: up to where it is the first row, and from where not."""
    pairs: list[tuple[int, int]] = field(default_factory=list)
    """Where they are found in the data: each chosen sequence, with its rejected one."""
    rows: list[int] = field(default_factory=list)
    """The data's rows that it is found to hold. One that is not known is -1."""
    held: list[list[list[int]]] = field(default_factory=list)
    """For each sequence and each row found in it: all of the data's rows that have that text."""
    learnt: torch.Tensor | None = None
    """(B, T), for rollouts: the positions at whose logits the loss had a gradient."""
    calls_without_gradients: "list[Batch]" = field(default_factory=list)
    """For KTO: those of the same step."""
    trainers_inputs: dict[str, torch.Tensor] = field(default_factory=dict)
    """For a reference loss: the tensors that a trainer was handed, whether the model took them or not."""
    loss: float | None = None
    """The one that the model returned."""
    used: bool = False
    """Whether a backward pass went through it."""

    @property
    def is_labelled(self) -> bool:
        return self.labels is not None or self.aligned is not None

    @property
    def attended(self) -> torch.Tensor:
        """(B, T): the tokens that are not hidden. A mask in four axes hides a token even from itself."""
        if self.mask is not None:
            return self.mask != 0
        square = self.call.kwargs.get("attention_mask")
        if not isinstance(square, torch.Tensor) or square.dim() != 4:
            return torch.ones_like(self.ids, dtype=torch.bool)
        own = square[:, 0].diagonal(dim1=1, dim2=2)
        return own if own.dtype == torch.bool else own == 0

    def last_places(self, count: int) -> torch.Tensor:
        """Returns (B, T): each row's last tokens that are not hidden."""
        return self.attended & (self.attended.flip(1).cumsum(dim=1).flip(1) <= count)

    @property
    def targets(self) -> torch.Tensor:
        """(B, U): what each position of the logits is to predict."""
        if self.aligned is not None:
            return self.aligned
        if self.labels is None:
            raise NotUnderstoodError(NO_LABELS)
        return torch.nn.functional.pad(self.labels[:, 1:], (0, 1), value=IGNORED)

    @property
    def row_starts(self) -> torch.Tensor:
        """(B, T): where the position ids say that a further row begins within a sequence."""
        starts = torch.zeros_like(self.ids, dtype=torch.bool)
        if self.positions is not None:
            starts[:, 1:-1] = (self.positions[:, 1:-1] == 0) & (self.positions[:, 2:] == 1)
        return starts

    def drop_inputs(self) -> None:
        """Keeps only what names and labels the rows."""
        self.call = Call((), {})
        self.random_state = None
        self.calls_without_gradients = []
        self.trainers_inputs = {}
