"""A case's `matrix`."""

import json
from pathlib import Path

import pytest

from acceptance.errors import UsageError
from acceptance.planning.config_file import load_config

EXAMPLE = Path(__file__).parents[1] / "examples/matrix/acceptance.yml"


def cases_of(folder, matrix, others=""):
    text = f"cases:\n  a:\n    model: tiny:llama\n    args: {{seed: 3}}\n    matrix: {matrix}\n{others}"
    (folder / "acceptance.yml").write_text(text)
    return load_config(folder / "acceptance.yml").config.cases


def test_each_combination_is_a_case_with_the_shared_keys_under_its_own(tmp_path):
    cases = cases_of(tmp_path, "{model: [tiny:gpt2, Org/M-1.5B], ranks: [2], args.bf16: [true, false]}")
    assert list(cases) == [
        f"a-{model}-ranks-2-bf16-{on}" for model in ("gpt2", "Org-M-1.5B") for on in ("true", "false")
    ]
    case = cases["a-Org-M-1.5B-ranks-2-bf16-true"]
    assert (case.model, case.ranks, case.args) == ("Org/M-1.5B", 2, {"seed": 3, "bf16": True})


def test_adding_a_choice_renames_and_changes_no_case(tmp_path):
    before = cases_of(tmp_path, "{method: {lora: null, full: {trains: all}}}")
    after = cases_of(tmp_path, "{method: {dora: {lora: {use_dora: true}}, full: {trains: all}, lora: {}}}")
    assert {name: after[name] for name in ("a-lora", "a-full")} == before


def test_the_example_is_planned_by_name_without_what_it_excludes(cli):
    names = set(load_config(EXAMPLE).config.cases)
    assert (len(names), "lf-mixtral-full-ddp" in names) == (16, False)
    result = cli("plan", "--config", EXAMPLE, "--case", "lf-gemma2-dpo-zero2")
    assert (result.code, "lf-gemma2-dpo-zero2" in json.dumps(json.loads(result.text))) == (0, True)


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        ("{}", "at least one axis"),
        ("{ranks: 2}", "ranks: write a list"),
        ("{ranks: []}", "ranks: write a list"),
        ("{args: [{seed: 1}]}", "Give each choice a name"),
        ("{rank: [1]}", "Did you mean 'ranks'"),
        ("{ranks: [1, 1]}", "two cases are named a-ranks-1"),
        ("{ranks: [1, 2], exclude: [{rank: 1}]}", "unknown axis 'rank'"),
        ("{ranks: [1, 2], exclude: [{ranks: 3}]}", "unknown ranks '3'"),
        ("{ranks: [1], exclude: [{ranks: 1}]}", "leaves no combination"),
        (f"{{args.seed: {list(range(17))}, ranks: {list(range(1, 17))}}}", "272 combinations"),
    ],
)
def test_a_mistake_is_named(tmp_path, matrix, message):
    with pytest.raises(UsageError, match=message):
        cases_of(tmp_path, matrix)


def test_a_written_case_cannot_be_overwritten(tmp_path):
    with pytest.raises(UsageError, match="two cases are named a-ranks-2"):
        cases_of(tmp_path, "{ranks: [2]}", "  a-ranks-2: {model: tiny:gpt2}\n")
