"""`plan`, and the lock that the legs of a matrix share."""

import json

import jsonschema
import pytest

from acceptance.environment.sources import differences
from benchmarks.stacks.cases import write_config
from benchmarks.stacks.wheels import small_wheel
from tests.conftest import edit, read
from tests.index_server import serving
from tests.sdists import sdist
from tests.test_contracts import ROOT


def test_plan_gives_each_case_a_runner_and_enough_time(cli, tmp_path):
    gpu = {"device": "cuda", "timeout": "1h"}
    big = gpu | {"runs-on": ["h100"], "timeout": "48h"}
    chosen = {"cpu": {"depth": "smoke", "same-as": "none"}, "gpu": gpu, "big": big}
    write_config(tmp_path, {}, chosen)
    assert json.loads(cli("plan", "--gpu-wait", "3h").text)["include"] == [
        {"case": "cpu", "runs-on": ["ubuntu-latest"], "timeout-minutes": 60 + 10 + 3 * 30},
        {
            "case": "gpu",
            "runs-on": ["self-hosted", "gpu"],
            "timeout-minutes": 2 * (60 + 10 + 2 * 180 + 7 * 60),
        },
        {"case": "big", "runs-on": ["h100"], "timeout-minutes": 5 * 24 * 60},
    ]


def test_plan_passes_a_runner_group_on_and_keeps_to_a_hosted_runners_limit(cli, tmp_path):
    group = {"group": "large", "labels": ["h100"]}
    write_config(
        tmp_path, {}, {"a": {"runs-on": group}, "b": {"runs-on": {"group": "g"}}, "c": {"timeout": "9h"}}
    )
    entries = json.loads(cli("plan").text)["include"]
    assert [entry["runs-on"] for entry in entries] == [group, {"group": "g"}, ["ubuntu-latest"]]
    assert entries[2]["timeout-minutes"] == 360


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
    edit("lock.json", lambda lock: lock.update(python="3.99"))
    result = on_index([new], *locked, "other-python")
    assert (result.code, "lock is for Python 3.99" in result.text) == (1, True)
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
    write_config(tmp_path, {"requirements": ["not-in-any-index"]}, {"a": {}})
    small_wheel(tmp_path / "dist", "lib", {"lib.py": "x = 1"})
    windows = small_wheel(tmp_path / "dist", "lib", {"lib.py": "x = 1"}, tag="cp311-cp311-win_amd64")
    sdist(tmp_path / "dist", {"lib/more.py": ""})
    before = cli("run", "--wheel", "dist", "--offline").text.partition("installing")[0]
    assert f"no case installs {windows.name}" in before
    assert "lib-1.0.tar.gz differs from lib-1.0-py3-none-any.whl in 2 file(s), like lib.py" in before
