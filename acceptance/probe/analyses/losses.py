"""The loss on fixed rows, with the initial adapter and with the trained one."""

import torch

from .. import wire
from ..encoding import encode
from ..job import read_rows
from ..subject.batch import Batch
from ..subject.tokenizer import Tokenizer
from ..tasks import Task
from ..tasks.sft import CrossEntropy
from .registry import analysis
from .replayer import Replayer


def _before_and_after(
    replayer: Replayer, batches: list[Batch], counted: list[bool], task: Task
) -> wire.Losses:
    tokens = replayer.peers.total(sum(task.units(b) for b, on in zip(batches, counted, strict=True) if on))
    weights = [on / max(tokens, 1) for on in counted]
    replayer.set_mode(training=False)
    facts = {}
    for name, values in (("before", replayer.initial), ("after", replayer.final)):
        replayer.restore(values)
        facts[name] = replayer.loss(batches, weights, task)
    return wire.Losses(**facts, tokens=int(tokens))


@analysis("falls", after=("rows", "replay"))
def first_step_losses(replayer: Replayer, task: Task | None = None) -> wire.Losses:
    # A few rows may all be of one class, whose loss rightly rises as the others are learnt.
    steps = replayer.snapshots if replayer.job.head.endswith("classification") else replayer.snapshots[:1]
    batches = [batch for snapshot in steps for batch in snapshot.batches]
    return _before_and_after(replayer, batches, [True] * len(batches), task or replayer.task)


@analysis("overfit")
def overfit_losses(replayer: Replayer) -> wire.Overfit:
    task = replayer.task if replayer.job.task in ("pairs", "reference_loss") else CrossEntropy(replayer)
    return wire.Overfit(**vars(first_step_losses(replayer, task)), frozen=replayer.training.frozen)


@analysis("holdout", tokens=True)
def holdout_losses(replayer: Replayer) -> wire.Holdout:
    """One row to a pass, so that no padding enters. A rank that runs out repeats a row at no weight."""
    rows = read_rows(replayer.job.holdout)
    job = replayer.job
    places = [turn * job.world_size + job.rank for turn in range(-(-len(rows) // job.world_size))]
    tokenizer = Tokenizer(job.model, job.args)
    batches = []
    for place in places:
        row = rows[place % len(rows)]
        encoded = encode(row, tokenizer.encode_as_the_recipe_does, tokenizer.eos, tokenizer.max_length)
        ids = torch.tensor([encoded.ids])
        batch = replayer.architecture.sample(replayer.first_batch, ids, torch.ones_like(ids))
        batch.labels = torch.tensor([encoded.labels])
        batches.append(batch)
    counted = [place < len(rows) for place in places]
    facts = _before_and_after(replayer, batches, counted, CrossEntropy(replayer))
    return wire.Holdout(
        **vars(facts), rows=int(replayer.peers.total(sum(counted))), forward_passes=len(places)
    )
