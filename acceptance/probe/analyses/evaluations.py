"""Recomputes the loss of each kept evaluation from logits, in each way that trainers average it."""

from statistics import fmean
from typing import NamedTuple

from .. import wire
from ..trainers import Evaluation
from .registry import analysis
from .replayer import Replayer


class _BatchLoss(NamedTuple):
    tokens: int
    summed: float
    auxiliary: float


def _rows_counted(run: Evaluation, batches_before: int) -> int:
    """Ranks repeat rows to fill the last round, and those are not counted."""
    if not run.due:
        return 1
    left = run.due - batches_before * run.batch_size
    return max(min(run.batch_size, left), 0)


def _weighted_mean(values: list[float], weights: list[int]) -> float:
    return sum(weight * value for weight, value in zip(weights, values, strict=True)) / (sum(weights) or 1)


def _averages(run: Evaluation, rounds: list[tuple[_BatchLoss, ...]]) -> dict[str, float]:
    """A round is one batch of each rank."""
    every: list[_BatchLoss] = []
    rows = []
    by_batch = []
    by_round = []
    for batches in rounds:
        mean_tokens = fmean(batch.tokens for batch in batches)
        for batch in batches:
            if batch.tokens:
                rows.append(_rows_counted(run, len(every)))
                by_batch.append(batch.summed / batch.tokens + batch.auxiliary)
                by_round.append(batch.summed / mean_tokens + batch.auxiliary)
            every.append(batch)
    tokens, summed, auxiliary = map(fmean, zip(*every, strict=True))
    averages = {
        "batches, by their rows": _weighted_mean(by_batch, rows),
        "rounds of batches, by their rows": _weighted_mean(by_round, rows),
        "tokens": summed / (tokens or 1) + auxiliary,
    }
    if run.keeps_filling and by_batch:
        averages["batches"] = fmean(by_batch)
        averages["rounds of batches"] = fmean(by_round)
    return averages


def _replay(replayer: Replayer, run: Evaluation) -> wire.Evaluation:
    values = run.values or replayer.initial
    if run.values and replayer.subject.unsampled:
        if run.step != replayer.training.steps[-1].number:
            return wire.Evaluation(step=run.step, reported=run.reported or 0.0, losses={}, sequences=0, due=0)
        values = replayer.final
    replayer.restore(values)
    of_this_rank = [(replayer.task.units(batch), *replayer.summed(batch)) for batch in run.batches]
    of_ranks = [[_BatchLoss(*batch) for batch in batches] for batches in replayer.peers.gather(of_this_rank)]
    sequences = sum(len(batch.ids) + int(batch.row_starts.sum()) for batch in run.batches)
    return wire.Evaluation(
        step=run.step,
        reported=run.reported or 0.0,
        losses=_averages(run, list(zip(*of_ranks, strict=False))),
        sequences=int(replayer.peers.total(sequences)),
        due=run.due,
    )


@analysis("evaluations", after=("rows",))
def replay_evaluations(replayer: Replayer) -> list[wire.Evaluation]:
    replayer.set_mode(training=False)
    runs = replayer.training.evaluations
    return [_replay(replayer, run) for run in runs if all(replayer.peers.gather(bool(run.batches)))]
