"""Which rows each micro-batch held, and which of their tokens were supervised."""

from dataclasses import fields, replace

from .. import wire
from ..encoding import IGNORED
from ..job import read_rows
from ..observers.batches import Batch
from ..recorder import names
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


@analysis("rows")
def identify_rows(replayer: Replayer) -> wire.Rows:
    job, seen, evaluations = replayer.job, replayer.training.batches.seen, replayer.training.evaluations
    data, tokenizer = read_rows(job.data), replayer.tokenizer
    limit = tokenizer.model_max_length if job.template == "plain" else replayer.setting("limit") or None
    limit = int(limit) if limit and limit < 2**31 else None
    reader = RowReader(job, tokenizer, data + (read_rows(job.holdout) if evaluations else []), limit)
    batches = _join_slices(replayer, reader, seen)
    evaluated = [one for run in evaluations for batch in run.batches for one in sequences_of(batch)]
    reader.learn([*(sequence for sequences in batches for sequence in sequences), *evaluated])
    rows, alike = [], dict[int, int]()
    for number, (batch, sequences) in enumerate(zip(seen, batches, strict=False), 1):
        replayer.recorder.beat()
        place = f"micro-batch {number}"
        matches = [match for sequence in sequences for match in reader.read(sequence, place)]
        for match in (match for match in matches if match.known and match.row >= len(data)):
            reader.note("held_out", f"held-out row {match.row - len(data) + 1}")
        rows.append([match.row if match.known and match.row < len(data) else -1 for match in matches])
        alike |= {match.row: match.alike for match in matches if match.known and match.alike > 1}
        if job.sequence_parallel == 1:  # A rank's slice of a row need not be in one piece.
            batch.borders = [_border(reader, sequence) for sequence in sequences]
            if _is_misnumbered(batch):
                reader.note("misnumbered", place)
            if _attends_to_padding(batch, reader.decoder.pad):
                reader.note("attended_padding", place)
    read = [match for one in dict.fromkeys(evaluated) for match in reader.read(one, None)]
    held = [match for match in read if match.known]
    due = (at for at in range(len(data), len(reader.rows)) if min(reader.variants[at]) == at)
    due = (at for at in due if not (limit and reader.is_too_long(at, limit)))
    unseen = set(due if len(held) == len(read) else ()) - {match.row for match in held}
    return wire.Rows(
        batches=rows,
        alike=alike,
        sequences=sum(map(len, batches)),
        unlabelled=sum(sequence.labels is None for sequences in batches for sequence in sequences),
        **{problem: names(reader.findings[problem]) for problem in _PROBLEMS},
        reading=wire.Reading(
            limit=limit,
            too_long=[row for row in range(len(data)) if limit and reader.is_too_long(row, limit)],
            evaluated=sorted({match.row for match in held if match.row < len(data)}),
            unevaluated=sorted(at - len(data) for at in unseen),
            rendered=len(reader.rendered),
            found={kind: names(reader.findings[kind]) for kind in wire.READINGS},
        ),
    )
