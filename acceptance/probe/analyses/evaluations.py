"""Recomputes the loss of each kept evaluation from logits."""

from statistics import fmean

from .. import wire
from ..trainers import Evaluation
from .registry import analysis
from .replayer import Replayer


def _replay(replayer: Replayer, run: Evaluation) -> wire.Evaluation:
    values = run.values or replayer.initial
    if run.values and replayer.subject.unsampled:
        if run.step != replayer.training.steps[-1].number:
            return wire.Evaluation(step=run.step, reported=run.reported or 0.0, losses={}, sequences=0, due=0)
        values = replayer.final
    replayer.restore(values)
    own = [(replayer.task.units(batch), *replayer.summed(batch)) for batch in run.batches]
    means, rounds, weights, sums = [], [], [], list[tuple[int, float, float]]()
    for batches in zip(*replayer.peers.gather(own), strict=False):
        for tokens, total, penalty in batches:
            # Ranks repeat rows to fill the last round. Those are not counted.
            weight = max(min(run.batch_size, run.due - len(sums) * run.batch_size), 0) if run.due else 1
            sums.append((tokens, total, penalty))
            if tokens:
                weights.append(weight)
                means.append(total / tokens + penalty)
                rounds.append(total * len(batches) / sum(batch[0] for batch in batches) + penalty)

    def by_rows(values: list[float]) -> float:
        return sum(weight * value for weight, value in zip(weights, values, strict=True)) / (
            sum(weights) or 1
        )

    tokens, total, penalty = map(fmean, zip(*sums, strict=True))
    ways = {"batches": means, "rounds of batches": rounds} if run.keeps_filling and means else {}
    return wire.Evaluation(
        step=run.step,
        reported=run.reported or 0.0,
        losses={
            "batches, by their rows": by_rows(means),
            "rounds of batches, by their rows": by_rows(rounds),
            "tokens": total / (tokens or 1) + penalty,
            **{way: fmean(values) for way, values in ways.items()},
        },
        sequences=int(
            replayer.peers.total(sum(len(batch.ids) + int(batch.row_starts.sum()) for batch in run.batches))
        ),
        due=run.due,
    )


@analysis("evaluations", after=("rows",))
def replay_evaluations(replayer: Replayer) -> list[wire.Evaluation]:
    replayer.set_mode(training=False)
    runs = replayer.training.evaluations
    return [_replay(replayer, run) for run in runs if all(replayer.peers.gather(bool(run.batches)))]
