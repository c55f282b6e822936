"""The composite actions and the workflows, as files. tests/live/test_workflows.py runs them."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from acceptance.cli.action import action
from benchmarks.stacks.wheels import small_wheel
from tests.conftest import need, read

ROOT = Path(__file__).parents[1]
ACTIONS = {"run": ROOT / "action.yml"} | {
    name: ROOT / name / "action.yml" for name in ("gate", "verify", "plan")
}
WORKFLOWS = [
    *ROOT.glob(".github/workflows/*.yml"),
    *ROOT.glob("examples/workflows/*.yml"),
    ROOT / "examples/compiled/workflow.yml",
]


@pytest.mark.parametrize("name", ACTIONS)
def test_every_input_is_mapped_and_read(name):
    document = yaml.safe_load(ACTIONS[name].read_text())
    steps = {step.get("id"): step for step in document["runs"]["steps"]}
    expected = {
        f"ACCEPT_{key.upper().replace('-', '_')}": f"${{{{ inputs.{key} }}}}" for key in document["inputs"]
    }
    assert steps["install"]["env"] == {"ACCEPT_WHEELHOUSE": expected.pop("ACCEPT_WHEELHOUSE")}
    assert {key: value for key, value in steps[name]["env"].items() if "inputs." in value} == expected
    assert {option.envvar for option in action.commands[name].params} == set(expected)
    assert steps[name]["run"] == f'exec "$TOOL_PYTHON" -I -m acceptance action {name}'
    assert not any("${{" in step.get("run", "") for step in document["runs"]["steps"])


@pytest.mark.parametrize("name", ACTIONS)
def test_every_input_and_output_is_documented(name):
    document, manual = yaml.safe_load(ACTIONS[name].read_text()), (ROOT / "docs/action.md").read_text()
    assert [key for key in (*document["inputs"], *document["outputs"]) if f"`{key}`" not in manual] == []


@pytest.fixture
def workflows(cli, tmp_path):
    (tmp_path / "setup.py").touch()
    assert cli("init", "--device", "cuda").code == 0
    return [*WORKFLOWS, tmp_path / ".github/workflows/acceptance.yml"]


def test_workflows_give_only_inputs_that_exist(workflows):
    steps = [
        s
        for path in workflows
        for job in yaml.safe_load(path.read_text())["jobs"].values()
        for s in job.get("steps", [])
    ]
    ours = [
        (m[1] or "run", s)
        for s in steps
        if (m := re.fullmatch(r"org/train-acceptance/?(\w*)@v1", s.get("uses", "")))
    ]
    assert {name for name, _ in ours} == set(ACTIONS)
    for name, step in ours:
        assert step.get("with", {}).keys() <= yaml.safe_load(ACTIONS[name].read_text())["inputs"].keys()


def test_actionlint_is_clean(workflows):
    need("actionlint")
    assert (
        subprocess.run(
            ["actionlint", "-config-file", ".github/actionlint.yaml", *workflows], cwd=ROOT
        ).returncode
        == 0
    )


def test_zizmor_is_clean(workflows):
    words = [
        "--offline",
        "--strict-collection",
        "--config",
        ROOT / ".github/zizmor.yml",
        *ACTIONS.values(),
        *workflows,
    ]
    assert subprocess.run([Path(sys.executable).with_name("zizmor"), *words]).returncode == 0


def pins(path):
    return set(re.findall(r"^(\S+==\S+)", (ROOT / path).read_text(), re.MULTILINE))


def test_the_action_installs_the_versions_that_are_tested():
    assert len(pins("action/requirements.lock")) > 10
    assert pins("action/requirements.lock") <= pins("requirements.lock"), "make lock"


@pytest.fixture
def step(cli, tmp_path, monkeypatch):
    """Runs an action's command as the runner would, with every other input empty."""

    def call(name, **inputs):
        (tmp_path / "outputs").write_text("")
        monkeypatch.setenv("GITHUB_OUTPUT", str(tmp_path / "outputs"))
        monkeypatch.setenv("RUNNER_TEMP", str(tmp_path))
        for option in action.commands[name].params:
            monkeypatch.setenv(option.envvar, inputs.get(option.name, ""))
        result = cli("action", name)
        result.outputs = {
            key: value
            for key, _, value in re.findall(r"(\S+)<<(\w+)\n(.*)\n\2", (tmp_path / "outputs").read_text())
        }
        return result

    return call


def test_a_rejected_run_names_its_artifact_by_case_and_attempt(step, tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_RUN_ATTEMPT", "2")
    (tmp_path / "my dist").mkdir()
    (tmp_path / "my dist/lib-1.0-py3-none-any.whl").write_text("cut")
    result = step("run", wheels="my dist\n", model="tiny:llama", device="cpu", ranks="2")
    assert (result.code, result.outputs["status"], "::error title=wheel.valid" in result.text) == (
        1,
        "rejected",
        True,
    )
    assert re.fullmatch(r"acceptance-evidence-tiny-llama-attempt-2-\w{8}", result.outputs["artifact"])
    evidence = Path(result.outputs["evidence"])
    assert result.outputs["digest"] == read(evidence / "verdict.json")["candidates"][0]["sha256"]
    assert read(evidence / "run.json")["cases"][0]["settings"]["ranks"] == 2
    assert "--model tiny:llama --device cpu --ranks 2 --wheel 'my dist'" in result.text
    assert (
        step("run", wheels="'my dist'", model="tiny:llama", upload_evidence="false").outputs["artifact"] == ""
    )


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"wheels": "dist", "cases": "offload, ofload-clipped"}, "Did you mean 'offload-clipped'?"),
        ({"wheels": "--help\n$(touch made)"}, "--wheel --help: no such file"),
        ({"config": "acceptance.yml", "model": "ofload"}, "unknown model 'ofload'"),
        ({"ranks": "2"}, "belongs to a quick start"),
        ({"model": "tiny:llama", "device": "gpu"}, "'cuda' or 'cpu'"),
        ({"from_index": "a[x,y]==1, a==2"}, "two versions of a"),
        ({"lock": "{}"}, "not one that 'plan' wrote"),
        ({"gpu_wait": "soon"}, "is not a duration"),
    ],
)
def test_a_bad_input_is_an_annotated_error_and_uploads_nothing(step, release, inputs, message):
    result = step("run", **inputs)
    assert (result.code, result.outputs) == (2, {"status": "inconclusive"})
    assert message in result.text.partition("::error title=train-acceptance::")[2]


def test_the_gate_merges_attempts_and_outputs_what_it_staged(step, release, monkeypatch):
    monkeypatch.setenv("ACCEPT_DOWNLOADED", "downloaded")
    refused = step("gate", offline="true", stage="first")
    assert (refused.code, "staged" in refused.outputs) == (1, False)
    shutil.move("out", "downloaded/attempt-1")
    outputs = step("gate", offline="true").outputs
    assert (outputs["status"], outputs["pending"], outputs["projects"]) == (
        "passed",
        "1",
        '["offload-trainer"]',
    )
    assert read(outputs["statement"])["subject"][0]["digest"]["sha256"] == outputs["digest"]
    assert [path.name for path in Path(outputs["staged"]).iterdir()] == [
        "offload_trainer-1.0-py3-none-any.whl"
    ]


def test_every_shipped_workflow_that_may_train_on_a_hosted_runner_takes_the_cpu_build(workflows):
    for path in workflows:
        for job in yaml.safe_load(path.read_text())["jobs"].values():
            trains = (
                s
                for s in job.get("steps", [])
                if re.fullmatch(r"org/train-acceptance@v1|\./(\.train-acceptance)?", s.get("uses", ""))
            )
            for one in trains if job.get("runs-on") != ["self-hosted", "gpu"] else ():
                assert "cpu" in one["env"]["TRAIN_ACCEPTANCE_TORCH_BACKEND"], path


@pytest.mark.parametrize(("tag", "python"), [("py3-none-any", "3.12"), ("cp314-cp314-any", None)])
def test_a_quick_start_avoids_a_python_that_is_too_new(step, tmp_path, monkeypatch, tag, python):
    monkeypatch.setenv("TRAIN_ACCEPTANCE_CACHE", str(tmp_path / "cache"))
    for module in ("pipeline.run", "environment.candidates"):
        monkeypatch.setattr(f"acceptance.{module}.NEWEST_PROVEN_PYTHON", (3, 9))
    small_wheel(tmp_path / "dist", "lib", {"lib.py": ""}, tag=tag)
    result = step("run", model="tiny:llama", device="cpu", offline="true")
    if python:
        run = read(Path(result.outputs["evidence"], "run.json"))
        assert (
            run["environments"]["tiny-llama"]["python"],
            run["cases"][0]["settings"]["environment"]["python"],
        ) == (python, None)
    else:
        assert f"no wheel fits Python 3.{sys.version_info.minor} " in result.text
