"""Which completions were trained on, and whether the policy itself sampled them."""

import json
from pathlib import Path

import torch

from .. import wire
from ..recipes.objective_arguments import reports_its_sampling
from ..recorder import names
from ..rollouts.rollout import Use
from ..subject.batch import Batch
from ..tasks.policy import Policy
from .registry import analysis
from .replayer import Replayer

_ENOUGH_TOKENS = 16


def _model_has_a_penalty(folder: str) -> bool:
    path = Path(folder, "generation_config.json")
    return path.is_file() and json.loads(path.read_bytes()).get("repetition_penalty") not in (None, 1)


def _is_moved(replayer: Replayer, batch: Batch, use: Use) -> bool:
    """Tells whether a completion is trained on at other positions than it was sampled at."""
    is_padded = use.logits.start >= len(use.rollout.prompt)
    return is_padded and replayer.architecture.is_moved_by_left_padding(batch)


def _sampling_error(replayer: Replayer, task: Policy) -> float | None:
    """Returns the median distance of the sampler's log-probabilities from the policy's, at its worst.

    It is taken over each step, and over each long completion.

    Where top-k or the like has ruled tokens out, the others can only have become more likely.
    """
    if not task.table.saw_sampling or not task.known or task.sampler.is_altered:
        return None
    is_overridden = reports_its_sampling(replayer.training.statement.arguments)
    if (_model_has_a_penalty(replayer.job.model) and not is_overridden) or replayer.training.dropout:
        return None
    task.prepare()
    medians = []
    for snapshot in task.known:
        gaps = [torch.zeros(0)]
        for batch in snapshot.batches:
            for use in task.uses(batch):
                if use.rollout.sampled_logps is None or _is_moved(replayer, batch, use):
                    continue
                sampled = torch.tensor(use.rollout.sampled_logps)[task.counted(use.rollout)]
                gap = task.fixed_logps(batch, use).old - sampled
                is_whole = use.rollout.had_every_token or task.sampler.keeps_every_token
                gaps.append(gap.abs() if is_whole else gap.clamp(min=0))
        medians += [float(gap.median()) for gap in gaps if len(gap) >= _ENOUGH_TOKENS]
        if len(every := torch.cat(gaps)):
            medians.append(float(every.median()))
    return max(medians, default=None)


@analysis("rollouts", tokens=True)
def read_rollouts(replayer: Replayer) -> wire.Rollouts:
    task = replayer.task
    assert isinstance(task, Policy)
    table = task.table
    if reports_its_sampling(replayer.training.statement.arguments):
        table.look_at_first_epoch()
    lengths = {len(rollout.completion) for rollouts in table.rounds.values() for rollout in rollouts}
    starts = [step for step, batches_before in table.rounds if not batches_before]
    return wire.Rollouts(
        completions=sum(map(len, table.rounds.values())),
        groups=sum(map(len, table.groups.values())),
        saw_sampling=table.saw_sampling,
        steps_with_advantage=sum(task.teaches(step.number) for step in replayer.training.steps),
        lengths=len(lengths),
        round_starts=starts,
        moved=sum(
            _is_moved(replayer, batch, use) for batch in replayer.training.seen for use in task.uses(batch)
        ),
        sampling_error=_sampling_error(replayer, task),
        found={kind: names(table.findings[kind]) for kind in wire.ROLLOUT_FINDINGS},
    )
