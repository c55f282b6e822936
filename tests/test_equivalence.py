"""Which changes to a case need a new run."""

import pytest

from acceptance.planning.cases import plan_case
from acceptance.planning.config_file import load_config
from acceptance.planning.equivalence import difference
from benchmarks.stacks import cases

FACTORY = {"recipe": "llamafactory"}


def settings(folder, case):
    config = load_config(cases.write_config(folder, {}, {"a": case}))
    return plan_case("a", config.config.cases["a"], config).settings


@pytest.mark.parametrize(
    ("before", "now"),
    [
        (
            {"lora": {"target_modules": ["q_proj", "v_proj"]}},
            {"lora": {"target_modules": ["v_proj", "q_proj"]}},
        ),
        (
            FACTORY | {"args": {"lora_target": "q_proj,v_proj"}},
            FACTORY | {"args": {"lora_target": "v_proj, q_proj"}},
        ),
        (
            {"environment": {"requirements": ["a>1,<3", "B_c[y,x]"]}},
            {"environment": {"requirements": ["b-c[x, y]", "a <3, >1"]}},
        ),
        ({}, {"trains": "adapter", "objective": "token-mean", "supervise": "answers"}),
        ({}, {"args": {"seed": 42, "learning_rate": 0.001}, "lora": {"r": 8}}),
        ({"unused": ["a", "b"]}, {"unused": ["b", "a"]}),
    ],
    ids=str,
)
def test_another_spelling(tmp_path, before, now):
    assert difference(settings(tmp_path, before), settings(tmp_path, now)) is None


@pytest.mark.parametrize(
    ("before", "now", "key"),
    [
        (
            {"lora": {"target_modules": ["q_proj"]}},
            {"lora": {"target_modules": "q_proj"}},
            "lora.target_modules",
        ),
        (
            {"environment": {"indexes": ["a", "b"]}},
            {"environment": {"indexes": ["b", "a"]}},
            "environment.indexes",
        ),
        (
            {"environment": {"requirements": ["a==1"]}},
            {"environment": {"requirements": ["a>=1"]}},
            "requirements",
        ),
        ({}, {"trains": "all"}, "trains"),
        ({}, {"objective": "custom"}, "objective"),
        ({}, {"supervise": "all"}, "supervise"),
        ({}, {"args": {"seed": 43}}, "args.seed"),
        (cases.FSDP2, cases.FSDP2 | {"args": {"learning_rate": 0.001}}, "args.learning_rate"),
    ],
    ids=str,
)
def test_another_case(tmp_path, before, now, key):
    assert f"{key} was" in difference(settings(tmp_path, before), settings(tmp_path, now))
