"""Which rows each micro-batch held, and which of their tokens were supervised."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, fields

import torch

from .. import wire
from ..encoding import IGNORED
from ..job import read_rows
from ..observers.batches import Batch
from ..recorder import names
from .registry import analysis
from .replayer import Replayer
from .row_finder import Match, RowFinder, squash

_PROBLEMS = [fact.name for fact in fields(wire.Rows) if fact.type == "Names"]
# A token may straddle the border between a template's words and an answer.
_STRADDLE = 1


@dataclass
class Sequence:
    ids: list[int]
    labels: list[int] | None
    attended: list[bool]

    def __add__(self, other: "Sequence") -> "Sequence":
        labels = None if self.labels is None or other.labels is None else self.labels + other.labels
        return Sequence(self.ids + other.ids, labels, self.attended + other.attended)


def _sequences(batch: Batch, *, sliced: bool) -> list[Sequence]:
    ids, labels = batch.ids, batch.labels
    mask = torch.ones_like(ids) if batch.mask is None else batch.mask
    if batch.shifted is not None and sliced:
        labels = batch.shifted  # Shifted back once the slices are joined.
    elif batch.shifted is not None:
        # The last target is a token that the model was never given.
        labels = torch.nn.functional.pad(batch.shifted, (1, 0), value=IGNORED)
        ids = torch.cat([ids, batch.shifted[:, -1:].clamp(min=0)], dim=1)
        mask = torch.cat([mask, batch.shifted[:, -1:] != IGNORED], dim=1)
    return [
        Sequence(ids[at].tolist(), None if labels is None else labels[at].tolist(), (mask[at] != 0).tolist())
        for at in range(len(ids))
    ]


def _is_misnumbered(batch: Batch) -> bool:
    """Between two supervised tokens, the position goes up by one, or back to 0 for the next packed row."""
    positions = batch.kwargs.get("position_ids")
    if (
        batch.labels is None
        or not isinstance(positions, torch.Tensor)
        or positions.shape != batch.labels.shape
    ):
        return False
    supervised, earlier, later = batch.labels != IGNORED, positions[:, :-1], positions[:, 1:]
    in_order = (later == earlier + 1) | ((later == 0) & (earlier > 0))
    return bool((supervised[:, :-1] & supervised[:, 1:] & ~in_order).any())


class _Reader:
    def __init__(self, replayer: Replayer) -> None:
        self._tokenizer = tokenizer = replayer.tokenizer
        self._rows = read_rows(replayer.job.data)
        self._eos = tokenizer.eos_token_id
        self._pad = tokenizer.pad_token_id
        added = getattr(tokenizer, "added_tokens_decoder", {})
        self._special = {*tokenizer.all_special_ids, *(key for key, token in added.items() if token.special)}
        self.alike: dict[int, int] = {}
        self.problems: dict[str, list[str]] = defaultdict(list)

        def as_decoded(text: str) -> str:
            return self._decode(tokenizer(text, add_special_tokens=False)["input_ids"])

        self._finder = RowFinder(
            [
                tuple(
                    (message["role"] == "assistant", as_decoded(message["content"]))
                    for message in row["messages"]
                )
                for row in self._rows
            ]
        )

    def _decode(self, ids: list[int]) -> str:
        return squash(
            self._tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        )

    def _kind(self, token: tuple[int, int, bool]) -> tuple[bool, bool]:
        """Whether it is supervised, and whether it ends a turn. A template may use its own end token."""
        supervised = token[1] != IGNORED
        return supervised, token[0] == self._eos or (supervised and token[0] in self._special)

    def _find(self, sequence: Sequence) -> tuple[list[Match], str, dict[int, bool]]:
        """The rows, each character's mark, and for each offset with an end token whether it is supervised."""
        labels = sequence.labels or sequence.ids
        tokens = [t for t in zip(sequence.ids, labels, sequence.attended, strict=True) if t[2]]
        text = marks = ""
        endings: dict[int, bool] = {}
        for (supervised, ends), run in itertools.groupby(tokens, self._kind):
            if ends:
                endings.setdefault(len(text), supervised)
            piece = self._decode([token[0] for token in run])
            text, marks = text + piece, marks + str(int(supervised)) * len(piece)
        return self._finder.find(text, marks), marks, endings

    def holds_whole_rows(self, sequences: list[Sequence]) -> bool:
        return all(any(match.complete for match in self._find(sequence)[0]) for sequence in sequences)

    def attends_to_padding(self, batch: Batch) -> bool:
        """On the left only, since no token looks to its right. One such token may be a template's start."""
        if batch.mask is None or self._pad is None:
            return False
        return bool(((batch.ids == self._pad) & (batch.mask != 0))[:, :2].all(dim=1).any())

    def _judge_tokens(self, sequence: Sequence, labels: list[int], place: str) -> None:
        tokens = [t for t in zip(sequence.ids, labels, sequence.attended, strict=True) if t[1] != IGNORED]
        # Some templates teach the end of one turn at the first token of the next.
        if any(label not in (token, self._eos) for token, label, _ in tokens):
            self.problems["misaligned"].append(place)
        if any(not attended or token == self._pad != self._eos for token, _, attended in tokens):
            self.problems["supervised_padding"].append(place)
        hidden = {token for token, seen in zip(sequence.ids, sequence.attended, strict=True) if not seen}
        # A trainer may pad with any one token, and _sequences pads with 0.
        if len(hidden - {0, self._eos}) > 1:
            self.problems["hidden_text"].append(place)

    def _judge_row(self, match: Match, marks: str, endings: dict[int, bool]) -> Iterator[str]:
        prompts = "".join(marks[start:end] for answer, start, end in match.spans if not answer)
        answers = [(start, end) for answer, start, end in match.spans if answer]
        if not self._rows[match.row].get("train_on_prompt"):
            if prompts.count("1") > _STRADDLE:
                yield "supervised_prompts"
            if any(marks[start - 1 : start] == "1" for start, _ in answers):
                yield "supervised_lead_ins"
        if any("0" in marks[start:end] for start, end in answers):
            yield "unsupervised_answers"
        if not match.complete:
            yield "truncated"
        elif match.spans[-1][2] not in endings:
            yield "unterminated"
        elif not endings[match.spans[-1][2]]:
            yield "unsupervised_endings"

    def read(self, sequence: Sequence, place: str) -> list[int]:
        matches, marks, endings = self._find(sequence)
        if not matches:
            self.problems["unrecognised"].append(place)
        if sequence.labels is not None:
            self._judge_tokens(sequence, sequence.labels, place)
            for match in matches:
                for problem in self._judge_row(match, marks, endings):
                    self.problems[problem].append(f"row {match.row + 1}")
        self.alike |= {match.row: match.alike for match in matches if match.alike > 1}
        return [match.row for match in matches]


def _join_slices(replayer: Replayer, reader: _Reader, batches: list[Batch]) -> list[list[Sequence]]:
    """Under sequence parallelism a rank holds either whole rows, or its slice of the group's rows."""
    whole = [_sequences(batch, sliced=False) for batch in batches]
    size = replayer.job.sequence_parallel
    if size == 1 or all(replayer.peers.gather(all(map(reader.holds_whole_rows, whole)))):
        return whole
    first = replayer.job.rank // size * size
    group = replayer.peers.gather([_sequences(batch, sliced=True) for batch in batches])[first : first + size]
    joined = []
    for batch, slices in zip(batches, zip(*group, strict=False), strict=False):
        joined.append([sum(parts[1:], parts[0]) for parts in zip(*slices, strict=False)])
        for sequence in joined[-1] if batch.shifted is not None else ():
            sequence.labels = [IGNORED, *(sequence.labels or [])[:-1]]
    return joined


@analysis("rows")
def identify_rows(replayer: Replayer) -> wire.Rows:
    reader = _Reader(replayer)
    batches = _join_slices(replayer, reader, replayer.training.batches.seen)
    rows = []
    for number, sequences in enumerate(batches, 1):
        replayer.recorder.beat()
        rows.append([row for sequence in sequences for row in reader.read(sequence, f"micro-batch {number}")])
    if replayer.job.sequence_parallel == 1:  # A rank's slice of a row need not be in one piece.
        for problem, holds in (
            ("misnumbered", _is_misnumbered),
            ("attended_padding", reader.attends_to_padding),
        ):
            numbered = enumerate(replayer.training.batches.seen, 1)
            reader.problems[problem] = [f"micro-batch {n}" for n, batch in numbered if holds(batch)]
    return wire.Rows(
        batches=rows,
        alike=reader.alike,
        sequences=sum(map(len, batches)),
        unlabelled=sum(sequence.labels is None for sequences in batches for sequence in sequences),
        **{problem: names(dict.fromkeys(reader.problems[problem])) for problem in _PROBLEMS},
    )
