"""`init`, `plan`, and the lock that the legs of a matrix share."""

import json
import subprocess
import sys

import jsonschema
import pytest

from acceptance.environment.sources import differences
from acceptance.planning.config_file import load_config
from benchmarks.stacks.cases import write_config
from benchmarks.stacks.wheels import small_wheel
from tests.conftest import read
from tests.index_server import serving
from tests.test_contracts import ROOT


@pytest.mark.parametrize(
    ("name", "text", "recipe", "advised"),
    [
        ("pyproject.toml", '\ufeff[project]\r\nname = "LLaMA_Factory"\r\n', "llamafactory", False),
        ("setup.py", 'raise SystemExit\nsetup(\n    name="peft",\n)', "trainer", False),
        ("setup.cfg", "[metadata]\nname = my-kernels", "trainer", True),
    ],
)
def test_init_fits_the_project(cli, tmp_path, name, text, recipe, advised):
    (tmp_path / name).write_text(text)
    result = cli("init", "--device", "cpu")
    assert (result.code, "recipe: script" in result.text) == (0, advised)
    (case,) = load_config(tmp_path / "acceptance.yml").config.cases.values()
    assert (case.recipe, case.device, case.environment.as_user) == (recipe, "cpu", True)
    assert (
        (tmp_path / "acceptance.yml").read_text().splitlines()[0].endswith("/v1/contracts/config.schema.json")
    )


def test_init_overwrites_nothing(cli, tmp_path):
    assert "root of your project" in cli("init").text
    (tmp_path / "setup.py").touch()
    (tmp_path / "acceptance.yml").write_text("mine")
    assert cli("init").code == 2
    assert ((tmp_path / "acceptance.yml").read_text(), (tmp_path / ".github").exists()) == ("mine", False)


def test_plan_gives_each_case_a_runner_and_enough_time(cli, tmp_path):
    gpu = {"device": "cuda", "timeout": "1h"}
    chosen = {"cpu": {"depth": "smoke"}, "gpu": gpu, "big": gpu | {"runs-on": ["h100"], "timeout": "48h"}}
    write_config(tmp_path, {}, chosen)
    assert json.loads(cli("plan", "--gpu-wait", "3h").text)["include"] == [
        {"case": "cpu", "runs-on": ["ubuntu-latest"], "timeout-minutes": 60 + 10 + 2 * 30},
        {"case": "gpu", "runs-on": ["self-hosted", "gpu"], "timeout-minutes": 60 + 10 + 2 * 180 + 6 * 60},
        {"case": "big", "runs-on": ["h100"], "timeout-minutes": 5 * 24 * 60},
    ]


def test_legs_share_a_lock_and_a_later_run_reports_what_moved(cli, tmp_path, monkeypatch):
    """The candidate is the whole stack here, and fails to import, so that no job is started."""
    monkeypatch.setenv("TRAIN_ACCEPTANCE_CACHE", str(tmp_path / "cache"))
    write_config(tmp_path, {}, {"a": {"recipe": "llamafactory"}})
    source = {"llamafactory/__init__.py": "raise ImportError"}
    wheel = small_wheel(tmp_path / "dist", "lib", source, metadata="Requires-Dist: helper\n")
    old, new = (small_wheel(tmp_path, "helper", {}, version=version) for version in ("1.0", "2.0"))

    def on_index(files, *words):
        with serving(files) as address:
            monkeypatch.setenv("UV_DEFAULT_INDEX", f"http://{address}/simple")
            return cli(*words)

    assert on_index([old], "plan", "--wheel", "dist", "--lock", "lock.json").code == 0
    jsonschema.validate(read("lock.json"), read(ROOT / "contracts/lock.schema.json"))
    locked = ["run", "--wheel", "dist", "--lock", "lock.json", "--output"]
    on_index([old, new], *locked, "leg")
    with serving([wheel]) as address:
        public = [
            "--from-index",
            "lib==1.0",
            "--index-url",
            f"http://{address}/simple",
            "--compare-with",
            "leg",
        ]
        assert (
            "resolved differently from the earlier run: helper 1.0 is now 2.0."
            in on_index([old, new], "run", *public).text
        )
    result = on_index([new], *locked, "unfit")
    assert (result.code, "lock does not fit this machine" in result.text) == (3, True)
    write_config(tmp_path, {"requirements": ["helper"]}, {"a": {}})
    assert "made for another environment" in cli(*locked, "other").text


WHEEL = {"pkg/__init__.py": "1", "pkg/a.py": "2", "pkg/_C.so": "3", "pkg/data.json": "4"}
SDIST = {
    "src/pkg/__init__.py": "1",
    "src/pkg/a.py": "2",
    "src/pkg/data.json": "4",
    "tests/pkg/a.py": "9",
    "setup.py": "5",
}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, []),
        ({"src/pkg/tests/test_a.py": "6", "src/pkg/conftest.py": "6", "src/pkg/_C.c": "7"}, []),
        ({"src/pkg/a.py": "other", "backup/a.py": "2"}, ["pkg/a.py"]),
        ({"src/pkg/data.json": "other"}, ["pkg/data.json"]),
        ({"src/pkg/a.py": None}, ["pkg/a.py"]),
        ({"src/pkg/data.json": None}, ["pkg/data.json"]),
        ({"src/pkg/a/__init__.py": "8", "src/pkg/tools/script.py": "8"}, ["pkg/a/__init__.py"]),
        ({"src/pkg/extra.py": "8"}, ["pkg/extra.py"]),
    ],
)
def test_an_sdists_sources_are_held_against_the_wheel(changes, expected):
    assert (
        differences({path: digest for path, digest in (SDIST | changes).items() if digest}, WHEEL) == expected
    )


def test_a_package_that_the_build_renames_matches_by_content():
    assert differences({"python/__init__.py": "1", "python/a.py": "2", "python/data.json": "4"}, WHEEL) == []


def test_run_warns_before_it_trains_of_what_the_gate_will_refuse(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("TRAIN_ACCEPTANCE_CACHE", str(tmp_path / "cache"))
    write_config(tmp_path, {}, {"a": {}})
    small_wheel(tmp_path / "dist", "lib", {"lib.py": "x = 1"})
    windows = small_wheel(tmp_path / "dist", "lib", {"lib.py": "x = 1"}, tag="cp311-cp311-win_amd64")
    (tmp_path / "lib-1.0").mkdir()
    (tmp_path / "lib-1.0/PKG-INFO").write_text("Name: lib\nVersion: 1.0\n")
    (tmp_path / "lib-1.0/lib.py").write_text("x = 2")
    subprocess.run([sys.executable, "-m", "tarfile", "-c", "dist/lib-1.0.tar.gz", "lib-1.0"], check=True)
    before = cli("run", "--wheel", "dist", "--offline").text.partition("installing")[0]
    assert f"no case installs {windows.name}" in before
    assert "lib-1.0.tar.gz differs from lib-1.0-py3-none-any.whl in 1 file(s), like lib.py" in before
