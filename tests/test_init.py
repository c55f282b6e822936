"""What `init` writes. tests/live/test_first_hour.py trains with it."""

from pathlib import Path

import pytest
import yaml

from acceptance.planning.config_file import load_config

WORKFLOW = ".github/workflows/acceptance.yml"


def named(folder, project):
    (folder / "pyproject.toml").write_text(f'[project]\nname = "{project}"\n')


def first_of_the_pair(folder):
    (name, first), (_, second), *_ = load_config(folder / "acceptance.yml").config.cases.items()
    assert (second.same_as, second.recipe, second.device) == ([name], first.recipe, first.device)
    return first


@pytest.mark.parametrize(
    ("name", "text", "recipe", "sign"),
    [
        ("pyproject.toml", '\ufeff[project]\r\nname = "LLaMA_Factory"\r\n', "llamafactory", "torchaudio"),
        ("setup.py", 'raise SystemExit\nsetup(\n    name="peft",\n)', "trainer", "tiny:llama"),
        ("setup.py", 'setup(name="accelerate")', "trainer", "ranks: 2"),
        ("pyproject.toml", '[project]\nname = "trl"', "script", "-m trl.scripts.sft"),
        ("setup.cfg", "[metadata]\nname = my-kernels", "script", "acceptance_train.py"),
    ],
)
def test_it_fits_the_project(cli, tmp_path, name, text, recipe, sign):
    (tmp_path / name).write_text(text)
    result, unknown = cli("init", "--device", "cpu"), sign.endswith(".py")
    assert (result.code, "Fill in" in result.text, (tmp_path / "acceptance_train.py").exists()) == (
        0,
        unknown,
        unknown,
    )
    case = first_of_the_pair(tmp_path)
    assert (case.recipe, case.device, case.environment.python in ("3.11", "3.12", "3.13")) == (
        recipe,
        "cpu",
        True,
    )
    assert sign in (tmp_path / "acceptance.yml").read_text()
    assert cli("plan").code == 0


@pytest.mark.parametrize(
    ("project", "line"),
    [
        ("lightning", "import lightning as L"),
        ("pytorch-lightning", "import pytorch_lightning as L"),
        ("litgpt", "finetune_lora"),
    ],
)
def test_lightning_and_litgpt_get_a_whole_script(cli, tmp_path, project, line):
    named(tmp_path, project)
    assert "Fill in" not in cli("init", "--device", "cpu").text
    assert line in (tmp_path / "acceptance_train.py").read_text()
    case = first_of_the_pair(tmp_path)
    assert (case.objective, cli("plan").code) == ("batch-mean", 0)


@pytest.mark.parametrize("project", ["ktransformers", "kt-kernel"])
def test_ktransformers_gets_its_kernel_and_a_gpu(cli, tmp_path, project):
    named(tmp_path, project)
    assert "GPU alone" in cli("init", "--device", "cpu").text
    assert (cli("init").code, cli("plan").code) == (0, 0)
    case = first_of_the_pair(tmp_path)
    assert (case.device, case.args["use_kt"], case.exercises) == ("cuda", True, ["kt_kernel"])


def test_a_hosted_runner_gets_what_fits_it(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("acceptance.environment.candidates.NEWEST_PROVEN_PYTHON", (3, 9))
    named(tmp_path, "peft")
    cli("init", "--device", "cpu")
    job = yaml.safe_load((tmp_path / WORKFLOW).read_text())["jobs"]["accept"]
    assert (job["runs-on"], job["timeout-minutes"]) == ("ubuntu-latest", 360)
    assert "'cpu'" in job["steps"][-1]["env"]["TRAIN_ACCEPTANCE_TORCH_BACKEND"]
    assert load_config(tmp_path / "acceptance.yml").config.environment.python == "3.12"


def test_the_action_replaces_the_placeholder(cli, tmp_path):
    named(tmp_path, "peft")
    for wrong in ("acme/gate", "acme/gate@v1\nrun: x", "https://host/acme/gate@v1"):
        assert "names no action" in cli("init", "--action", wrong).text
    assert "placeholder" not in cli("init", "--action", "acme/trains@v2.1").text
    workflow, config = ((tmp_path / name).read_text() for name in (WORKFLOW, "acceptance.yml"))
    assert ("org/" in workflow + config, "acme/trains/gate@v2.1" in workflow) == (False, True)
    assert "/acme/trains/v2.1/contracts/config.schema.json" in config


def test_it_warns_of_a_workflow_that_publishes_past_the_gate(cli, tmp_path):
    named(tmp_path, "peft")
    (folder := tmp_path / ".github/workflows").mkdir(parents=True)
    for name, text in {
        "twine.yaml": "run: python -m twine upload dist/*",
        "pypa.yml": "# train-acceptance gate\nuses: pypa/gh-action-pypi-publish@release/v1",
        "gated.yml": "uses: acme/trains/gate@v1\nrun: uv publish",
        "tests.yml": "run: pytest # no twine upload here",
    }.items():
        (folder / name).write_text(text)
    warned = [line.split()[1] for line in cli("init").text.splitlines() if line.startswith("warning")]
    assert warned == [".github/workflows/pypa.yml", ".github/workflows/twine.yaml"]


def test_it_overwrites_nothing(cli, tmp_path):
    assert "root of your project" in cli("init").text
    (tmp_path / "setup.py").touch()
    (tmp_path / "acceptance.yml").write_text("mine")
    assert cli("init").code == 2
    assert ((tmp_path / "acceptance.yml").read_text(), (tmp_path / ".github").exists()) == ("mine", False)


@pytest.mark.parametrize(
    ("name", "text", "compiled"),
    [
        ("setup.py", "setup(ext_modules=[CUDAExtension('a', [])])", True),
        ("pyproject.toml", '[build-system]\nrequires = ["scikit-build-core"]', True),
        ("pyproject.toml", '[build-system]\nbuild-backend = "maturin"', True),
        ("pyproject.toml", "[tool.setuptools]\next-modules = []", True),
        ("setup.py", "# no ext_modules here\nsetup()", False),
        ("pyproject.toml", '[project]\ndependencies = ["typing-extensions"]', False),
    ],
)
def test_it_recognises_a_compiled_project(cli, tmp_path, name, text, compiled):
    (tmp_path / name).write_text(text)
    cli("init", "--device", "cpu")
    assert ("pypa/cibuildwheel" in (tmp_path / WORKFLOW).read_text()) is compiled
    assert bool(load_config(tmp_path / "acceptance.yml").config.publish.untested) is compiled


def test_the_compiled_example_is_what_it_writes_and_lists_all_but_the_tested_wheel(
    cli, tmp_path, monkeypatch
):
    monkeypatch.setattr("acceptance.project.scaffold.proven_python", lambda: "3.11")
    (tmp_path / "setup.py").write_text('setup(name="peft", ext_modules=[])')
    cli("init", "--device", "cpu")
    example = Path(__file__).parents[1] / "examples/compiled"
    assert (tmp_path / WORKFLOW).read_text() == (example / "workflow.yml").read_text()
    assert (tmp_path / "acceptance.yml").read_text() == (example / "acceptance.yml").read_text()
    limits = load_config(example / "acceptance.yml").config.publish
    platforms = [
        "manylinux_2_28_x86_64",
        "manylinux_2_28_aarch64",
        "musllinux_1_2_x86_64",
        "macosx_11_0_arm64",
        "win32",
    ]
    names = [
        f"peft-1.0-{python}-{one}.whl"
        for python in ("cp311-cp311", "cp313-cp313", "cp314-cp314t")
        for one in platforms
    ]
    assert [name for name in [*names, "peft-1.0.tar.gz"] if not limits.allows_untested(name)] == [
        names[0],
        "peft-1.0.tar.gz",
    ]


def test_trl_gets_a_case_for_each_of_its_objectives(cli, tmp_path):
    named(tmp_path, "trl")
    assert cli("init", "--device", "cpu").code == 0
    cases = load_config(tmp_path / "acceptance.yml").config.cases
    assert {case.objective for case in cases.values()} == {None, "dpo", "kto", "grpo"}
