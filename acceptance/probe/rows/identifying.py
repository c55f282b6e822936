"""Tells which of the data's rows each micro-batch held, and what is wrong with how they reached the model."""

from dataclasses import fields, replace

from .. import wire
from ..blame import NotUnderstoodError
from ..encoding import IGNORED
from ..job import read_rows
from ..recorder import names
from ..replaying.passes import Passes
from ..subject.batch import Batch
from ..subject.images import Images
from ..subject.tokenizer import Tokenizer
from .classes import as_text, is_mislabelled
from .pairs import PairFinder, sides_of
from .row_reader import RowReader
from .sequences import Sequence, causal_slices, sequences_of
from .splitting import account_for_documents

_PROBLEMS = [fact.name for fact in fields(wire.Rows) if fact.type == "Names"]
_UNKNOWN = -1


def _is_misnumbered(batch: Batch) -> bool:
    """Between two supervised tokens, the position goes up by one, or back to 0 for the next packed row."""
    if batch.labels is None or batch.positions is None:
        return False
    supervised = batch.labels != IGNORED
    earlier = batch.positions[:, :-1]
    later = batch.positions[:, 1:]
    in_order = (later == earlier + 1) | ((later == 0) & (earlier > 0))
    return bool((supervised[:, :-1] & supervised[:, 1:] & ~in_order).any())


def _attends_to_padding(batch: Batch, pad: int | None, passes: Passes) -> bool:
    """One such token may be a template's start or its end. A causal model never looks to its right."""
    # A module of no known library may make its own mask from the padding token.
    is_shown = batch.mask is not None or (passes.job.head != "causal" and passes.architecture.takes_any_text)
    if pad is None or not is_shown:
        return False
    attended = batch.ids == pad
    if batch.mask is not None:
        attended &= batch.mask != 0
    on_the_left = attended[:, :2].all(dim=1)
    if passes.architecture.predicts_next_tokens() or passes.architecture.reads_from_the_left:
        return bool(on_the_left.any())
    return bool((on_the_left | attended[:, -2:].all(dim=1)).any())


def _feeds_the_decoder_other_tokens(batch: Batch) -> bool:
    """Each supervised target is to be predicted from the targets before it."""
    if batch.decoder_ids is None or batch.aligned is None or batch.decoder_ids.shape != batch.aligned.shape:
        return False
    supervised = batch.aligned != IGNORED
    differs = batch.decoder_ids[:, 1:] != batch.aligned[:, :-1]
    return bool((differs & supervised[:, 1:] & supervised[:, :-1]).any())


def _joined_slices(passes: Passes, reader: RowReader, batches: list[Batch]) -> list[list[Sequence]]:
    """Under sequence parallelism a rank holds either whole rows, or its slice of the group's rows."""
    size = passes.job.sequence_parallel
    whole = [sequences_of(batch, passes.job.head, reader.tokenizer.eos) for batch in batches]
    if size == 1:
        return whole
    segments = (reader.segments(sequence)[0] for sequences in whole for sequence in sequences)
    are_whole = all(any(match.complete for match in reader.matches(segment)) for segment in segments)
    if all(passes.peers.gather(are_whole)):
        return whole
    first = passes.job.rank // size * size
    group = passes.peers.gather([causal_slices(batch) for batch in batches])[first : first + size]
    joined = []
    for batch, slices in zip(batches, zip(*group, strict=False), strict=False):
        sequences = [sum(parts[1:], parts[0]) for parts in zip(*slices, strict=False)]
        if batch.aligned is not None:
            sequences = [replace(row, labels=(IGNORED, *(row.labels or ())[:-1])) for row in sequences]
        joined.append(sequences)
    return joined


def _border(reader: RowReader, sequence: Sequence) -> tuple[int, int] | None:
    """Returns a place before which all is of the first packed row, and one from which none is."""
    if sequence.starts:
        return sequence.starts[0], sequence.starts[0]
    segment = reader.segments(sequence)[0]
    matches = reader.matches(segment)
    if len(matches) < 2:
        return None
    end_of_first = matches[0].spans[-1].end
    start_of_second = matches[1].spans[0].start
    before = max(run.place for run in segment.runs if run.offset <= end_of_first)
    later = (run.place for run in segment.runs if run.offset >= start_of_second)
    return max(before, 1), next(later, segment.runs[0].place + len(segment.ids) - 1)


def _unmarked_sequences(passes: Passes, batches: list[list[Sequence]]) -> int:
    """Without padding a micro-batch is one sequence, and without position ids its parts cannot be told."""
    settings = passes.training.statement.arguments | passes.job.args
    is_unmarked = all(len(sequences) == 1 and not sequences[0].starts for sequences in batches)
    if is_unmarked and (settings.get("padding_free") or settings.get("packing_strategy") in ("bfd", "ffd")):
        return int(settings.get("per_device_train_batch_size") or 1)
    return 1


def _token_limit(passes: Passes, tokenizer: Tokenizer) -> int | None:
    limit = tokenizer.max_length if passes.job.template == "plain" else passes.setting("max_length")
    if not limit or limit >= 2**31:
        return None
    return int(limit)


def _images_in(passes: Passes) -> Images | None:
    """Returns the processor if the batches have image tokens, though all may be hidden."""
    architecture = passes.architecture
    batches = (batch for snapshot in passes.snapshots for batch in snapshot.batches)
    is_needed = passes.job.has_images or any(architecture.image_places(batch).any() for batch in batches)
    return architecture.images if is_needed else None


class _Data:
    """Tells the data's rows from what the reader finds. With pairs, the reader has two rows for each."""

    def __init__(self, passes: Passes) -> None:
        job = passes.job
        tokenizer = Tokenizer(job.model, job.args)
        self.limit = _token_limit(passes, tokenizer)
        rows = read_rows(job.data)
        self.count = len(rows)
        if passes.training.evaluations:
            rows += read_rows(job.holdout)
        self.held_out = range(self.count, len(rows))
        self._has_classes = job.head.endswith("classification")
        self._sides = 2 if job.task == "pairs" else 1
        if self._sides == 2:
            rows = sides_of(rows)
        elif self._has_classes:
            rows = list(map(as_text, rows))
        self.reader = RowReader(job, tokenizer, rows, self.limit, _images_in(passes))
        self._pairs = PairFinder(self.reader) if self._sides == 2 else None
        self.alike = dict(self._pairs.copies) if self._pairs else {}

    def rows_in(self, batch: Batch, sequences: list[Sequence], place: str | None) -> list[int]:
        """Without a place for findings, the batch may be of other data."""
        found = [self.reader.read(sequence, place) for sequence in sequences]
        batch.held = [
            [
                [row // self._sides for row in self.reader.variants[match.row]] * match.known
                for match in matches
            ]
            for matches in found
        ]
        if self._pairs is not None:
            pairs = self._pairs.find(found)
            if pairs is None and place:
                self.reader.note("unpaired", place)
            batch.pairs = [(pair.chosen, pair.rejected) for pair in pairs or ()]
            return [pair.row for pair in pairs or ()]
        for row, matches in enumerate(found if place else ()):
            for match in (match for match in matches if match.known):
                if match.alike > 1:
                    self.alike[match.row] = match.alike
                labels = (
                    batch.aligned[row].tolist() if self._has_classes and batch.aligned is not None else None
                )
                if labels and is_mislabelled(self.reader, match, sequences[row], labels):
                    self.reader.note("mislabelled", f"row {match.row + 1}")
        return [match.row if match.known else _UNKNOWN for matches in found for match in matches]

    def is_too_long(self, row: int) -> bool:
        sides = range(row * self._sides, (row + 1) * self._sides)
        return any(self.limit and self.reader.is_too_long(side, self.limit) for side in sides)

    def is_first_of_its_kind(self, row: int) -> bool:
        return min(self.reader.variants[row * self._sides]) == row * self._sides


def _look_at_inputs(
    passes: Passes, reader: RowReader, batch: Batch, sequences: list[Sequence], place: str
) -> None:
    if passes.job.head == "causal":
        batch.borders = [_border(reader, sequence) for sequence in sequences]
    if _is_misnumbered(batch):
        reader.note("misnumbered", place)
    if _attends_to_padding(batch, reader.tokenizer.pad, passes):
        reader.note("attended_padding", place)
    if _feeds_the_decoder_other_tokens(batch):
        reader.note("misaligned", place)


def _read_training(passes: Passes, data: _Data, batches: list[list[Sequence]]) -> list[list[int]]:
    rows = []
    for number, (batch, sequences) in enumerate(zip(passes.training.seen, batches, strict=False), 1):
        passes.recorder.heartbeat()
        place = f"micro-batch {number}"
        found = data.rows_in(batch, sequences, place)
        for row in found:
            if row >= data.count:
                data.reader.note("held_out", f"held-out row {row - data.count + 1}")
        batch.rows = [row if row < data.count else _UNKNOWN for row in found]
        rows.append(batch.rows)
        if passes.job.sequence_parallel == 1:  # A rank's slice of a row need not be in one piece.
            _look_at_inputs(passes, data.reader, batch, sequences, place)
    if not passes.job.given_model and not any(rows):
        raise NotUnderstoodError(
            "The model's tokenizer finds no row of the data in what the script trained on, so the script may "
            "have a tokenizer of its own. Use the model's, or leave 'data' out of 'offers'."
        )
    return rows


def _unlabelled(passes: Passes, batches: list[list[Sequence]]) -> int:
    if passes.job.objective == "reward":  # It is read off the last token, so labels play no part.
        return 0
    pairs = zip(passes.training.seen, batches, strict=False)
    return sum(len(sequences) for batch, sequences in pairs if not batch.is_labelled)


def identify_rows(passes: Passes) -> wire.Rows:
    job = passes.job
    passes.architecture.ensure_planned_head()
    data = _Data(passes)
    reader = data.reader
    trained = _joined_slices(passes, reader, passes.training.seen)
    reader.unmarked_sequences = _unmarked_sequences(passes, trained)
    evaluated_batches = [batch for evaluation in passes.training.evaluations for batch in evaluation.batches]
    evaluated = [sequences_of(batch, job.head, reader.tokenizer.eos) for batch in evaluated_batches]
    reader.learn([sequence for sequences in (*trained, *evaluated) for sequence in sequences])
    rows = _read_training(passes, data, trained)
    documents = account_for_documents(passes, reader, data.count, trained) if job.splits else None
    evaluated_rows: set[int] = set()
    for batch, sequences in zip(evaluated_batches, evaluated, strict=True):
        evaluated_rows.update(data.rows_in(batch, sequences, None))
    due = {row for row in data.held_out if data.is_first_of_its_kind(row) and not data.is_too_long(row)}
    unevaluated = set() if _UNKNOWN in evaluated_rows else due - evaluated_rows
    return wire.Rows(
        batches=rows,
        alike=data.alike,
        sequences=sum(map(len, trained)),
        unlabelled=_unlabelled(passes, trained),
        **{problem: names(reader.findings[problem]) for problem in _PROBLEMS},
        documents=documents,
        unsupervised_text=names(reader.findings["unsupervised_text"]) if job.splits else None,
        reading=wire.Reading(
            limit=data.limit,
            too_long=list(filter(data.is_too_long, range(data.count))),
            evaluated=sorted(row for row in evaluated_rows if 0 <= row < data.count),
            unpaired=names(reader.findings["unpaired"]) if job.task == "pairs" else None,
            unevaluated=sorted(row - data.count for row in unevaluated),
            mislabelled=names(reader.findings["mislabelled"])
            if job.head.endswith("classification")
            else None,
            rendered=len(reader.rendered),
            found={kind: names(reader.findings[kind]) for kind in wire.READINGS},
        ),
    )
