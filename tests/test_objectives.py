"""GRPO, RLOO, KTO and a case's own loss: their plans, their data, and the judge on recorded evidence."""

import json
import math

import pytest

from acceptance.checks.applicability import applies
from acceptance.checks.judge import judge_run
from acceptance.errors import UsageError
from acceptance.planning.cases import plan_case
from acceptance.planning.config_file import load_config
from acceptance.planning.data_file import DataFiles, Form
from acceptance.probe.for_scripts.train_acceptance import reward
from acceptance.recipes import expect
from tests.test_judge import Case

GRPO = "recipe: script, script: train.py, objective: grpo"
QUESTION = [{"role": "user", "content": "Why?"}]
ANSWER = [{"role": "assistant", "content": "Because."}]


def planned(folder, keys, script="def letters(completions, **others): ..."):
    (folder / "train.py").write_text(script)
    (folder / "acceptance.yml").write_text(f"cases:\n  a: {{model: 'tiny:llama', device: cpu, {keys}}}\n")
    config = load_config(folder / "acceptance.yml")
    return plan_case("a", config.config.cases["a"], config)


def rows_of(folder, name, text, objective):
    (folder / name).write_bytes(text.encode())
    return DataFiles().read(folder / name, Form(objective=objective)).rows


@pytest.mark.parametrize(
    ("keys", "says"),
    [
        (f"{GRPO}, reward: 'train.py:leters'", "train.py has no 'leters'"),
        (f"{GRPO}, reward: 'rewards.py:letters'", "rewards.py"),
        (f"{GRPO}, reward: letters", "Write it like losses.py:focal"),
        (f"{GRPO}, args: {{num_generations: 1}}", "at least 2"),
        (f"{GRPO}, args: {{reward_weights: [1, 2]}}", "one number for each function"),
        (f"{GRPO}, overfit: true", "need not lower"),
        (f"{GRPO}, reference-loss: 'train.py:letters'", "takes the place of the built-in grpo loss"),
        ("recipe: script, script: train.py, reward: 'train.py:letters'", "does not train on rollouts"),
        ("objective: grpo", "Use a script"),
        ("objective: kto", "a plain Trainer has no kto loss"),
        ("recipe: llamafactory, objective: dpo, args: {stage: kto}", "contradicts"),
        ("require: data.rollouts", "needs 'objective: grpo'"),
    ],
)
def test_a_case_that_cannot_be_judged_is_refused(tmp_path, keys, says):
    with pytest.raises(UsageError) as refusal:
        planned(tmp_path, keys)
    assert says in f"{refusal.value} {refusal.value.args}"


def test_a_change_to_the_function_changes_the_settings(tmp_path):
    def settings(body):
        (tmp_path / "losses.py").write_text(f"def focal(batch, logits): return {body}\n")
        return planned(tmp_path, "reference-loss: 'losses.py:focal'").settings

    assert settings("logits.mean()") == settings("logits.mean()") != settings("logits.sum()")


def test_a_script_is_not_handed_a_default_that_it_sets_itself(tmp_path):
    script = "Config(max_steps=4, num_generations=ARGS['num_generations'], **others)"
    args = planned(tmp_path, GRPO, script).args
    assert ("max_steps" in args, args["num_generations"], args["max_completion_length"]) == (False, 4, 96)


def test_a_stage_is_all_that_llamafactorys_kto_needs(tmp_path):
    case = planned(tmp_path, "recipe: llamafactory, args: {stage: kto, kto_chosen_weight: 2}")
    assert {row["kto_tag"] for row in case.rows} == {True, False}
    assert expect(case.settings).loss_settings == {"desirable_weight": 2}
    assert applies("grad.replay", case.plan("a", ""))


def test_a_loss_type_with_no_formula_keeps_the_check_of_its_rollouts(tmp_path):
    plan = planned(tmp_path, f"{GRPO}, args: {{loss_type: cispo}}").plan("a", "")
    assert (applies("data.rollouts", plan), applies("grad.replay", plan)) == (True, False)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("trl.jsonl", json.dumps({"prompt": QUESTION, "completion": ANSWER, "label": False})),
        ("text.jsonl", json.dumps({"prompt": "Why?", "completion": "Because.", "label": 0})),
        ("factory.json", json.dumps([{"instruction": "Why?", "output": "Because.", "kto_tag": False}])),
        ("swift.jsonl", json.dumps({"messages": QUESTION + ANSWER, "label": False})),
        ("sheet.csv", "\ufeffprompt,completion,label\r\nWhy?,Because.,FALSE\r\n"),
    ],
)
def test_every_form_of_an_undesirable_answer_gives_the_same_row(tmp_path, name, text):
    assert rows_of(tmp_path, name, text, "kto") == [{"messages": QUESTION + ANSWER, "kto_tag": False}]


def test_a_pair_gives_two_rows_for_kto(tmp_path):
    rows = rows_of(tmp_path, "a", json.dumps({"prompt": "Why?", "chosen": "So.", "rejected": "No."}), "kto")
    assert [(row["messages"][-1]["content"], row["kto_tag"]) for row in rows] == [
        ("So.", True),
        ("No.", False),
    ]


@pytest.mark.parametrize(
    ("objective", "text", "says"),
    [
        ("kto", "prompt,completion\nWhy?,So.", "needs 'label' or 'kto_tag'"),
        ("kto", "prompt,completion,label\nWhy?,So.,good", "'good' is not true or false"),
        ("kto", "prompt,completion,label\nWhy?,So.,1\nWhy?,So.,0", "line 3: an earlier row"),
        ("grpo", "prompt,answer\nWhy?,1\nWhy?,2", "line 3: an earlier row"),
        ("grpo", "task,answer\nWhy?,1", "This one has 'task', 'answer'"),
        ("grpo", "prompt,image\nWhy?,a.png", "images go only with a dialogue"),
    ],
)
def test_a_row_that_cannot_be_used_is_named(tmp_path, objective, text, says):
    with pytest.raises(UsageError, match=says):
        rows_of(tmp_path, "rows.csv", text, objective)


def test_a_prompts_other_columns_reach_the_job_as_they_are(tmp_path):
    row = {"messages": QUESTION + ANSWER, "output": 7, "label": "x", "chosen": [1]}
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    case = planned(tmp_path, f"{GRPO}, data: rows.jsonl")
    assert json.loads(case.as_json_lines(case.rows, is_training=True)) == row | {"prompt": QUESTION}


def test_the_built_in_reward_takes_text_and_messages():
    assert reward(["Because."]) == reward([ANSWER]) != reward(["1234567."])


@pytest.fixture
def grpo(recorded):
    return Case(recorded / "healthy/grpo", "grpo")


def test_a_healthy_grpo_is_judged_in_full_with_uneven_completions(grpo):
    judged = judge_run(grpo.evidence).cases[0].judged
    assert {part for part, extent in judged if extent.extent != "full"} == {"ranks"}
    assert grpo.rank().rollouts.lengths > 5


def test_the_released_dapo_loss_has_half_the_gradient(recorded):
    broken = Case(recorded / "faults/trl-1.9.0").rank()
    mended = Case(recorded / "faults/trl-1.9.0/control").rank()
    right = mended.replay[0].grad_norm
    assert mended.steps[0].reported_norm == pytest.approx(right, rel=1e-4)
    assert broken.steps[0].reported_norm == pytest.approx(right / 2, rel=1e-4)


def test_equal_rewards_blame_nobody(recorded):
    assert Case(recorded / "faults/rewards-all-equal").status == "inconclusive"


@pytest.mark.parametrize(
    ("steps", "error", "status"), [(1, 0.04, "passed"), (1, 0.06, "failed"), (4, 0.04, "not-run")]
)
def test_rounding_at_a_clipping_limit_sets_few_steps_aside_and_excuses_little(grpo, steps, error, status):
    for replay in grpo.rank().replay[:steps]:
        replay.margins.uncertainty = 0.05
        replay.grad_error = error
    assert grpo.check("grad.replay").status == status


def test_a_sampler_that_could_not_be_measured_fails(grpo):
    grpo.rank().rollouts.sampling_error = math.nan
    assert grpo.check("data.rollouts").status == "failed"


def test_a_loss_type_that_only_the_wheel_names_keeps_the_gate_shut(grpo):
    grpo.rank().trainer.arguments["loss_type"] = "new"
    assert (grpo.check("grad.replay").status, grpo.status) == ("not-run", "inconclusive")


def test_updates_of_16_bit_tensors_are_judged_through_their_masters(recorded):
    with_masters = Case(recorded / "healthy/masters", "zero3")
    without = Case(recorded / "healthy/more-optimizers", "adamw-bf16")
    extents = [judge_run(case.evidence).cases[0].judged.update.extent for case in (with_masters, without)]
    assert extents == ["full", "partial"]
