"""A batch as sequences of tokens, and those as text that knows its labels."""

import itertools
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch

from ..encoding import IGNORED
from ..subject.batch import Batch
from ..subject.images import Images
from ..subject.tokenizer import Tokenizer
from .turns import squash


@dataclass(frozen=True)
class Sequence:
    ids: tuple[int, ...]
    labels: tuple[int, ...] | None
    """Beside the tokens: each one's own id where it is supervised."""
    attended: tuple[bool, ...]
    starts: tuple[int, ...] = ()
    """Where the position ids say that another row begins."""

    def __add__(self, other: "Sequence") -> "Sequence":
        labels = None if self.labels is None or other.labels is None else self.labels + other.labels
        return Sequence(self.ids + other.ids, labels, self.attended + other.attended)


def _as_sequences(
    ids: torch.Tensor, labels: torch.Tensor | None, mask: torch.Tensor, starts: torch.Tensor | None = None
) -> list[Sequence]:
    return [
        Sequence(
            tuple(ids[row].tolist()),
            None if labels is None else tuple(labels[row].tolist()),
            tuple((mask[row] != 0).tolist()),
            () if starts is None else tuple(starts[row].nonzero().flatten().tolist()),
        )
        for row in range(len(ids))
    ]


def _mask_of(batch: Batch) -> torch.Tensor:
    return torch.ones_like(batch.ids) if batch.mask is None else batch.mask.long()


def _without_trailing_zeros(
    ids: torch.Tensor, labels: torch.Tensor, mask: torch.Tensor, eos: int | None
) -> torch.Tensor:
    """A causal model needs no mask for padding on the right, and many loops pad with 0."""
    is_filler = (ids == 0) & (labels == IGNORED)
    if eos == 0:  # The first may be an end token that was taken for padding.
        is_filler &= torch.nn.functional.pad(ids[:, :-1] == 0, (1, 0))
    return mask * (1 - is_filler.flip(1).long().cumprod(dim=1).flip(1))


def causal_sequences(batch: Batch, eos: int | None) -> list[Sequence]:
    ids = batch.ids
    labels = batch.labels
    mask = _mask_of(batch)
    if batch.aligned is not None:
        # The last target is a token that the model was never given.
        last = batch.aligned[:, -1:]
        ids = torch.cat([ids, last.clamp(min=0)], dim=1)
        labels = torch.nn.functional.pad(batch.aligned, (1, 0), value=IGNORED)
        mask = torch.cat([mask, last != IGNORED], dim=1)
    if batch.mask is None and labels is not None:
        mask = _without_trailing_zeros(ids, labels, mask, eos)
    return _as_sequences(ids, labels, mask, batch.row_starts)


def causal_slices(batch: Batch) -> list[Sequence]:
    """Under sequence parallelism, labels stay beside the logits until the ranks' slices are joined."""
    labels = batch.labels if batch.aligned is None else batch.aligned
    return _as_sequences(batch.ids, labels, _mask_of(batch))


def seq2seq_sequences(batch: Batch) -> list[Sequence]:
    """Returns the encoder's tokens as a prompt, followed by the decoder's targets as its answer."""
    if batch.aligned is None:
        return _as_sequences(batch.ids, None, _mask_of(batch))
    ids = torch.cat([batch.ids, batch.aligned.clamp(min=0)], dim=1)
    labels = torch.cat([torch.full_like(batch.ids, IGNORED), batch.aligned], dim=1)
    mask = torch.cat([_mask_of(batch), batch.aligned != IGNORED], dim=1)
    return _as_sequences(ids, labels, mask)


def sequences_of(batch: Batch, head: str, eos: int | None) -> list[Sequence]:
    if head == "causal":
        return causal_sequences(batch, eos)
    if head == "seq2seq":
        return seq2seq_sequences(batch)
    return _as_sequences(batch.ids, None, _mask_of(batch))


class Token(NamedTuple):
    place: int
    id: int
    supervised: bool


class Run(NamedTuple):
    """Tokens that are labelled alike, or one special token."""

    offset: int
    """In the segment's text."""
    place: int
    """Of its first token, in the sequence."""
    supervised: bool
    special: int | None
    size: int
    """In characters."""


@dataclass(frozen=True)
class Segment:
    """A sequence, or a row of one that is packed, without its padding."""

    ids: tuple[int, ...]
    supervised: tuple[bool, ...]
    text: str
    """Squashed."""
    marks: str
    """A 1 for each supervised character of the text, and a 0 for each other."""
    runs: list[Run]
    length: int
    """In tokens, with all those of its images."""


class Decoder:
    def __init__(self, tokenizer: Tokenizer, images: Images | None = None) -> None:
        self._tokenizer = tokenizer
        self._images = images
        self._is_blank = cache(lambda token: not tokenizer.decode([token]).strip())

    def is_of_image(self, token: int) -> bool:
        """Tells whether it may be one that an image brings."""
        return self._images is not None and (token in self._images.markers or self._is_blank(token))

    def may_come_with_an_image(self, token: int) -> bool:
        fillers = self._images.fillers if self._images else ()
        return self.is_of_image(token) or any(token in filler for filler in fillers)

    def _with_images_as_one_token(self, tokens: list[Token]) -> list[Token]:
        """Neighbouring images become one, with their white space. The analysis of images counts them."""
        if self._images is None:
            return tokens
        short: list[Token] = []
        markers = self._images.markers
        runs = [list(run) for _, run in itertools.groupby(tokens, lambda token: token.id in markers)]
        fillers = (run for run in runs[1:-1] if tuple(token.id for token in run) in self._images.fillers)
        filling = {token.place for run in fillers for token in run}
        for is_of_image, group in itertools.groupby(
            tokens, lambda token: token.place in filling or self.is_of_image(token.id)
        ):
            run = list(group)
            if is_of_image and any(token.id == self._images.token for token in run):
                run = [Token(run[0].place, self._images.token, bool(short) and short[-1].supervised)]
            short += run
        return short

    def _segment(self, every: list[Token]) -> Segment:
        tokens = self._with_images_as_one_token(every)

        def kind(token: Token) -> tuple[bool, int | None]:
            return token.supervised, token.place if self._tokenizer.is_special(token.id) else None

        marked = list(tokens)
        if len(tokens) > 1:  # Nothing predicts the first token, so its label says nothing.
            marked[0] = tokens[0]._replace(supervised=tokens[1].supervised)
        runs = []
        text = ""
        for (supervised, special_at), group in itertools.groupby(marked, kind):
            run = list(group)
            piece = squash(self._tokenizer.decode([token.id for token in run]))
            special = None if special_at is None else run[0].id
            runs.append(Run(len(text), run[0].place, supervised, special, len(piece)))
            text += piece
        return Segment(
            ids=tuple(token.id for token in tokens),
            supervised=tuple(token.supervised for token in tokens),
            text=text,
            marks="".join(str(int(run.supervised)) * run.size for run in runs),
            runs=runs,
            length=len(every),
        )

    def of_text(self, text: str) -> Segment:
        return self.of_tokens(self._tokenizer.encode(text))

    def of_tokens(self, ids: list[int]) -> Segment:
        return self._segment([Token(place, token, False) for place, token in enumerate(ids)])

    def _without_padding(self, tokens: list[Token]) -> list[Token]:
        pad = self._tokenizer.pad
        end = len(tokens)
        while end and tokens[end - 1].id == pad and not tokens[end - 1].supervised:
            end -= 1
        if 0 < end < len(tokens) and pad == self._tokenizer.eos and tokens[end - 1].id != pad:
            end += 1  # The first may be an end token that was taken for padding.
        return tokens[:end]

    def segments(self, sequence: Sequence) -> list[Segment]:
        labels = sequence.labels or sequence.ids
        segments = []
        for start, stop in itertools.pairwise((0, *sequence.starts, len(sequence.ids))):
            places = (place for place in range(start, stop) if sequence.attended[place])
            tokens = [Token(place, sequence.ids[place], labels[place] != IGNORED) for place in places]
            tokens = self._without_padding(tokens)
            if tokens:
                segments.append(self._segment(tokens))
        return segments or [self._segment([])]
