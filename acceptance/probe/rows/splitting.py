"""Gives the ledger of documents what it needs: the data's tokens, and those of all ranks' sequences."""

import itertools
from collections import Counter
from collections.abc import Iterator

from .. import wire
from ..encoding import IGNORED
from ..replaying.passes import Passes
from ..subject.batch import Batch
from .documents import Fed, Ledger, as_text
from .row_reader import RowReader
from .sequences import Sequence


def _parts(batch: Batch, row: int, sequence: Sequence) -> Iterator[list[int]]:
    """Yields the places between restarts of the positions. A part may be a single token."""
    restarts = [] if batch.positions is None else (batch.positions[row] == 0).nonzero().flatten().tolist()
    for start, stop in itertools.pairwise(dict.fromkeys([0, *restarts, len(sequence.ids)])):
        if places := [place for place in range(start, stop) if sequence.attended[place]]:
            yield places


class _Reading:
    def __init__(self, passes: Passes, reader: RowReader) -> None:
        self._job = passes.job
        self._reader = reader
        self._tokenizer = tokenizer = reader.tokenizer
        self._start = tokenizer.bos if tokenizer.bos != tokenizer.eos else None

    def _text(self, tokens: list[int]) -> str:
        """Trainers differ in whether a start token opens each document, each sequence, or neither."""
        return as_text(token for token in tokens if token != self._start)

    def _without_padding(self, sequence: Sequence, places: list[int]) -> list[int]:
        """Where the end token also pads, the first of a run of them is a document's end."""
        tokenizer, ids = self._tokenizer, sequence.ids
        labels = sequence.labels or ids
        count = len(places)
        while count and ids[places[count - 1]] == tokenizer.pad and labels[places[count - 1]] == IGNORED:
            count -= 1
        has_an_end = tokenizer.pad == tokenizer.eos and (not count or ids[places[count - 1]] != tokenizer.eos)
        return places[: count + has_an_end]

    def _is_unsupervised(self, sequence: Sequence, places: list[int]) -> bool:
        """Nothing predicts the first token. Of a dialogue, only some turns need be learnt."""
        labels = sequence.labels or sequence.ids
        hidden = (sequence.ids[place] for place in places[1:] if labels[place] == IGNORED)
        return "text" in self._reader.rows[0] and any(token != self._start for token in hidden)

    def fed(self, batch: Batch, sequences: list[Sequence], place: str) -> Iterator[Fed]:
        for row, sequence in enumerate(sequences):
            for part in _parts(batch, row, sequence):
                places = self._without_padding(sequence, part)
                if self._is_unsupervised(sequence, places):
                    self._reader.note("unsupervised_text", place)
                tokens = [sequence.ids[at] for at in places]
                if text := self._text(tokens):
                    yield Fed(text, place, self._job.overwrites_starts and tokens[0] == self._start)

    def _end(self, sequences: list[Fed]) -> list[int]:
        """A trainer's template may put a special token of its own in the place of the tokenizer's."""
        tokenizer = self._tokenizer
        if self._job.end_text:
            return tokenizer.encode(self._job.end_text)
        counts = Counter(ord(token) for fed in sequences for token in fed.text)
        special = [token for token, _ in counts.most_common() if tokenizer.is_special(token)]
        may_be_other = self._job.template == "maybe-exported" and tokenizer.eos not in counts
        return special[:1] if may_be_other and special else [tokenizer.eos or 0]

    def documents(self, count: int, sequences: list[Fed]) -> list[str] | None:
        """Returns None if the template is not known."""
        end = self._end(sequences)
        documents = []
        for number, row in enumerate(self._reader.rows[:count]):
            if "text" in row:
                tokens = self._tokenizer.encode(row["text"])
                documents.append(self._text(tokens if tokens[-len(end) :] == end else tokens + end))
            elif rendering := self._reader.rendering(number):
                documents.append(self._text(list(rendering.ids)))
            else:
                return None
        return documents


def _rounds(of_ranks: list[list[list[Fed]]], ledger: Ledger) -> wire.Rounds:
    rounds = list(itertools.zip_longest(*of_ranks, fillvalue=list[Fed]()))
    shared = 0
    for batches in rounds:
        holders = Counter(text for batch in batches for text in {fed.text for fed in batch})
        shared += sum(count > 1 and not ledger.is_repeated(text) for text, count in holders.items())
    sizes = (sum(len(fed.text) + fed.lacks_first for batch in batches for fed in batch) for batches in rounds)
    return wire.Rounds(most_tokens=max(sizes, default=0), shared=shared)


def account_for_documents(
    passes: Passes, reader: RowReader, count: int, trained: list[list[Sequence]]
) -> wire.Documents | None:
    """`count` is the number of training rows."""
    reading = _Reading(passes, reader)
    own = [
        list(reading.fed(batch, sequences, f"micro-batch {number} of rank {passes.job.rank}"))
        for number, (batch, sequences) in enumerate(zip(passes.training.seen, trained, strict=False), 1)
    ]
    of_ranks = passes.peers.gather(own)[:: passes.job.sequence_parallel]
    sequences = [fed for batches in of_ranks for batch in batches for fed in batch]
    documents = reading.documents(count, sequences)
    if documents is None:
        return None
    ledger = Ledger(documents)
    ledger.enter(sequences)
    longest = max((len(fed.text) + fed.lacks_first for fed in sequences), default=1)
    return ledger.facts(reader.limit or longest, _rounds(of_ranks, ledger))
