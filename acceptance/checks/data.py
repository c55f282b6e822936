"""Did the right rows reach the right ranks?"""

from itertools import pairwise

from acceptance.checks.case_facts import CaseFacts
from acceptance.checks.declaration import check
from acceptance.checks.documents import documents_covered, documents_sharded
from acceptance.checks.epochs import UNKNOWN, Epoch, Stream, planned_epochs
from acceptance.checks.findings import NotRunError, finding
from acceptance.checks.labels import unless_packed_in_an_unknown_way
from acceptance.checks.launches import LOST_CURE
from acceptance.checks.tolerances import LEAST_SHARE
from acceptance.contracts.verdict import CheckResult

# With fewer sequences than this, two honest shuffles may well come out the same.
_FEWEST_TO_SHUFFLE = 8
_READS = ("rows", "rows.reading")
_SPLIT = "Rows are split over sequences, and the release that made this evidence did not follow tokens."


def _splits(case: CaseFacts) -> bool:
    return bool(case.with_reported.supervision and case.with_reported.supervision.splits)


def _ensure_rows_known(case: CaseFacts, stream: Stream) -> None:
    """Rows that cannot be told from others are never seen twice, nor on two ranks."""
    known, total = stream.seen.total() - stream.seen[UNKNOWN], stream.seen.total()
    if known < LEAST_SHARE * total:
        raise NotRunError(
            f"Only {known} of the {total} rows that were trained on could be told from the others. "
            "Use rows that differ within their first tokens, or a higher length limit."
        )
    for rank, facts in case.ranks().items():
        if sum(len(step.batch_sizes) for step in facts.steps) != len(stream.rows[rank].batches):
            raise NotRunError(f"Rank {rank}'s steps do not add up to its micro-batches. {LOST_CURE}")


def _ends_unplanned(case: CaseFacts, epochs: list[Epoch]) -> bool:
    """Whether training ends within an epoch, at a step that neither the case nor its script accounts for."""
    expected, first = case.expected, case.ranks()[0]
    is_planned = expected.steps or expected.ends_with_epochs or first.trainer or expected.ends_by_itself
    return not (epochs[-1].complete or is_planned or len(first.steps) == expected.given_steps)


def _coverage(case: CaseFacts, stream: Stream, total: int) -> CheckResult:
    epochs, ranks = stream.epochs(total), case.ranks()
    if not stream.seen:
        return finding("failed", "No row of the data was seen.", observed=0, limit=total, ranks=ranks)
    if (distinct := len(stream.seen.keys() - {UNKNOWN})) > stream.kept:
        message = f"{distinct} rows were trained on, and only {stream.kept} are not set aside."
        return finding("failed", message, observed=distinct, limit=stream.kept, ranks=ranks)
    for number, epoch in enumerate(epochs, 1):
        if repeats := stream.repeats(epoch):
            message = (
                f"In epoch {number}, {len(repeats)} row(s) came round again before every row had been seen, "
                f"such as row {min(repeats) + 1}; {epoch.covered} of {total} rows were seen."
            )
            return finding("failed", message, observed=len(repeats), limit=0, ranks=ranks)
    complete, planned = [epoch for epoch in epochs if epoch.complete], planned_epochs(case)
    if planned is not None and (len(complete) != planned or len(epochs) != planned):
        rest = "" if epochs[-1].complete else f" and {epochs[-1].covered} of {total} rows of another"
        message = f"{planned} epoch(s) were planned, and the data was seen {len(complete)} time(s){rest}."
        return finding("failed", message, observed=len(complete), limit=planned, ranks=ranks)
    sequences = sum(facts.sequences for facts in stream.rows.values()) / case.plan.settings.sequence_parallel
    sequences /= case.expected.sequences_per_row
    varied = min(sequences / len(epochs), len(epochs[0].seen)) >= _FEWEST_TO_SHUFFLE
    for number, (earlier, later) in enumerate(pairwise(complete), 1):
        if varied and case.expected.shuffles and earlier.rounds == later.rounds:
            message = (
                f"Epochs {number} and {number + 1} had the same order, though the data is to be shuffled."
            )
            return finding("failed", message, observed="same order", limit="different orders", ranks=ranks)
    if _ends_unplanned(case, epochs):
        message = (
            f"Training ended after {epochs[-1].covered} of an epoch's {total} rows, and the case plans no "
            "such end. State max_steps or num_train_epochs under 'args'."
        )
        return finding("not-run", message)
    message = f"Each of {total} rows was seen once in each of {len(complete)} epoch(s)."
    left = stream.kept - total
    asides = {
        "set aside": case.plan.data.rows - stream.kept,
        f"left out {'to even out the ranks' if left == stream.odd else 'as too long'}": left,
        "seen, and not told from others": stream.seen[UNKNOWN],
    }
    aside = "".join(f" Rows {what}: {count}." for what, count in asides.items() if count)
    return finding(
        "passed", (message if complete else "No row was seen twice in a part of an epoch.") + aside
    )


def _likeliest(case: CaseFacts, stream: Stream) -> tuple[int, CheckResult]:
    _ensure_rows_known(case, stream)
    results = [(size, _coverage(case, stream, size)) for size in stream.sizes()]
    return next((result for result in results if result[1].status == "passed"), results[0])


@check("data.sharding", "standard", *_READS, applies="several_ranks supervision every_row")
@unless_packed_in_an_unknown_way
def data_sharding(case: CaseFacts) -> CheckResult:
    if _splits(case) and case.format.records("rows.documents"):
        return documents_sharded(case)
    stream, size = Stream(case), case.plan.settings.sequence_parallel
    for rank, facts in (rows := stream.rows).items():
        if facts.batches != rows[leader := rank - rank % size].batches:
            message = f"Ranks {leader} and {rank} form a sequence-parallel group, and saw different rows."
            return finding("failed", message, ranks=[leader, rank])
        if not any(facts.batches):
            return finding("failed", f"Rank {rank} saw no row of the data.", ranks=[rank])
    if _splits(case):
        return finding("not-applicable", _SPLIT)
    total = _likeliest(case, stream)[0]
    for number, epoch in enumerate(stream.epochs(total), 1):
        shared = {row: groups for row, groups in stream.repeats(epoch).items() if len(set(groups)) > 1}
        # Rows that come round again in a later, shuffled epoch are data.coverage's to report.
        doubled = {
            row
            for batches in epoch.rounds
            for at, own in enumerate(batches)
            for row in own
            if any(row in other for other in batches[:at])
        }
        same_round = [row for row in shared if row in doubled]
        if same_round or (shared and epoch.seen.total() <= total + sum(map(len, epoch.rounds[0]))):
            row = (same_round or list(shared))[0]
            ranks = sorted({group * size for group in shared[row]})
            message = (
                f"In epoch {number}, {len(shared)} row(s) went to several ranks: row {row + 1} to {ranks}."
            )
            return finding("failed", message, observed=len(shared), limit=0, ranks=ranks)
    known = stream.seen.total() - stream.seen[UNKNOWN]
    share = f", in {known} of the {stream.seen.total()} that were seen" if stream.seen[UNKNOWN] else ""
    message = f"{len(rows) // size} data-parallel group(s) saw disjoint rows{share}."
    return finding("passed", message, observed=0, limit=0)


@check("data.coverage", "standard", *_READS, applies="supervision every_row")
@unless_packed_in_an_unknown_way
def data_coverage(case: CaseFacts) -> CheckResult:
    if _splits(case) and case.format.records("rows.documents"):
        return documents_covered(case)
    return finding("not-applicable", _SPLIT) if _splits(case) else _likeliest(case, Stream(case))[1]
