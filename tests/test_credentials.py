"""No credential reaches the evidence, whatever it is called."""

import json

import pytest

from acceptance.planning.cases import plan_case
from acceptance.planning.config_file import load_config
from acceptance.planning.equivalence import difference
from acceptance.redaction import Redactor, for_the_record, without_credentials
from benchmarks.stacks.cases import write_config
from benchmarks.stacks.wheels import small_wheel
from tests.index_server import serving

STACK = ("torch", "transformers", "peft", "accelerate")
NAMES = ("HF_TOKEN_READ", "my_token", "GH_PASS", "CI_JOB_JWT", "ANYTHING")
SECRETS = {name: f"hush-{name.lower()[::-1]}" for name in (*NAMES, "bearer", "flag", "inline", "passed")}
ENV = {name: SECRETS[name] for name in NAMES}
ENV |= {
    "OTEL_EXPORTER_OTLP_HEADERS": f"a=b,Authorization=Bearer {SECRETS['bearer']}",
    "NCCL_DEBUG": "WARNING",
}
SCRIPT = [
    "env",
    f"OTHER={SECRETS['inline']}",
    "train",
    "--wandb_token",
    SECRETS["flag"],
    "--eos_token",
    "<|end|>",
]


def test_none_is_in_the_output_of_a_run_whose_wheel_prints_them_all(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("TRAIN_ACCEPTANCE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("FROM_OUTSIDE", SECRETS["passed"])
    code = "import os\nraise ImportError(sorted(v for v in os.environ.values() if 'HUSH' in v.upper()))"
    small_wheel(tmp_path / "dist", "lib", {"llamafactory/__init__.py": code})
    with serving() as address:
        index = f"http://{address}/hush4path7token/simple"
        monkeypatch.setenv("UV_DEFAULT_INDEX", f"http://{address}/simple")
        environment = {"env": ENV, "pass-env": ["FROM_*"], "indexes": [index]}
        chosen = {"a": {"recipe": "llamafactory"}, "b": {"recipe": "script", "script": SCRIPT}}
        write_config(tmp_path, environment | {"replaces": dict.fromkeys(STACK, "lib")}, chosen)
        result = cli("run", "--wheel", "dist", "--index-url", index, "--output", "out")
    written = result.text + "".join(path.read_text() for path in (tmp_path / "out").rglob("*.*"))
    assert (result.code, "ImportError: ['***'" in written) == (1, True), result.text
    assert "hush" not in written
    assert ("WARNING" in written, "<|end|>" in written) == (True, True)


def test_a_changed_value_still_shows_and_earlier_evidence_still_matches():
    stated = {"env": ENV, "script": SCRIPT, "indexes": ["https://me:pw@host/abcd1234efgh/simple"]}
    recorded = for_the_record(stated)
    assert recorded == for_the_record(recorded) == for_the_record(without_credentials(stated))
    assert recorded != for_the_record(stated | {"env": ENV | {"ANYTHING": "other value"}})


def test_evidence_that_holds_a_variable_in_the_clear_is_of_the_same_case(tmp_path):
    config = load_config(write_config(tmp_path, {"env": {"MODE": "careful"}}, {"a": {}}))
    planned = plan_case("a", config.config.cases["a"], config)
    earlier = planned.settings.model_copy(update={"environment": config.config.environment})
    assert (earlier == planned.settings, difference(earlier, planned.settings)) == (False, None)


def test_ordinary_text_is_left_alone():
    redact = Redactor({"PWD": "/home/me/work", "PIP_INDEX_URL": "https://host/ktransformers/simple"})
    redact.learn({"env": {"PYTHONPATH": "some/where", "CACHE": "/tmp"}, "args": {"eos_token": "<|im_end|>"}})
    text = "/home/me/work some/where /tmp <|im_end|> ktransformers 0.7"
    assert redact(text) == text


def test_the_names_of_passed_variables_are_no_secret():
    environment = {"pass-env": ["SHOWN_TOKEN"]}
    redactor = Redactor({"SHOWN_TOKEN": "hush-hush"})
    redactor.learn(environment)
    assert redactor("SHOWN_TOKEN=hush-hush") == "SHOWN_TOKEN=***"
    assert for_the_record(environment) == environment


@pytest.mark.parametrize(
    "stated",
    [
        {"script": ["train.py", "hub_token=hush-hush"]},
        {"script": ["train.py", "logger.wandb.api_key=hush-hush"]},
        {"script": ["train.py", "+trainer.logger.password=hush-hush"]},
        {"script": ["train.py", "--comet-key", "hush-hush"]},
        {"script": ["train.py", "--comet-key=hush-hush"]},
        {"script": ["train.py", "--logger", '{"project": "p", "auth": {"api_key": "hush-hush"}}']},
        {"script": ["train.py", "--logger={'token': 'hush-hush'}"]},
        {"script": ["bash", "-c", "train --hub_token hush-hush"]},
        {"args": {"report_kwargs": '{"api_key": "hush-hush"}'}},
        {"env": {"KT_LICENSE": "hush-hush"}},
        {"env": {"NCCL_SHARED_SECRET": "hush-hush"}},
    ],
)
def test_a_credential_is_in_neither_the_record_nor_a_log(stated):
    redact = Redactor({})
    redact.learn(stated)
    assert ("hush" in json.dumps(for_the_record(stated)), redact("got hush-hush")) == (False, "got ***")


@pytest.mark.parametrize("secret", ["hush\\hush'x", 'hush"hush', "hush\nhush", "hüsh-hush", "hush/hush+="])
@pytest.mark.parametrize("spell", [repr, ascii, json.dumps, lambda text: repr(json.dumps({"k": text}))])
def test_a_credential_is_masked_once_it_is_escaped(secret, spell):
    assert "hush" not in Redactor({"HF_TOKEN": secret})(spell(secret))


def test_a_key_of_a_row_is_no_credential():
    stated = {"script": ["train.py", "data.prompt_key=question", "--text-key", "content", "eos_token=</s>"]}
    assert for_the_record(stated) == stated
