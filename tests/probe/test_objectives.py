"""GRPO, RLOO, KTO and a case's own loss, in plain loops."""

import sys
from pathlib import Path

import pytest

from tests.probe.rank import Case

POLICY = str(Path(__file__).parents[2] / "benchmarks/stacks/scripts/with_own_policy.py")
LOSSES = str(Path(__file__).with_name("own_losses.py"))
ANALYSES = ["rollouts", "replay"]


def on_rollouts(folder, objective, *habits, **keys):
    sys.modules.pop("train_acceptance", None)
    args = {"max_completion_length": 10, "max_steps": 2}
    case = Case(
        folder, recipe="script", script=[POLICY, objective, *habits], objective=objective, args=args, **keys
    )
    facts = case.launch(analyses=ANALYSES)
    assert facts.errors == {}
    return facts


def findings(facts):
    return {kind for kind, names in facts.rollouts.found.items() if names.count}


def gradient_errors(facts):
    return [replay.grad_error for replay in facts.replay]


@pytest.mark.parametrize("words", ["grpo", "grpo reinforce population shifts", "rloo", "grpo elsewhere"])
def test_a_loop_on_rollouts_is_followed(tmp_path, words):
    facts = on_rollouts(tmp_path, *words.split())
    assert (facts.rollouts.completions, facts.rollouts.groups, findings(facts)) == (16, 4, set())
    assert facts.rollouts.saw_sampling == ("elsewhere" not in words)
    assert gradient_errors(facts) == pytest.approx([0, 0], abs=1e-4)


def test_negated_advantages_give_the_opposite_gradient(tmp_path):
    assert gradient_errors(on_rollouts(tmp_path, "grpo", "negates")) == pytest.approx([2, 2], rel=0.02)


@pytest.mark.parametrize("habits", [[], ["elsewhere"]])
def test_a_learnt_prompt_is_found(tmp_path, habits):
    assert "learnt_prompts" in findings(on_rollouts(tmp_path, "grpo", "learns-prompts", *habits))


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("return [random.random() for _ in completions]", "gave other values"),
        ("return [0.0]", "gave 1 rewards for 8 completions"),
        ("return [None] * len(completions)", "no finite reward"),
        ("return [1.0] * len(completions)", "proves nothing"),
    ],
)
def test_a_reward_that_cannot_be_used_blames_no_wheel(tmp_path, body, reason):
    (tmp_path / "rewards.py").write_text(f"import random\ndef mine(completions, **others):\n    {body}\n")
    facts = on_rollouts(tmp_path, "grpo", reward=f"{tmp_path}/rewards.py:mine")
    assert reason in facts.unmeasured["replay"]


def own_loss(folder, *words, **keys):
    facts = Case(folder, recipe="script", script=[LOSSES, *words], **keys).launch(analyses=["rows", "replay"])
    assert facts.errors == {}
    return facts


def test_kto_takes_its_labels_from_the_data(tmp_path):
    (tmp_path / "swapped").mkdir()
    facts = own_loss(tmp_path, "kto", objective="kto")
    assert gradient_errors(facts) == pytest.approx([0, 0, 0], abs=1e-4)
    trained = [step.backward_losses[0] for step in facts.steps]
    assert [replay.losses["kto"] for replay in facts.replay] == pytest.approx(trained, rel=1e-4)
    assert gradient_errors(own_loss(tmp_path / "swapped", "kto", "swaps", objective="kto"))[
        0
    ] == pytest.approx(2)


@pytest.mark.parametrize(("habits", "is_right"), [([], True), (["is-linear"], False)])
def test_a_reference_loss_in_the_script_itself(tmp_path, habits, is_right):
    facts = own_loss(tmp_path, "focal", *habits, **{"reference-loss": f"{LOSSES}:focal"})
    assert (max(gradient_errors(facts)) < 1e-4) == is_right


def test_a_reference_loss_that_fails_says_what_it_was_given(tmp_path):
    facts = own_loss(tmp_path, "focal", **{"reference-loss": f"{LOSSES}:takes_a_weight"})
    assert "labels, input_ids, attention_mask, and no weight" in facts.unmeasured["replay"]
