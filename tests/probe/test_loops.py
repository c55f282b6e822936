"""Loops in torch alone. Each is measured rightly, or the rank file says why it is not."""

from pathlib import Path

import pytest

from tests.probe.rank import Case

LOOPS = str(Path(__file__).with_name("loops.py"))


def facts_of(folder, habits, **keys):
    folder.mkdir(exist_ok=True)
    given = {"trains": "all", "offers": ["data"], "args": {"gradient_accumulation_steps": 1}}
    facts = Case(folder, recipe="script", script=[LOOPS, *habits.split()], **given | keys).launch()
    assert facts.errors == {}
    return facts


def loss_error(facts):
    trained = {step.number: sum(step.backward_losses) for step in facts.steps}
    return max(abs(trained[replay.step] - replay.losses["token-mean"]) for replay in facts.replay)


@pytest.mark.parametrize(
    "habits",
    [
        "ties ignores-minus-one returns-a-pair clips dropout",
        "transposes validates has-two-optimizers passes-an-object",
        "selects calls-forward",
        "gathers passes-a-dict tries-a-kernel",
        "has-a-default-device keeps-forward",
        "masks returns-a-pair",
        "calls-the-head assigns-gradients",
    ],
)
def test_a_loop_is_followed_whatever_its_habits(tmp_path, habits):
    facts = facts_of(tmp_path, habits)
    assert facts.unmeasured == {}
    assert loss_error(facts) < 1e-5
    assert max(replay.grad_error for replay in facts.replay) < 1e-4
    assert max(update.error for update in facts.coverage.updates) < 1e-3
    assert (facts.saved.missing.count, facts.saved.different.count, facts.causal_error) == (0, 0, 0)
    assert [row for batch in facts.rows.batches for row in batch] == list(range(10))
    assert (facts.rows.misaligned.count, facts.rows.supervised_prompts.count) == (0, 0)


@pytest.mark.parametrize("habits", ["gathers", "masks assigns-gradients"])
def test_a_wrong_loss_shows_though_the_labels_come_from_its_gradient(tmp_path, habits):
    facts = facts_of(tmp_path, f"{habits} doubles")
    assert loss_error(facts) > 1
    assert min(replay.grad_error for replay in facts.replay) == pytest.approx(1)


@pytest.mark.parametrize(
    ("habit", "fact", "reason"),
    [
        ("time-first", "causal_error", "(positions, rows)"),
        ("calls-the-parts", "replay", "Join them in the forward method"),
        ("steps-in-backward", "steps", "inside the backward pass"),
        ("has-no-optimizer", "steps", "no torch.optim.Optimizer"),
        ("uses-fsdp1", "steps", "FSDP1"),
        ("clips-by-value", "slope", "clipped by value"),
    ],
)
def test_what_cannot_be_followed_is_named(tmp_path, habit, fact, reason):
    facts = facts_of(tmp_path, habit)
    assert reason in facts.unmeasured[fact]
    assert not (facts.saved and facts.saved.missing.count)


def test_a_model_without_tokens_has_its_updates_and_files_judged(tmp_path):
    facts = facts_of(tmp_path, "regresses", objective="custom", head="other", offers=[])
    assert (facts.unmeasured, facts.saved.compared, facts.saved.missing.count) == ({}, 5, 0)
    assert max(update.error for update in facts.coverage.updates) < 1e-3


def test_a_norm_just_above_the_default_limit_is_not_taken_for_clipping(tmp_path):
    norm = facts_of(tmp_path / "first", "").steps[0].grad_norm
    case = Case(tmp_path, recipe="script", script=[LOOPS], trains="all", offers=["data"])
    facts = case.launch(args=case.job.args | {"max_grad_norm": norm / 1.005}, analyses=["replay"])
    assert (facts.steps[0].clip, facts.replay[0].grad_error < 1e-4) == (None, True)


def test_tensors_that_are_left_out_of_the_file_are_missed(tmp_path):
    assert facts_of(tmp_path, "saves-a-part").saved.missing.count == 6
