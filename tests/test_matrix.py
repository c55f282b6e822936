"""A case's `matrix`."""

import json
from pathlib import Path

import pytest

from acceptance.errors import UsageError
from acceptance.planning import builtin_data, data_file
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


def test_a_listed_value_follows_the_rules_of_its_key(tmp_path):
    axes = "environment.python: [3.10, 3.11], args.save_strategy: [no], environment.env.LEVEL: [010]"
    (case,) = cases_of(tmp_path, f"{{{axes}, exclude: [{{environment.python: 3.11}}]}}").values()
    assert (case.environment.python, case.args["save_strategy"]) == ("3.10", "no")
    assert case.environment.env == {"LEVEL": "010"}


@pytest.mark.parametrize(
    ("matrix", "key"),
    [
        ("{ranks: [1, 2], layout: {zero: {ranks: 2}}}", "ranks '1' and layout 'zero' both set ranks"),
        ("{a: {x: {args: {bf16: true}}}, args.bf16: [false]}", "both set args.bf16"),
        ("{a: {x: {holdout: true}}, holdout.max-loss: [3]}", "both set holdout\\."),
    ],
)
def test_a_choice_cannot_override_another_axis(tmp_path, matrix, key):
    with pytest.raises(UsageError, match=key):
        cases_of(tmp_path, matrix)


def test_axes_may_agree(tmp_path):
    matrix = "{ranks: [1, 2], layout: {ddp: {}, zero: {ranks: 2}}, exclude: [{ranks: 1, layout: zero}]}"
    assert [case.ranks for case in cases_of(tmp_path, matrix).values()] == [1, 2, 2]


def test_a_config_past_the_limit_of_cases_is_refused(tmp_path):
    matrix = f"{{args.seed: {list(range(250))}}}"
    others = "".join(f"  {name}: {{model: m, matrix: {matrix}}}\n" for name in "bcde")
    with pytest.raises(UsageError, match="more than 1,000 cases"):
        cases_of(tmp_path, matrix, others)


def test_cases_past_the_limit_of_rows_are_refused_before_any_row_is_made(cli, tmp_path, monkeypatch):
    monkeypatch.delattr(builtin_data, "training_rows")
    cases_of(tmp_path, f"{{args.seed: {list(range(60))}, args.per_device_train_batch_size: [5000]}}")
    result = cli("plan")
    assert (result.code, "more than 1,000,000 rows" in result.text) == (2, True)


def test_a_data_file_is_read_once_for_all_cases(cli, tmp_path, monkeypatch):
    (tmp_path / "rows.csv").write_text("prompt,completion\nHi,Hello\n")
    cases_of(tmp_path, "{data: [rows.csv], model: [tiny:llama, org/name], ranks: [1, 2]}")
    read, original = [], data_file.read_text
    monkeypatch.setattr(
        data_file, "read_text", lambda path, *more: read.append(path) or original(path, *more)
    )
    assert (cli("plan").code, read) == (0, [tmp_path / "rows.csv"])


def test_plan_reports_all_errors_at_once(cli, tmp_path):
    (tmp_path / "acceptance.yml").write_text(
        "cases:\n"
        "  a: {model: m, rank: 2, dept: full, device: tpu}\n"
        "  b: {model: m, matrix: {ranks: 2}}\n"
        "  c: {model: m, waive: {grad.reply: why}}\n"
        "  d: {model: m, data: gone.csv}\n"
        "  e: {model: m, args: {bf16: maybe}}\n"
        "  f: {args-from: gone.yaml}\n"
        "  g: {model: m}\n"
    )
    result = cli("plan")
    assert (result.code, "There are 8 problems" in result.text) == (2, True)
    for words in (
        "'rank'",
        "'dept'",
        "'tpu'",
        "b.matrix",
        "'grad.reply'",
        "gone.csv",
        "'maybe'",
        "gone.yaml",
    ):
        assert words in result.text
