"""Which rows each micro-batch held, and which of their tokens were supervised."""

from dataclasses import fields, replace

from .. import wire
from ..encoding import IGNORED
from ..job import read_rows
from ..observers.batches import Batch
from ..recorder import names
from .pairs import PairFinder, sides_of
from .registry import analysis
from .replayer import Replayer
from .row_reader import RowReader
from .sequences import Sequence, sequences_of

_PROBLEMS = [fact.name for fact in fields(wire.Rows) if fact.type == "Names"]


def _is_misnumbered(batch: Batch) -> bool:
    """Between two supervised tokens, the position goes up by one, or back to 0 for the next packed row."""
    if batch.labels is None or batch.positions is None:
        return False
    supervised, earlier, later = batch.labels != IGNORED, batch.positions[:, :-1], batch.positions[:, 1:]
    in_order = (later == earlier + 1) | ((later == 0) & (earlier > 0))
    return bool((supervised[:, :-1] & supervised[:, 1:] & ~in_order).any())


def _attends_to_padding(batch: Batch, pad: int | None) -> bool:
    """On the left only, since no token looks to its right. One such token may be a template's start."""
    if batch.mask is None or pad is None:
        return False
    return bool(((batch.ids == pad) & (batch.mask != 0))[:, :2].all(dim=1).any())


def _join_slices(replayer: Replayer, reader: RowReader, batches: list[Batch]) -> list[list[Sequence]]:
    """Under sequence parallelism a rank holds either whole rows, or its slice of the group's rows."""
    whole, size = list(map(sequences_of, batches)), replayer.job.sequence_parallel
    if size == 1:
        return whole
    segments = (reader.segments(sequence)[0] for sequences in whole for sequence in sequences)
    if all(replayer.peers.gather(all(any(m.complete for m in reader.matches(one)) for one in segments))):
        return whole
    first = replayer.job.rank // size * size
    group = replayer.peers.gather([sequences_of(batch, sliced=True) for batch in batches])[
        first : first + size
    ]
    joined = []
    for batch, slices in zip(batches, zip(*group, strict=False), strict=False):
        sequences = [sum(parts[1:], parts[0]) for parts in zip(*slices, strict=False)]
        back = (replace(one, labels=(IGNORED, *(one.labels or ())[:-1])) for one in sequences)
        joined.append(sequences if batch.shifted is None else list(back))
    return joined


def _border(reader: RowReader, sequence: Sequence) -> tuple[int, int] | None:
    """In a packed sequence: a place before which all is of the first row, and one from which none is."""
    if sequence.starts:
        return sequence.starts[0], sequence.starts[0]
    segment = reader.segments(sequence)[0]
    if len(matches := reader.matches(segment)) < 2:
        return None
    before = max(run.place for run in segment.runs if run.offset <= matches[0].spans[-1][2])
    later = (run.place for run in segment.runs if run.offset >= matches[1].spans[0][1])
    return max(before, 1), next(later, segment.runs[0].place + len(segment.ids) - 1)


def _joined_sequences(replayer: Replayer, batches: list[list[Sequence]]) -> int:
    """Without padding a micro-batch is one sequence, and without position ids its parts cannot be told."""
    settings = replayer.training.told | replayer.job.args
    unmarked = all(len(sequences) == 1 and not sequences[0].starts for sequences in batches)
    if unmarked and (settings.get("padding_free") or settings.get("packing_strategy") in ("bfd", "ffd")):
        return int(settings.get("per_device_train_batch_size") or 1)
    return 1


class _Rows:
    """Tells the data's rows from what the reader finds. With pairs, the reader has two rows for each."""

    def __init__(self, replayer: Replayer) -> None:
        job, tokenizer = replayer.job, replayer.tokenizer
        limit = tokenizer.model_max_length if job.template == "plain" else replayer.setting("limit") or None
        self.limit = int(limit) if limit and limit < 2**31 else None
        self.count = len(rows := read_rows(job.data))
        rows += read_rows(job.holdout) if replayer.training.evaluations else []
        self._sides = 2 if job.task == "pairs" else 1
        self.reader = RowReader(job, tokenizer, sides_of(rows) if self._sides == 2 else rows, self.limit)
        self._pairs = PairFinder(self.reader) if self._sides == 2 else None
        self.alike = dict(self._pairs.copies) if self._pairs else {}
        self.held_out = range(self.count, len(rows))

    def of(self, batch: Batch, sequences: list[Sequence], place: str | None) -> list[int]:
        found = [self.reader.read(sequence, place) for sequence in sequences]
        if self._pairs is None:
            known = [match for matches in found for match in matches if match.known]
            self.alike |= {match.row: match.alike for match in known if place and match.alike > 1}
            return [match.row if match.known else -1 for matches in found for match in matches]
        if (pairs := self._pairs.find(found)) is None and place:
            self.reader.note("unpaired", place)
        batch.pairs = [pair[:2] for pair in pairs or ()]
        return [pair[2] for pair in pairs or ()]

    def is_too_long(self, row: int) -> bool:
        sides = range(row * self._sides, (row + 1) * self._sides)
        return any(self.limit and self.reader.is_too_long(side, self.limit) for side in sides)

    def is_first(self, row: int) -> bool:
        return min(self.reader.variants[row * self._sides]) == row * self._sides


def _look_at_inputs(reader: RowReader, batch: Batch, sequences: list[Sequence], place: str) -> None:
    batch.borders = [_border(reader, sequence) for sequence in sequences]
    if _is_misnumbered(batch):
        reader.note("misnumbered", place)
    if _attends_to_padding(batch, reader.decoder.pad):
        reader.note("attended_padding", place)


@analysis("rows")
def identify_rows(replayer: Replayer) -> wire.Rows:
    data, seen = _Rows(replayer), replayer.training.batches.seen
    reader, rows = data.reader, []
    batches = _join_slices(replayer, reader, seen)
    reader.joined_sequences = _joined_sequences(replayer, batches)
    evaluated = [(one, sequences_of(one)) for run in replayer.training.evaluations for one in run.batches]
    reader.learn([one for sequences in (*batches, *(own for _, own in evaluated)) for one in sequences])
    for number, (batch, sequences) in enumerate(zip(seen, batches, strict=False), 1):
        replayer.recorder.beat()
        found = data.of(batch, sequences, place := f"micro-batch {number}")
        for row in (row for row in found if row >= data.count):
            reader.note("held_out", f"held-out row {row - data.count + 1}")
        rows.append([row if row < data.count else -1 for row in found])
        if replayer.job.sequence_parallel == 1:  # A rank's slice of a row need not be in one piece.
            _look_at_inputs(reader, batch, sequences, place)
    held = {row for batch, sequences in evaluated for row in data.of(batch, sequences, None)}
    due = {
        row for row in data.held_out if -1 not in held and data.is_first(row) and not data.is_too_long(row)
    }
    # A reward is read off the last token, so labels play no part.
    labelled = (
        one.labels is not None or replayer.job.objective == "reward" for own in batches for one in own
    )
    return wire.Rows(
        batches=rows,
        alike=data.alike,
        sequences=sum(map(len, batches)),
        unlabelled=sum(not one for one in labelled),
        **{problem: names(reader.findings[problem]) for problem in _PROBLEMS},
        reading=wire.Reading(
            limit=data.limit,
            too_long=list(filter(data.is_too_long, range(data.count))),
            evaluated=sorted(row for row in held if 0 <= row < data.count),
            unpaired=names(reader.findings["unpaired"]) if replayer.job.task == "pairs" else None,
            unevaluated=sorted(row - data.count for row in due - held),
            rendered=len(reader.rendered),
            found={kind: names(reader.findings[kind]) for kind in wire.READINGS},
        ),
    )
