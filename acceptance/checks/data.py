"""Did the right tokens of the right rows reach the right ranks?"""

from collections import Counter
from dataclasses import dataclass, field
from itertools import pairwise, zip_longest

from acceptance.checks.case_facts import CaseFacts
from acceptance.checks.declaration import check
from acceptance.checks.findings import NotRunError, finding, listing
from acceptance.contracts.expected import Supervision, Unknown
from acceptance.contracts.rank import Rows
from acceptance.contracts.verdict import CheckResult

# With fewer sequences than this, two honest shuffles may well come out the same.
_FEWEST_TO_SHUFFLE = 8

Round = tuple[list[int], ...]
"""The rows of one micro-batch on each data-parallel group."""


@dataclass
class Epoch:
    rounds: list[Round] = field(default_factory=list)
    seen: Counter[int] = field(default_factory=Counter)
    complete: bool = False


def _rows(case: CaseFacts) -> dict[int, Rows]:
    return case.each("rows", lambda facts: facts.rows)


@check("data.labels", "standard", "rows", applies="supervision")
def data_labels(case: CaseFacts) -> CheckResult:
    planned, rows = case.expected.supervision or Supervision(), _rows(case)
    excused = {
        "supervised_prompts": planned.prompts,
        "supervised_lead_ins": planned.prompts or planned.own_template,
        "unsupervised_answers": planned.last_answer_only,
        "unterminated": planned.own_template or planned.may_cut,
        "truncated": planned.may_cut,
    }
    for key, what in (
        ("misaligned", "Labels are not the tokens that stand in their place"),
        ("supervised_padding", "Padding is supervised"),
        ("supervised_prompts", "Prompts are supervised"),
        ("supervised_lead_ins", "The end of the prompt is supervised"),
        ("unterminated", "Answers lack the token that ends them"),
        ("unsupervised_answers", "Answers are not supervised in full"),
        ("unsupervised_endings", "The token that ends an answer is not supervised"),
        ("hidden_text", "The attention mask hides text"),
        ("attended_padding", "The attention mask does not hide the padding before the text"),
        ("misnumbered", "Position ids do not count up through an answer"),
        ("truncated", "Short rows were cut or altered"),
        ("unrecognised", "Sequences hold no row of the data"),
    ):
        wrong = {rank: names for rank, facts in rows.items() if (names := getattr(facts, key)).count}
        if wrong and not excused.get(key):
            names = next(iter(wrong.values()))
            return finding("failed", f"{what}: {listing(names)}.", observed=names.count, limit=0, ranks=wrong)
    sequences = sum(facts.sequences for facts in rows.values())
    if not sequences or any(facts.unlabelled for facts in rows.values()):
        raise NotRunError(
            "No labels were seen: pass them to the model, or compute the loss with F.cross_entropy."
        )
    return finding(
        "passed", f"In {sequences} sequences, the answers alone are supervised.", observed=0, limit=0
    )


def _copies(case: CaseFacts) -> dict[int, int]:
    """The rows that may be seen more than once in an epoch, and how often."""
    return case.plan.data.copies | {
        row: n for facts in _rows(case).values() for row, n in facts.alike.items()
    }


def _epochs(case: CaseFacts) -> list[Epoch]:
    """Splits the stream of rounds where every row has been seen, or a full last batch no longer fits."""
    rows, data, trainer = _rows(case), case.plan.data, case.ranks()[0].trainer
    leaders = [rows[rank].batches for rank in range(0, len(rows), case.plan.settings.sequence_parallel)]
    drops = case.expected.drops_last
    drops = bool(trainer and trainer.drop_last) if isinstance(drops, Unknown) else drops
    epochs: list[Epoch] = []
    copies = _copies(case)
    for batches in zip_longest(*leaders, fillvalue=list[int]()):
        if not epochs or epochs[-1].complete:
            epochs.append(Epoch())
        epoch = epochs[-1]
        epoch.rounds.append(batches)
        epoch.seen.update(row for batch in batches for row in batch)
        covered = sum(min(count, copies.get(row, 1)) for row, count in epoch.seen.items())
        epoch.complete = data.rows - covered < (sum(map(len, batches)) if drops else 1)
    return epochs


def _repeats(case: CaseFacts, epoch: Epoch) -> dict[int, list[int]]:
    """Rows seen too often, with the groups that saw them. An epoch's last round may repeat, to even out."""
    holders: dict[int, list[int]] = {}
    copies = _copies(case)
    for batches in epoch.rounds[:-1] if epoch.complete else epoch.rounds:
        for group, batch in enumerate(batches):
            for row in batch:
                holders.setdefault(row, []).append(group)
    return {row: groups for row, groups in holders.items() if len(groups) > copies.get(row, 1)}


@check("data.sharding", "standard", "rows", applies="several_ranks supervision every_row")
def data_sharding(case: CaseFacts) -> CheckResult:
    rows, size = _rows(case), case.plan.settings.sequence_parallel
    for rank, facts in rows.items():
        if facts.batches != rows[leader := rank - rank % size].batches:
            message = f"Ranks {leader} and {rank} form a sequence-parallel group, and saw different rows."
            return finding("failed", message, ranks=[leader, rank])
        if not any(facts.batches):
            return finding("failed", f"Rank {rank} saw no row of the data.", ranks=[rank])
    for number, epoch in enumerate(_epochs(case), 1):
        first = epoch.rounds[0]
        shared = {row: groups for row, groups in _repeats(case, epoch).items() if len(set(groups)) > 1}
        # Rows that come round again in a later, shuffled epoch are data.coverage's to report.
        same_round = [
            row for row in shared if any(sum(row in b for b in batches) > 1 for batches in epoch.rounds)
        ]
        if same_round or (shared and sum(epoch.seen.values()) <= case.plan.data.rows + sum(map(len, first))):
            row = (same_round or list(shared))[0]
            ranks = sorted({group * size for group in shared[row]})
            message = (
                f"In epoch {number}, {len(shared)} row(s) went to several ranks: "
                f"row {row + 1} to ranks {ranks}."
            )
            return finding("failed", message, observed=len(shared), limit=0, ranks=ranks)
    return finding(
        "passed", f"{len(rows) // size} data-parallel group(s) saw disjoint rows.", observed=0, limit=0
    )


def _planned_epochs(case: CaseFacts) -> int | None:
    """None where training may rightly stop within an epoch."""
    expected, trainer = case.expected, case.ranks()[0].trainer
    if expected.ends_with_epochs:
        return int(expected.epochs) if expected.epochs.is_integer() else None
    return int(trainer.epochs) if trainer and trainer.whole_epochs else None


@check("data.coverage", "standard", "rows", applies="supervision every_row")
def data_coverage(case: CaseFacts) -> CheckResult:
    epochs, total, ranks = _epochs(case), case.plan.data.rows, case.ranks()
    if not any(epoch.seen for epoch in epochs):
        return finding("failed", "No row of the data was seen.", observed=0, limit=total, ranks=ranks)
    for number, epoch in enumerate(epochs, 1):
        if repeats := _repeats(case, epoch):
            message = (
                f"In epoch {number}, {len(repeats)} row(s) came round again before every row had been seen, "
                f"such as row {min(repeats) + 1}; {len(epoch.seen)} of {total} rows were seen."
            )
            return finding("failed", message, observed=len(repeats), limit=0, ranks=ranks)
    complete, planned = [epoch for epoch in epochs if epoch.complete], _planned_epochs(case)
    if planned is not None and (len(complete) != planned or len(epochs) != planned):
        rest = "" if epochs[-1].complete else f" and {len(epochs[-1].seen)} of {total} rows of another"
        message = f"{planned} epoch(s) were planned, and the data was seen {len(complete)} time(s){rest}."
        return finding("failed", message, observed=len(complete), limit=planned, ranks=ranks)
    sequences = sum(facts.sequences for facts in _rows(case).values()) / case.plan.settings.sequence_parallel
    varied = min(sequences / len(epochs), len(epochs[0].seen)) >= _FEWEST_TO_SHUFFLE
    for number, (earlier, later) in enumerate(pairwise(complete), 1):
        if varied and case.expected.shuffles and earlier.rounds == later.rounds:
            message = (
                f"Epochs {number} and {number + 1} had the same order, though the data is to be shuffled."
            )
            return finding("failed", message, observed="same order", limit="different orders", ranks=ranks)
    message = f"Each of {total} rows was seen once in each of {len(complete)} epoch(s)."
    return finding("passed", message if complete else "No row was seen twice in a part of an epoch.")
