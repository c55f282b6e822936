"""The ways in which trainers make a step's loss from the summed losses of its micro-batches.

With S[i] the sum and n[i] the number of terms in micro-batch i of M on a rank, and R ranks, the loss is the
sum over ranks and micro-batches of weight[i] * S[i].
"""

USUAL = ("token-mean", "rank-mean", "batch-mean")


def weightings(counts: list[int], total: float, ranks: int, full_window: int) -> dict[str, list[float]]:
    """Returns weight[i] for each way. `counts` is n, and `total` its sum over all ranks."""
    batches = len(counts)
    on_this_rank = max(sum(counts), 1)
    sizes = [max(count, 1) for count in counts]
    return {
        "token-mean": [1 / max(total, 1)] * batches,
        "rank-mean": [1 / (on_this_rank * ranks)] * batches,
        "batch-mean": [1 / (size * batches * ranks) for size in sizes],
        # An epoch's last window may be short, and is still divided by the usual number of micro-batches.
        "batch-mean over full windows": [1 / (size * full_window * ranks) for size in sizes],
        "batch-sum": [1 / (size * ranks) for size in sizes],
        "batch-sum over ranks": [1 / size for size in sizes],
    }
