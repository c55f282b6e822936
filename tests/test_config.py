import pytest

from acceptance.contracts.fields import seconds_of
from acceptance.errors import UsageError
from acceptance.planning.cases import plan_case
from acceptance.planning.config_file import load_config

CLEAN = """\
environment:
  python: 3.10
  env: {THREADS: 010, FLAG: true}
  requirements: [torch==2.9.1]
cases:
  one:
    model: tiny:llama
    timeout: 1h30m
    args: {learning_rate: 1e-4, save_strategy: no, bf16: no, run_name: "1e-4"}
    environment: {requirements: []}
  2:
    model: tiny:gpt2
    require: [loss.holdout, env.as-user]
"""


def planned(tmp_path, content):
    path = tmp_path / "acceptance.yml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    config = load_config(path)
    return {name: plan_case(name, case, config) for name, case in config.select().items()}


def test_values_mean_what_their_author_meant(tmp_path):
    one = planned(tmp_path, CLEAN)["one"]
    assert one.case.environment.python == "3.10"
    assert one.case.environment.env == {"THREADS": "010", "FLAG": "true"}
    assert one.case.args == {
        "learning_rate": 0.0001,
        "save_strategy": "no",
        "bf16": False,
        "run_name": "1e-4",
    }
    assert one.case.timeout == 5400


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("010", 10),
        ("08", 8),
        ("-010", -10),
        ("0x10", 16),
        ("1_000", 1000),
        ("1:30", "1:30"),
        ("1e-4", 0.0001),
        ("2.E3", 2000.0),
        (".5e3", 500.0),
        ("off", False),
        ("Yes", True),
        ("'no'", "no"),
        ("n", "n"),
    ],
)
def test_a_scalar_is_read_as_a_person_reads_it(tmp_path, written, value):
    case = planned(tmp_path, f"cases:\n  a:\n    model: tiny:llama\n    args:\n      x: {written}")["a"].case
    assert (case.args["x"], type(case.args["x"])) == (value, type(value))


@pytest.mark.parametrize("written", ["5400", "5400.0", "5400s", "90m", "90 min", "1.5h", "1h 30m", "30m1h"])
def test_each_spelling_of_a_duration(tmp_path, written):
    assert (
        planned(tmp_path, f"cases: {{a: {{model: 'tiny:llama', timeout: {written}}}}}")["a"].case.timeout
        == 5400
    )


@pytest.mark.parametrize(
    "written", ["1h30", "1m30", "1 30m", "1..5s", "-5s", "nan", "9" * 400 + "h"], ids=range(7)
)
def test_a_duration_that_could_be_misread_is_refused(written):
    with pytest.raises(ValueError, match="Write it like 90s"):
        seconds_of(written)


def test_a_case_overrides_only_the_environment_keys_that_it_names(tmp_path):
    cases = planned(tmp_path, CLEAN)
    assert cases["one"].case.environment.requirements == []
    assert cases["2"].case.environment.requirements == ["torch==2.9.1"]
    assert cases["2"].case.environment.python == "3.10"


def test_requiring_an_opt_in_check_switches_it_on(tmp_path):
    second = planned(tmp_path, CLEAN)["2"]
    assert len(second.holdout) == 7
    assert second.settings.environment.as_user


@pytest.mark.parametrize(
    "content",
    [CLEAN.encode("utf-8-sig"), CLEAN.replace("\n", "\r\n").encode(), CLEAN.encode("utf-16")],
    ids=["bom", "crlf", "utf-16"],
)
def test_other_encodings_read_like_the_clean_file(tmp_path, content):
    assert planned(tmp_path, content)["one"].settings == planned(tmp_path, CLEAN)["one"].settings


def test_anchors_and_merge_keys_work(tmp_path):
    cases = planned(tmp_path, "cases:\n  env: &a {model: 'tiny:llama', ranks: 2}\n  b: {<<: *a, ranks: 3}\n")
    assert (cases["b"].case.model, cases["b"].case.ranks) == ("tiny:llama", 3)


def test_timeouts_and_policy_are_not_settings(tmp_path):
    plain = planned(tmp_path, "cases: {a: {model: m}}")["a"]
    lenient = planned(tmp_path, "cases: {a: {model: m, timeout: 9, waive: {grad.slope: why}}}")["a"]
    assert plain.settings == lenient.settings


def test_settings_hold_no_credentials(tmp_path):
    text = """
    environment: {indexes: ["https://me:hunter2@example.org/simple"], env: {MY_TOKEN: abc}}
    cases: {a: {model: m, args: {hf_hub_token: hf_x, eos_token: "</s>"}}}
    """
    settings = planned(tmp_path, text)["a"].settings
    assert settings.environment.indexes == ["https://***@example.org/simple"]
    assert settings.environment.env == {"MY_TOKEN": "***"}
    assert settings.args == {"hf_hub_token": "***", "eos_token": "</s>"}


BOMB = "a: &a [x, x, x, x, x, x, x, x]\n" + "".join(
    f"{new}: &{new} [{', '.join([f'*{old}'] * 8)}]\n" for old, new in zip("abcdefgh", "bcdefghi", strict=True)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no keys"),
        ("cases: {}", "'cases' is empty"),
        ("cases:", "'cases' is empty"),
        ("cases: []", "'cases' is empty"),
        ("environment: {}", "cases: this key is required"),
        ("case: {a: {model: m}}", "Did you mean 'cases'?"),
        ("cases: {a: {model: m, rank: 2}}", "cases.a: unknown key 'rank'. Did you mean 'ranks'?"),
        ("environment: {find_links: x}\ncases: {a: {model: m}}", "Did you mean 'find-links'?"),
        ("cases:\n  a: {model: m}\n  a: {model: n}", "line 3: duplicate key 'a', first given on line 2"),
        ("cases: {a: {model: m", "line 1"),
        ("cases: {../a: {model: m}}", "becomes a folder"),
        ("cases: {a: {model: m, ranks: 0}}", "cases.a.ranks"),
        ("cases: {a: {model: m, ranks: true}}", "cases.a.ranks"),
        ("cases: {a: {model: m, timeout: soon}}", "is not a duration"),
        ('cases: {a: {model: m, ranks: !!int ""}}', "is not valid YAML"),
        ('cases: {a: {model: "\\UFFFFFFFF"}}', "is not valid YAML"),
        ("cases:\n  a:\n    model: m\n    timeout: 1:30", "is not a duration"),
        ("cases: {a: {model: !!bool m, ranks: !!bool maybe}}", "not valid YAML"),
        ("cases: {a: {model: m, data: ~nobody-at-all/x}}", "Cannot read the data file"),
        ("environment: {install: ['a==1']}\ncases: {a: {model: m}}", "names and extras"),
        ("cases: {a: {model: m, args: {fsdp: full_shard}}}", "FSDP1"),
        ("cases: {a: {model: m, depth: deep}}", "'smoke', 'standard' or 'full'"),
        ("cases: {a: {model: m, waive: {job.exit: why}}}", "cannot be waived"),
        ("cases: {a: {model: m, waive: {grad.slope: ' '}}}", "waive.grad.slope"),
        ("cases: {a: {model: m, tolerances: {grad.reply: 1}}}", "Did you mean 'grad.replay'?"),
        ("cases: {a: {model: m, tolerances: {base.frozen: 1}}}", "has no tolerance"),
        ("cases: {a: {model: m, tolerances: {grad.replay: .nan}}}", "finite"),
        ("cases: {a: {model: m, depth: smoke, require: [grad.slope]}}", "needs 'depth: standard'"),
        ("cases: {a: {model: m, recipe: script}}", "needs 'script'"),
        ("cases: {a: {model: m, recipe: script, script: gone.py}}", "Cannot read the script"),
        ("cases: {a: {model: m, recipe: llamafactory, lora: {r: 4}}}", "belongs to the trainer recipe"),
        ("cases: {a: {model: m, ranks: 3, sequence-parallel: 2}}", "multiple of"),
        ("cases: {a: {model: m, data: 'builtin:unmask'}}", "Did you mean 'builtin:unmasked'?"),
        ("cases: {a: {model: m, args: {output_dir: x}}}", "cannot be set"),
        ("cases: {a: {model: m, args: {bf16: 'false'}}}", "is not true or false"),
        ("cases: {a: {model: m, args: {learning_rate: fast}}}", "is not a number"),
        ("cases: {a: {model: m, accelerate: {distributed_type: FSDP}}}", "fsdp_version: 2"),
        ("environment: {container: {image: x}}\ncases: {a: {model: m}}", "is not pinned"),
        ("environment: {python: 3.9}\ncases: {a: {model: m}}", "3.10 or later"),
        ("environment: {requirements: ['--pre']}\ncases: {a: {model: m}}", "is not a requirement"),
        (BOMB, "more than 100,000 values"),
        ("#" * 2**20 + "\n", "above the limit of 1 MiB"),
        (b"cases: \xff", "not UTF-8"),
    ],
    ids=lambda value: str(value)[:50],
)
def test_bad_configs_get_one_clear_message(tmp_path, text, message):
    with pytest.raises(UsageError) as error:
        planned(tmp_path, text)
    assert message in str(error.value)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    "text",
    [
        "cases: {a: {model: x, args: {seed: &s 7}, environment: {env: {PYTHONHASHSEED: *s}}}}",
        "cases: {a: {model: x, environment: {env: {PYTHONHASHSEED: &s 7}}, args: {seed: *s}}}",
        "cases: {a: {model: x, args: &s {seed: 7}, environment: {env: {<<: [*s], PYTHONHASHSEED: 7}}}}",
    ],
)
def test_an_alias_means_what_its_value_would_mean_there(tmp_path, text):
    (tmp_path / "c.yml").write_text(text)
    case = load_config(tmp_path / "c.yml").config.cases["a"]
    assert (case.args, set(case.environment.env.values())) == ({"seed": 7}, {"7"})
