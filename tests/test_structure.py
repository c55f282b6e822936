"""One place for each recipe and each check."""

import ast
import os
import shutil
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest

from acceptance.checks.applicability import applies, wanted
from acceptance.checks.catalog import DECLARED
from acceptance.contracts.config import RECIPES
from acceptance.contracts.expected import Expected
from acceptance.planning.cases import plan_case
from acceptance.planning.config_file import load_config
from acceptance.recipes import expect
from acceptance.upgrading import Format
from benchmarks.stacks import cases

SOURCE = Path(__file__).parents[1] / "acceptance"


def names_a_recipe(node):
    operands = ast.walk(node) if isinstance(node, ast.Compare | ast.Match | ast.Subscript) else ()
    return any(isinstance(one, ast.Attribute) and one.attr == "recipe" for one in operands)


def reads_arguments(node):
    plans = ("plan", "planned", "settings", "case", "self")
    if not isinstance(node, ast.Attribute):
        return False
    owner = ast.unparse(node.value)
    return (node.attr == "args" and owner != "error") or (node.attr == "lora" and owner.endswith(plans))


@pytest.mark.parametrize(
    "package", ["checks", "contracts", "pipeline", "release", "environment", "reporting"]
)
def test_only_recipes_read_a_trainers_arguments_or_tell_recipes_apart(package):
    found = [
        f"{path.name}:{node.lineno}"
        for path in (SOURCE / package).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if reads_arguments(node) or names_a_recipe(node)
    ]
    assert found == []


def test_that_rule_can_fail():
    assert reads_arguments(ast.parse("case.plan.args").body[0].value)
    assert names_a_recipe(ast.parse("settings.recipe == 'script'").body[0].value)


def plan(folder, **keys):
    config = load_config(cases.write_config(folder, {}, {"a": keys}))
    return plan_case("a", config.config.cases["a"], config).plan("a", "")


def checks(folder, **keys):
    planned = plan(folder, **keys)
    return {name for name in DECLARED if applies(name, planned)}


@pytest.mark.parametrize(
    "args",
    [
        {"stage": 3},
        {"dataset": "x", "streaming": True, "val_size": 0.1},
        {"finetuning_type": "x", "rope_scaling": "y"},
    ],
    ids=str,
)
def test_llamafactorys_names_cost_a_script_no_check(tmp_path, args):
    assert checks(tmp_path, **cases.FSDP2, args=args) == checks(tmp_path, **cases.FSDP2)


def test_they_still_act_on_llamafactory(tmp_path):
    lost = checks(tmp_path, recipe="llamafactory") - checks(
        tmp_path, recipe="llamafactory", args={"stage": "kto", "dataset": "own"}
    )
    assert lost == {"loss.replay", "grad.replay", "grad.slope", "loss.falls", "data.labels", "data.coverage"}


@pytest.mark.parametrize(
    ("args", "holds"),
    [
        ({"train_on_prompt": True}, lambda expected: expected.supervision.prompts),
        ({"use_kt": True}, lambda expected: expected.kt and not expected.mergeable),
        ({"label_smoothing_factor": 0.1}, lambda expected: expected.label_smoothing == 0.1),
        ({"finetuning_type": "full"}, lambda expected: expected.weights and not expected.mergeable),
        ({"quantization_bit": 4}, lambda expected: not expected.unquantised),
        ({"use_dora": True}, lambda expected: not expected.true_gradient),
    ],
)
def test_a_script_translates_those_that_a_config_may_rely_on(tmp_path, args, holds):
    assert holds(expect(plan(tmp_path, **cases.FSDP2, args=args)))
    assert not holds(expect(plan(tmp_path, **cases.FSDP2)))


def test_earlier_evidence_of_a_script_keeps_what_its_arguments_excused(tmp_path):
    earlier = Format(1).expect(
        plan(tmp_path, **cases.FSDP2, args={"pissa_init": True, "label_smoothing_factor": 0.1})
    )
    assert not (earlier.base_as_stored or earlier.objective)


def test_the_probe_is_asked_for_what_applicable_checks_read(tmp_path):
    def asked(**keys):
        return set(wanted(plan(tmp_path, **keys), "train"))

    observed = {"setup", "steps", "trainer", "unstepped_batches"}
    assert asked(depth="smoke") == observed | {"saved", "coverage", "layers_recorded"}
    assert asked(ranks=2) - asked() == {"sync"}
    of_the_rows = {"rows", "falls", "crossing", "final_distance"}
    assert asked() - asked(objective="custom") == {"replay", "slope", *of_the_rows}
    assert asked() - asked(lora={"lora_dropout": 0.1}) == {"randomness"}


def test_declarations_name_real_fields():
    known = {field.name for field in fields(Expected)} | set(vars(Expected))
    for check in DECLARED.values():
        assert {*check.applies.split(), *(getattr(read, "when", "") for read in check.reads)} - {""} <= known


def test_each_training_recipe_has_its_launch():
    assert {path.stem for path in SOURCE.glob("probe/recipes/*.py")} >= set(RECIPES) - {"serve"}


CHECK = """
from acceptance.checks.declaration import check
from acceptance.checks.findings import finding

@check("grad.small", "standard", "steps", tolerance=(0, 0, 0))
def grad_small(case):
    small = case.ranks()[0].steps[0].grad_norm < case.tolerance("grad.small")
    return finding("passed" if small else "failed", "Judged by a new file.")
"""
RECIPE = """
from acceptance.recipes._hugging_face import OnTrainer

RECIPE = OnTrainer()
"""


def test_a_check_and_a_recipe_each_take_one_new_file_in_the_controller(release):
    copy = shutil.copytree(SOURCE, release / "source/acceptance")
    (copy / "checks/small.py").write_text(CHECK)
    (copy / "recipes/mine.py").write_text(RECIPE)

    def command(*words):
        variables = os.environ | {"PYTHONPATH": str(copy.parent)}
        return subprocess.run(
            [sys.executable, "-m", "acceptance", *words],
            cwd=release,
            env=variables,
            capture_output=True,
            text=True,
        )

    result = command("gate", "--evidence", "out", "--dist", "dist", "--offline")
    assert (result.returncode, "FAILED grad.small" in result.stdout) == (1, True)
    cases.write_config(
        release,
        {},
        {"a": {"recipe": "mine", "tolerances": {"grad.small": 9}, "waive": {"grad.small": "new"}}},
    )
    assert command("plan").returncode == 0
