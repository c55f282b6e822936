"""Real optimizers against the probe's formulas."""

from functools import partial
from types import SimpleNamespace

import bitsandbytes
import pytest
import torch
import transformers

from acceptance.checks.tolerances import UPDATE_ERROR
from acceptance.probe.analyses.coverage import measure_coverage
from tests.probe.harness import load, tiny, train

OPTIMIZERS = {
    "sgd": partial(torch.optim.SGD, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
    "dampened": partial(torch.optim.SGD, lr=0.1, momentum=0.9, dampening=0.3),
    "adam": partial(torch.optim.Adam, weight_decay=0.1, amsgrad=True),
    "adafactor": partial(torch.optim.Adafactor, weight_decay=0.1),
    "transformers' adafactor": partial(transformers.Adafactor, beta1=0.9, weight_decay=0.1),
    "muon": torch.optim.Muon,
    "8-bit adam": partial(bitsandbytes.optim.AdamW8bit, min_8bit_size=0),
    "8-bit lion": partial(bitsandbytes.optim.Lion8bit, min_8bit_size=0, weight_decay=0.1),
}


def coverage_under(make, folder, dtype=torch.float32):
    model = load(tiny("llama", folder / "model")).to(dtype)
    return measure_coverage(train(model, folder / "model", folder, steps=4, make_optimizer=make))


def forgetful(make):
    """Returns a maker of the same optimizer, which loses its state after each step."""

    def made(parameters):
        optimizer = make(parameters)
        optimizer.register_step_post_hook(lambda *_: optimizer.state.clear())
        return optimizer

    return made


def worst(coverage):
    return max(update.error for update in coverage.updates)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_follows_its_formula_unless_it_loses_its_state(tmp_path, name):
    healthy = coverage_under(OPTIMIZERS[name], tmp_path / "healthy")
    assert (len(healthy.updates), healthy.without_formula) == (3, 0)
    assert worst(healthy) < UPDATE_ERROR / 10
    assert worst(coverage_under(forgetful(OPTIMIZERS[name]), tmp_path / "faulty")) > 10 * UPDATE_ERROR


def test_so_does_adamw_in_16_bits(tmp_path):
    healthy = coverage_under(torch.optim.AdamW, tmp_path / "healthy", torch.bfloat16)
    assert (worst(healthy) < UPDATE_ERROR / 10, healthy.coarse) == (True, 28)
    faulty = coverage_under(forgetful(torch.optim.AdamW), tmp_path / "faulty", torch.bfloat16)
    assert worst(faulty) > 10 * UPDATE_ERROR


def test_an_optimizer_with_no_formula_is_counted(tmp_path):
    coverage = coverage_under(torch.optim.RMSprop, tmp_path)
    assert (coverage.updates, coverage.without_formula) == ([], 28)


def test_only_the_formula_excuses_a_tensor_that_stands_still(tmp_path):
    slow = coverage_under(partial(torch.optim.SGD, lr=1e-7), tmp_path / "slow")
    assert (slow.rounded_away > 0, slow.unmoved.tensors.count) == (True, 0)

    def leaving_one_out(parameters):
        optimizer = torch.optim.SGD(parameters, lr=0.1)
        first = parameters[0].detach().clone()
        optimizer.register_step_post_hook(lambda *_: parameters[0].detach().copy_(first) is None)
        return optimizer

    frozen = coverage_under(leaving_one_out, tmp_path / "frozen")
    assert (frozen.rounded_away, frozen.unmoved.tensors.count) == (0, 1)


def with_masters(parameters, *, rounds=False):
    """Returns AdamW on fp32 copies, which it keeps in step with the model's tensors."""
    masters = [parameter.detach().float().requires_grad_() for parameter in parameters]
    adamw = torch.optim.AdamW(masters)

    def step():
        for parameter, master in zip(parameters, masters, strict=True):
            master.grad = parameter.grad.float()
        adamw.step()
        for parameter, master in zip(parameters, masters, strict=True):
            parameter.grad = None
            parameter.detach().copy_(master)
            if rounds:
                master.detach().copy_(parameter)

    return SimpleNamespace(step=step, zero_grad=adamw.zero_grad)


def test_16_bit_tensors_are_judged_through_a_loops_own_masters(tmp_path):
    healthy = coverage_under(with_masters, tmp_path / "healthy", torch.bfloat16)
    assert (healthy.units, healthy.coarse, healthy.without_formula, worst(healthy)) == (28, 0, 0, 0)
    faulty = coverage_under(partial(with_masters, rounds=True), tmp_path / "faulty", torch.bfloat16)
    assert worst(faulty) > 5 * UPDATE_ERROR
