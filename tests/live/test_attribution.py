"""Whose code runs, and who is blamed: one small wheel, and scripts that each go wrong in their own way."""

import json

import pytest

from benchmarks.stacks import cases
from benchmarks.stacks.wheels import TRAINER_STACK, small_wheel
from tests.conftest import checks_of, read

pytestmark = [pytest.mark.live, pytest.mark.xdist_group("attribution")]

LIBRARY = """
import importlib

def _load(name):
    return importlib.import_module(f"{__name__}.{name}")

def __getattr__(name):
    if name != "lazy":
        raise AttributeError(name)
    return _load(name)

def fit():
    import fast_ops

def fail():
    try:
        {}["inner"]
    except KeyError as error:
        raise RuntimeError("outer") from error
"""
FAREWELL = "import atexit\natexit.register(print, '\\n'.join(['nanobind: leaked 1 instance!'] * 30))\n"
SCRIPTS = {
    "wheel-imports": "import mylib\nmylib.fit()",
    "script-imports": "import extras",
    "healthy": "import helper, mylib\nmylib.lazy\nopen('data/notes.txt').read()\nprint('done')",
    "own-mistake": "import mylib\n{}['instruction']",
    "wheel-raises": "import mylib\nmylib.fail()",
    "exits": "import sys\nprint('giving up')\nsys.exit(4)",
}
CASES = {name: {"recipe": "script", "script": f"{name}.py", "depth": "smoke"} for name in SCRIPTS}
CASES["refused"] = {"depth": "smoke", "args": {"lr_scheduler_type": "cosign"}}
CASES["no-target"] = {"depth": "smoke", "lora": {"target_modules": ["q_prj"]}}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkout")
    small_wheel(folder / "dist", "mylib", {"mylib/__init__.py": LIBRARY, "mylib/lazy.py": ""})
    files = {f"{name}.py": FAREWELL + text for name, text in SCRIPTS.items()}
    files |= dict.fromkeys(
        ("pyproject.toml", "fast_ops.py", "extras/__init__.py", "helper.py", "idle.py"), ""
    )
    files |= {"data/notes.txt": "read", "data/other.txt": "not read"}
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    cases.write_config(folder, {"requirements": TRAINER_STACK, "mounts": ["data"]}, CASES)
    cases.run(folder, ["--wheel", "dist"])
    return folder


def ending(run, case):
    return checks_of(read(run / "out/verdict.json"), list(CASES).index(case))["job.exit"]


@pytest.mark.parametrize(("case", "module"), [("wheel-imports", "fast_ops"), ("script-imports", "extras")])
def test_the_checkout_does_not_supply_what_the_wheel_lacks(run, case, module):
    check = ending(run, case)
    assert check["status"] == "failed"
    assert f"No module named '{module}'. There is one in {run}" in check["message"]


def test_a_scripts_helper_is_imported_and_noted_with_the_mounted_file_that_was_read(run):
    assert ending(run, "healthy")["status"] == "passed"
    plan = read(run / "out/run.json")["cases"][list(CASES).index("healthy")]
    assert list(plan["inputs"]["files"]) == ["data/notes.txt", "helper.py"]


def test_a_change_to_that_helper_makes_its_evidence_stale(run):
    gate = ("gate", "--evidence", "out", "--dist", "dist", "--offline")
    (run / "idle.py").write_text("changed = True")
    assert "ran with another" not in cases.command(run, *gate).stdout
    (run / "helper.py").write_text("changed = True")
    assert "case healthy ran with another helper.py" in " ".join(cases.command(run, *gate).stdout.split())


def test_a_lazy_import_does_not_count_as_using_the_wheel(run):
    assert read(run / "out/cases/healthy/train/rank-0.json")["usage"]["ran"] == {}
    assert read(run / "out/cases/wheel-raises/train/rank-0.json")["usage"]["ran"] == {"mylib": "mylib.fail"}


def test_a_traceback_says_whether_it_enters_a_candidate(run):
    assert "never enters a candidate" in ending(run, "own-mistake")["message"]
    assert "never enters" not in ending(run, "wheel-raises")["message"]


def test_an_excerpt_has_the_traceback_and_its_cause_and_no_farewell(run):
    lines = ending(run, "wheel-raises")["log_tail"]
    assert ("KeyError: 'inner'" in lines, lines[-1]) == (True, "RuntimeError: outer")
    assert ending(run, "exits")["log_tail"][-1] == "giving up"
    assert "nanobind" in (run / "out/cases/healthy/train/rank-0.log").read_text()
    assert "nanobind" not in json.dumps(read(run / "out/verdict.json"))


@pytest.mark.parametrize(("case", "cause"), [("refused", "cosign"), ("no-target", "q_prj")])
def test_a_setting_that_is_refused_is_not_held_against_the_wheel(run, case, cause):
    check = ending(run, case)
    assert (check["status"], cause in check["message"]) == ("not-run", True)
    assert ("Correct the case" in check["message"], "memory" in check["message"]) == (True, False)
