"""The judge's formulas, against the schedules of a release of transformers that is known to be right."""

import itertools

import pytest
import torch
import transformers

from acceptance.checks.schedules import share_of_peak
from acceptance.contracts.expected import Schedule

RATE = 1e-3
OPTIONS = {
    "linear": [{}],
    "cosine": [{}, {"num_cycles": 1.5}],
    "cosine_with_restarts": [{}, {"num_cycles": 3}],
    "polynomial": [{}, {"power": 2.5, "lr_end": 1e-4}],
    "constant": [{}],
    "constant_with_warmup": [{}],
    "inverse_sqrt": [{}, {"timescale": 4}],
    "cosine_with_min_lr": [{"min_lr": 1e-4}, {"min_lr_rate": 0.3, "num_cycles": 1}],
    "cosine_warmup_with_min_lr": [{"min_lr": 1e-4}, {"min_lr_rate": 0.3, "warmup_lr_rate": 0.2}],
    "warmup_stable_decay": [
        {"num_decay_steps": 3},
        {"num_decay_steps": 2, "num_stable_steps": 1, "min_lr_ratio": 0.1, "decay_type": "linear"},
        {"num_decay_steps": 3, "warmup_type": "cosine", "decay_type": "1-sqrt"},
        {"num_decay_steps": 3, "warmup_type": "1-sqrt", "num_cycles": 1},
    ],
}


def test_every_schedule_is_known_or_follows_a_metric():
    assert {kind.value for kind in transformers.SchedulerType} - OPTIONS.keys() == {
        "reduce_lr_on_plateau",
        "greedy",
    }


@pytest.mark.parametrize("shape", OPTIONS)
def test_each_step(shape):
    for options, warm, total in itertools.product(OPTIONS[shape], (0, 1, 3), (7, 12)):
        optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=RATE)
        scheduler = transformers.get_scheduler(shape, optimizer, warm, total, dict(options))
        for made in range(total):
            share = share_of_peak(Schedule(shape, warm, options=options), made, total, RATE)
            assert optimizer.param_groups[0]["lr"] == pytest.approx(RATE * share), (options, warm, made)
            optimizer.step()
            scheduler.step()
