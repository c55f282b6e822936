"""Nothing ships that nobody looked at: sdists, wheels for other platforms, and the tag."""

import json
import shutil
from pathlib import Path

import pytest

from acceptance.checks.shipping import tag_mismatch
from acceptance.contracts.config import Publish
from acceptance.contracts.run import Candidate
from acceptance.environment.archives import read_archive
from acceptance.environment.sources import sibling_mismatch, unbuilt_differences
from benchmarks.stacks.cases import write_config
from benchmarks.stacks.wheels import small_wheel
from tests.conftest import edit, read
from tests.sdists import sdist
from tests.test_actions import step  # noqa: F401
from tests.test_gate import assert_refused, for_windows, gate, publish, seal, staged, wheel  # noqa: F401

# ruff: noqa: F811

SOURCES = {"lib/__init__.py": "raise ImportError\n", "lib/deep/version.py": "NUMBER = 1\n"}
WINDOWS = "cp311-cp311-win_amd64"


@pytest.fixture
def sealed(cli, tmp_path, monkeypatch):
    """Runs as far as sealing goes, and gives the sdist's facts and what the gate is said to refuse."""
    monkeypatch.setenv("TRAIN_ACCEPTANCE_CACHE", str(tmp_path / "cache"))
    write_config(tmp_path, {"requirements": ["not-in-any-index"]}, {"a": {}})

    def call(**limits):
        publish(tmp_path, **limits)
        cli("run", "--wheel", "dist", "--offline", "--output", "out")
        run = read("out/run.json")
        return next(file for file in run["candidates"] if file["kind"] == "sdist"), run["gate_will_refuse"]

    return call


@pytest.mark.parametrize(
    ("changes", "keys", "refusal"),
    [
        ({}, {}, None),
        ({"lib/deep/version.py": "NUMBER = 1\r\n"}, {}, None),
        ({}, {"statement": "files['lib/deep/version.py'] = b'NUMBER = 2'"}, None),
        ({"lib/deep/version.py": "NUMBER = 2\n"}, {}, "in 1 file(s), like lib/deep/version.py"),
        ({}, {"statement": "files['lib/__init__.py'] = b''"}, "like lib/__init__.py"),
        ({}, {"statement": "del files['lib/deep/version.py']"}, "like lib/deep/version.py"),
        ({"lib/more/__init__.py": ""}, {}, "like lib/more/__init__.py"),
        ({}, {"metadata": "Requires-Dist: six\n"}, "METADATA (requires six)"),
        ({}, {"statement": "metadata += 'Requires-Python: >=3.4'"}, "METADATA (Python >=3.4)"),
        ({}, {"statement": "files['lib-1.0.dist-info/entry_points.txt'] = b'[a]'"}, "entry_points.txt"),
        ({}, {"statement": "raise SystemExit('no compiler')"}, "is untested (it does not build here"),
    ],
)
def test_an_sdist_is_built_and_held_against_the_wheel(sealed, tmp_path, changes, keys, refusal):
    small_wheel(tmp_path / "dist", "lib", SOURCES)
    sdist(tmp_path / "dist", SOURCES | changes, **keys)
    facts, refusals = sealed()
    assert (facts["was_built"], facts["problems"]) == ("untested" not in str(refusal), [])
    assert refusal in " ".join(refusals) if refusal else refusals == []


def test_an_sdist_that_takes_too_long_is_untested(sealed, tmp_path):
    small_wheel(tmp_path / "dist", "lib", SOURCES)
    sdist(tmp_path / "dist", SOURCES, statement="import time; time.sleep(600)")
    facts, refusals = sealed(**{"sdist-timeout": "1s"})
    assert (facts["was_built"], "more than the 1 s of publish.sdist-timeout" in refusals[0]) == (False, True)


def test_one_that_is_listed_as_untested_is_not_built_and_is_still_read(sealed, tmp_path):
    small_wheel(tmp_path / "dist", "lib", SOURCES | {"lib/_version.py": "written by the build"})
    sdist(tmp_path / "dist", SOURCES | {"lib/deep/version.py": ""}, statement="raise SystemExit")
    facts, refusals = sealed(untested=["*.tar.gz"])
    assert (facts["was_built"], facts["build_error"]) == (False, None)
    assert "in 1 file(s), like lib/deep/version.py" in refusals[0]


def add_sdist(release, differences=(), **facts):
    path = sdist(release / "dist", {}, name="offload_trainer")
    seal(path, differences={} if differences is None else {wheel(release).name: list(differences)}, **facts)
    return path


@pytest.mark.parametrize(
    ("differences", "refusal"),
    [([], None), (["pkg/version.py"], "differs from"), (None, "not sealed together")],
)
def test_the_gate_admits_a_built_sdist_that_matches(gate, release, differences, refusal):
    add_sdist(release, differences, was_built=True)
    result = gate()
    assert (result.code, (refusal or "PASSED") in result.text) == (int(bool(refusal)), True), result.text
    publish(release, generated=["pkg/*"])
    assert gate().code == int(differences is None)


def test_a_tested_sdist_must_be_there(gate, release):
    add_sdist(release, was_built=True).unlink()
    assert_refused(gate(), "offload_trainer-1.0.tar.gz was tested, and is missing")


def test_an_unbuilt_sdist_ships_only_as_untested(gate, release):
    path = add_sdist(release, build_error="it does not build here")
    assert_refused(gate(), f"{path.name} is untested (it does not build here)")
    publish(release, untested=["*.tar.gz"])
    assert gate(options=["--statement", "statement.json", "--stage", "stage"]).code == 0
    statement = read("statement.json")
    assert [file["name"] for file in statement["predicate"]["untestedFiles"]] == [path.name]
    assert (len(statement["subject"]), statement["predicate"]["result"], len(staged())) == (1, "WARNED", 2)


@pytest.mark.parametrize(("held", "code"), [({}, 0), ({"src/pkg/version.py": ""}, 1)])
def test_an_earlier_releases_sdist_keeps_what_was_compared(cli, format_1, tmp_path, held, code):
    shutil.copytree(format_1 / "healthy/offload", tmp_path, dirs_exist_ok=True)
    differences = {wheel(tmp_path).name: ["pkg/version.py"]}
    seal(sdist(tmp_path / "dist", held, name="offload_trainer"), differences=differences)
    result = cli("gate", "--evidence", "out", "--dist", "dist", "--offline")
    assert (result.code, "and did not build it" in result.text) == (code, True), result.text


@pytest.mark.parametrize(
    ("change", "differing"),
    [
        (lambda sources: sources | {"_native.pyd": "another platform's"}, None),
        (lambda sources: {name: text.replace("\n", "\r\n") for name, text in sources.items()}, None),
        (lambda sources: {}, "offload_trainer.py"),
        (lambda sources: {name: text + "x = 1" for name, text in sources.items()}, "offload_trainer.py"),
        (lambda sources: sources | {"more/version.py": ""}, "more/version.py"),
    ],
)
def test_an_untested_wheel_has_its_tested_siblings_python_files(gate, release, change, differing):
    seal(for_windows(release, change))
    config = (release / "acceptance.yml").read_text()
    publish(release, untested=["*-win_*"])
    if differing:
        assert_refused(gate(), f"in 1 file(s), like {differing}")
        (release / "acceptance.yml").write_text(config)
        publish(release, untested=["*-win_*"], generated=[differing])
    assert gate().code == 0


PATCH = "# start delvewheel patch\r\ndef _patch():\r\n    pass\r\n_patch()\r\n# end delvewheel patch\r\n\r\n"


@pytest.mark.parametrize(
    ("tested", "repaired", "matches"),
    [
        ("import os\n", f'\r\n\r\n""""""  {PATCH}import os\r\n', True),
        ('"""Docs."""\nimport os\n', f'"""Docs."""\r\n\r\n\r\n{PATCH}import os\r\n', True),
        (None, f'""""""  {PATCH}', True),
        ("import os\n", f'""""""  {PATCH}import sys\r\n', False),
        (None, "", False),
    ],
)
def test_a_windows_wheel_may_have_been_repaired(tmp_path, tested, repaired, matches):
    own = {} if tested is None else {"lib/__init__.py": tested}
    sibling = read_archive(small_wheel(tmp_path, "lib", own | {"lib/more.py": ""}))
    untested = read_archive(
        small_wheel(tmp_path, "lib", {"lib/__init__.py": repaired, "lib/more.py": ""}, tag=WINDOWS)
    )
    assert (sibling_mismatch(untested, [sibling], Publish()) is None) == matches


@pytest.mark.parametrize(
    ("head", "found"), [("# file generated by setuptools-scm\n", []), ("", ["lib/_version.py"])]
)
def test_an_unbuilt_sdist_may_hold_another_stamp(tmp_path, head, found):
    built = small_wheel(tmp_path, "lib", SOURCES | {"lib/_version.py": f"{head}commit_id = None"})
    source = sdist(tmp_path, SOURCES | {"lib/_version.py": f"{head}commit_id = 'g1234567'"})
    assert unbuilt_differences(read_archive(source), read_archive(built)) == found


def test_a_wheel_behind_a_link_is_seen(gate, release):
    small_wheel(release / "elsewhere", "offload_trainer", {}, tag=WINDOWS)
    (release / "dist/windows").symlink_to(release / "elsewhere")
    (release / "elsewhere/loop").symlink_to(release / "dist")
    assert_refused(gate(), "win_amd64.whl is extra")


@pytest.mark.parametrize(
    ("tag", "version", "fits"),
    [
        ("v0.23.0", "0.22.2.dev0", False),
        ("v0.23.0", "0.23.0.dev0", False),
        ("v0.23.0rc1", "0.23.0", False),
        ("kt-kernel/v1.2", "1.3", False),
        ("v2", "1.0", False),
        ("v0.23", "0.23.0+cu128", True),
        ("0.23.0-rc.1", "0.23.0rc1", True),
        ("py3-lib-1.2.0", "1.2.0", True),
        ("v1.2.0-cuda", "1.2.0", True),
        ("nightly-2026-12-29", "1.0", True),
    ],
)
def test_a_tag_names_the_version(tag, version, fits):
    files = [Candidate(filename="", sha256="", size=0, kind="wheel", name="lib", version=version)]
    assert (tag_mismatch(tag, files, Publish()) is None) is fits
    assert tag_mismatch(tag, files, Publish.model_validate({"allow-any-tag": True})) is None


def test_the_gate_holds_the_files_to_the_tag(gate, monkeypatch):
    for reference, code in (("refs/tags/v1.0.0", 0), ("refs/heads/v1.1", 0), ("refs/tags/v1.1", 1)):
        monkeypatch.setenv("GITHUB_REF", reference)
        assert gate().code == code


def test_what_the_gate_will_refuse_is_annotated_and_opens_the_summary(step, tmp_path, monkeypatch):
    monkeypatch.setenv("TRAIN_ACCEPTANCE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "summary.md")
    monkeypatch.setenv("GITHUB_REF", "refs/tags/v2.0")
    small_wheel(tmp_path / "dist", "lib", SOURCES)
    result = step("run", model="tiny:llama", device="cpu", offline="true")
    assert "the tag is v2.0" in result.text.partition("::warning title=the gate will refuse::")[2]
    assert "The gate will refuse this release" in Path("summary.md").read_text().split("\n\n")[1]


def test_a_rehearsal_of_one_model_judges_and_allows_no_upload(step, cli, release):
    edit("out/run.json", lambda run: run["cases"].pop())
    given = {"evidence": "out", "offline": "true", "config": "acceptance.yml", "model": "offload"}
    assert step("gate", **given).code == 2
    result = step("gate", rehearsal="true", **given)
    assert (result.code, "allows no upload" in result.text) == (0, True), result.text
    assert (result.outputs["pending"], {"staged", "statement"} & result.outputs.keys()) == ("0", set())
    small_wheel(release / "dist", "other", {})
    assert_refused(step("gate", rehearsal="true", **given), "is extra")


def test_a_model_that_the_config_does_not_list_gets_its_pins_and_its_first_case(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("TRAIN_ACCEPTANCE_CACHE", str(tmp_path / "cache"))
    write_config(tmp_path, {"requirements": ["torch==2.13.0"]}, {"llama": {"ranks": 2}, "other": {}})
    (tmp_path / "lib-1.0-py3-none-any.whl").write_text("cut")
    words = ("run", "--wheel", ".", "--config", "acceptance.yml", "--output", "out", "--model")
    assert "Did you mean 'llama'?" in cli(*words, "lama").text
    cli(*words, "tiny:qwen3")
    (case,) = read("out/run.json")["cases"]
    settings = case["settings"]
    assert (case["name"], settings["model"], settings["ranks"]) == ("tiny-qwen3", "tiny:qwen3", 2)
    assert (settings["environment"]["requirements"], "--model tiny:qwen3" in case["rerun"]) == (
        ["torch==2.13.0"],
        True,
    )


def test_the_gates_action_hands_its_statement_to_an_artifact(step, release):
    outputs = step("gate", evidence="out", offline="true").outputs
    assert outputs["artifact"].startswith("acceptance-statement-attempt-1-")
    assert json.loads(Path(outputs["artifact-folder"], "statement.json").read_text()) == read(
        outputs["statement"]
    )
