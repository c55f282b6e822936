"""A batch as sequences of tokens, and those as text that knows its labels."""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch

from ..encoding import IGNORED
from ..observers.batches import Batch
from .row_finder import squash

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class Sequence:
    ids: tuple[int, ...]
    labels: tuple[int, ...] | None
    attended: tuple[bool, ...]
    starts: tuple[int, ...] = ()
    """Where the position ids say that another row begins."""

    def __add__(self, other: "Sequence") -> "Sequence":
        labels = None if self.labels is None or other.labels is None else self.labels + other.labels
        return Sequence(self.ids + other.ids, labels, self.attended + other.attended)


def sequences_of(batch: Batch, *, sliced: bool = False) -> list[Sequence]:
    ids, labels, positions = batch.ids, batch.labels, batch.positions
    mask = torch.ones_like(ids) if batch.mask is None else batch.mask
    starts = torch.zeros_like(ids, dtype=torch.bool)
    if positions is not None and not sliced:
        starts[:, 1:-1] = (positions[:, 1:-1] == 0) & (positions[:, 2:] == 1)
    if batch.shifted is not None and sliced:
        labels = batch.shifted  # Shifted back once the slices are joined.
    elif batch.shifted is not None:
        # The last target is a token that the model was never given.
        labels = torch.nn.functional.pad(batch.shifted, (1, 0), value=IGNORED)
        ids = torch.cat([ids, batch.shifted[:, -1:].clamp(min=0)], dim=1)
        mask = torch.cat([mask, batch.shifted[:, -1:] != IGNORED], dim=1)
    return [
        Sequence(
            tuple(ids[at].tolist()),
            None if labels is None else tuple(labels[at].tolist()),
            tuple((mask[at] != 0).tolist()),
            tuple(starts[at].nonzero().flatten().tolist()),
        )
        for at in range(len(ids))
    ]


class Run(NamedTuple):
    """Tokens that are labelled alike, or one special token."""

    offset: int
    place: int
    """Of its first token, in the sequence."""
    supervised: bool
    special: int | None
    size: int


@dataclass(frozen=True)
class Segment:
    """A sequence, or a row of one that is packed, without its padding."""

    ids: tuple[int, ...]
    supervised: tuple[bool, ...]
    text: str
    marks: str
    runs: list[Run]


class Decoder:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", folder: str) -> None:
        self._tokenizer, self._plain = tokenizer, None
        self.bos, self.eos, self.pad = tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id
        added = getattr(tokenizer, "added_tokens_decoder", {})
        self._special = {*tokenizer.all_special_ids, *(key for key, token in added.items() if token.special)}
        self._size = max(len(tokenizer), max(self._special, default=0) + 1)
        if (path := Path(folder, "tokenizer.json")).is_file():
            from tokenizers import Tokenizer

            self._plain = Tokenizer.from_file(str(path))
            self._plain.no_truncation()
            self._plain.no_padding()

    def is_special(self, token: int) -> bool:
        """So is one that the trainer has added."""
        return token in self._special or token >= self._size

    def encode(self, text: str) -> list[int]:
        """Without transformers where that can be, since its tokenizer may be what is broken."""
        if self._plain:
            return list(self._plain.encode(text, add_special_tokens=False).ids)
        return list(self._tokenizer(text, add_special_tokens=False)["input_ids"])

    def decode(self, ids: list[int]) -> str:
        known = [token for token in ids if 0 <= token < self._size]
        if self._plain and all(map(self._plain.id_to_token, known)):
            return str(self._plain.decode(known, skip_special_tokens=False))
        return str(self._tokenizer.decode(known, clean_up_tokenization_spaces=False))

    def _segment(self, tokens: list[tuple[int, int, bool]]) -> Segment:
        """Each token is its place, its id, and whether it is supervised."""
        runs, pieces, offset = [], [], 0
        # Nothing predicts the first token, so its label says nothing.
        marked = [(*tokens[0][:2], tokens[:2][-1][2]), *tokens[1:]] if tokens else []
        kinds = itertools.groupby(marked, lambda t: (t[2], t[0] if self.is_special(t[1]) else None))
        for (supervised, special), run in kinds:
            places, ids, _ = zip(*run, strict=True)
            pieces.append(squash(self.decode(list(ids))))
            runs.append(
                Run(offset, places[0], supervised, None if special is None else ids[0], len(pieces[-1]))
            )
            offset += len(pieces[-1])
        marks = "".join(str(int(run.supervised)) * run.size for run in runs)
        return Segment(tuple(t[1] for t in tokens), tuple(t[2] for t in tokens), "".join(pieces), marks, runs)

    def of_text(self, text: str) -> Segment:
        return self._segment([(at, token, False) for at, token in enumerate(self.encode(text))])

    def segments(self, sequence: Sequence) -> list[Segment]:
        labels, found = sequence.labels or sequence.ids, []
        for start, stop in itertools.pairwise((0, *sequence.starts, len(sequence.ids))):
            tokens = [
                (at, sequence.ids[at], labels[at] != IGNORED)
                for at in range(start, stop)
                if sequence.attended[at]
            ]
            padding = len(list(itertools.takewhile(lambda t: t[1:] == (self.pad, False), reversed(tokens))))
            if (
                padding
                and self.pad == self.eos
                and padding < len(tokens)
                and tokens[-padding - 1][1] != self.eos
            ):
                padding -= 1  # The first may be an end token that was taken for padding.
            if tokens := tokens[: len(tokens) - padding]:
                found.append(self._segment(tokens))
        return found or [self._segment([])]
