"""`same-as` and `changed` in the config: what is refused, and which rows equivalent cases share."""

import pytest

from acceptance.environment.kinship import is_same_project
from acceptance.errors import UsageError
from acceptance.planning.cases import plan_case
from acceptance.planning.config_file import choose_config, load_config
from benchmarks.stacks.cases import FACTORY, split, with_trl, write_config
from benchmarks.stacks.wheels import small_wheel

WHOLE = split(4, 1)
SAME = {"same-as": "whole"}
ROWS = [{"instruction": f"Q{number}?", "output": f"A{number}."} for number in range(10)]


def planned(folder, **cases):
    config = load_config(write_config(folder, {}, cases))
    return {name: plan_case(name, case, config) for name, case in config.config.cases.items()}


@pytest.mark.parametrize(
    ("stated", "twins", "pins", "names_a_release"),
    [
        ("last-release", [], [], True),
        (True, [], [], True),
        ("trl==1.17.1", [], ["trl==1.17.1"], True),
        (["whole", "last-release"], ["whole"], [], True),
        ("whole", ["whole"], [], False),
        ("none", [], [], False),
        (False, [], [], False),
    ],
)
def test_each_form(tmp_path, stated, twins, pins, names_a_release):
    policy = planned(tmp_path, whole=WHOLE, a={"same-as": stated})["a"].policy
    assert (policy.twins, policy.pins, policy.names_a_release) == (twins, pins, names_a_release)
    assert policy.forbids_releases == (stated in ("none", False))


@pytest.mark.parametrize(
    ("whole", "case", "message"),
    [
        ({}, {"same-as": "hwole"}, "Did you mean 'whole'?"),
        ({}, {"same-as": "last_release"}, "Did you mean 'last-release'?"),
        ({}, {"same-as": "a"}, "leads back to itself"),
        ({"same-as": "a"}, SAME, "leads back to itself"),
        ({}, {"same-as": "trl>=1.17"}, "is not one release"),
        ({}, {"same-as": ["trl==1.0", "TRL==2.0"]}, "one release of a project"),
        ({}, {"same-as": ["none", "whole"]}, "stands alone"),
        ({}, {"same-as": "trl==1.0", "baseline": {"releases": ["trl==2.0"]}}, "different releases"),
        ({}, {"require": ["same.case"]}, "names no case"),
        ({}, {"changed": {"since": "last-release", "reason": "Why"}}, "is not one release"),
        ({}, {"changed": {"since": "trl==1.0"}}, "reason: this key is required"),
        ({}, {"changed": {"since": "trl==1.0", "reason": "Why"}, "same-as": "none"}, "with no release"),
        ({}, SAME | split(2, 1), "a step has 2 (2 a micro-batch, 1 of those, on 1 rank(s)) rows here, and 4"),
        ({}, SAME | split(2, 2, 2), "a step has 8"),
        ({}, SAME | {"model": "tiny:gpt2"}, "differ in their model"),
        ({}, SAME | {"args": {"seed": 1}}, "differ in their seed"),
        ({}, SAME | {"args": {"learning_rate": 1e-2}}, "optimizer or schedule"),
        ({}, SAME | {"args": {"optim": "sgd"}}, "optimizer or schedule"),
        ({}, SAME | {"args": {"optim": "adamw_bnb_8bit"}}, "optimizer or schedule"),
        ({}, SAME | {"args": {"dataloader_drop_last": True}}, "dataloader_drop_last"),
        (FACTORY, SAME | FACTORY | {"args": {"template": "qwen"}}, "template"),
        (FACTORY, SAME | FACTORY | {"args": {"cutoff_len": 16}}, "length limit"),
        ({}, SAME | {"args": {"max_grad_norm": 2}}, "clipping"),
        ({}, SAME | {"lora": {"r": 4}}, "adapter"),
        ({}, SAME | split(2, 2) | {"depth": "smoke"}, "number of steps"),
        ({}, SAME | FACTORY, "recipe"),
        ({}, SAME | {"data": "builtin:unmasked"}, "different rows"),
        ({"lora": {"lora_dropout": 0.1}}, SAME | {"lora": {"lora_dropout": 0.1}}, "dropout"),
        ({"objective": "batch-mean"}, SAME | {"objective": "batch-mean"}, "depends on how rows are split"),
        (FACTORY, SAME | FACTORY | {"args": {"packing": True}}, "packed rows see each other"),
        ({"data": ROWS}, SAME | split(2, 1, 2) | {"data": ROWS}, "Use a multiple of 4"),
    ],
)
def test_what_is_refused(tmp_path, whole, case, message):
    with pytest.raises(UsageError) as error:
        planned(tmp_path, whole=WHOLE | whole, a=case)
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("shared", "case", "count"),
    [
        ({}, split(2, 2), 11),
        ({}, split(4, 1, gradient_checkpointing=True, use_liger_kernel=True, optim="adamw_torch"), 11),
        ({}, split(1, 2, 2), 12),
        (with_trl("dpo", objective="dpo"), split(2, 2), 12),
        (with_trl("messages"), split(1, 1, packing=True), 4),
        ({"data": ROWS}, split(1, 4), 10),
    ],
)
def test_equivalent_cases_share_rows_that_suit_both(tmp_path, shared, case, count):
    both = planned(tmp_path, whole=shared | WHOLE, a=shared | case | SAME)
    assert both["a"].rows == both["whole"].rows
    assert len(both["a"].rows) == count


def test_a_change_to_the_other_case_outdates_the_evidence(tmp_path):
    before = planned(tmp_path, whole=WHOLE, a=SAME)["a"].settings
    assert before == planned(tmp_path, whole=WHOLE | {"timeout": "1h"}, a=SAME)["a"].settings
    assert before != planned(tmp_path, whole=split(1, 4), a=SAME)["a"].settings


def test_choosing_a_case_chooses_those_that_it_is_compared_with(tmp_path):
    cases = {"whole": WHOLE, "other": {}, "a": SAME, "b": {"same-as": "a"}}
    config = load_config(write_config(tmp_path, {}, cases))
    assert list(config.with_needed(("b",))) == ["whole", "a", "b"]


def test_a_dispatched_model_is_compared_with_no_case_of_another_model(tmp_path):
    path = write_config(tmp_path, {}, {"a": {"same-as": ["whole", "last-release"]}, "whole": WHOLE})
    config = choose_config(path, "tiny:gpt2")
    assert config.config.cases[config.added_case].same_as == ["last-release"]


SOURCE = "".join(f"def function_{number}():\n    return {number}\n" for number in range(10))


@pytest.mark.parametrize(
    ("ours", "theirs", "source", "is_same"),
    [
        ("", "", SOURCE.replace("return 3", "return 4"), True),
        ("Project-URL: Home, https://lib.test/\n", "Home-page: https://lib.test\n", "rewritten = True", True),
        ("", "", "def function_1():\n    import os\n", False),
        ("Author-email: me@example.com\n", "Author-email: me@example.com\n", "stranger = True", False),
    ],
)
def test_a_strangers_project_of_the_same_name_is_told_apart(tmp_path, ours, theirs, source, is_same):
    candidate = small_wheel(tmp_path, "lib", {"lib.py": SOURCE}, version="2.0", metadata=ours)
    release = small_wheel(tmp_path, "lib", {"lib.py": source}, metadata=theirs)
    assert is_same_project(candidate, release) == is_same
