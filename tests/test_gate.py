"""The gate, on the evidence of a real run that passed."""

import shutil
import zipfile
from pathlib import Path

import pytest
import yaml

from acceptance.contracts.run import Candidate
from acceptance.environment.archives import read_archive
from acceptance.release.staging import dependency_order
from acceptance.storage import sha256_of
from benchmarks.stacks.wheels import small_wheel
from tests.conftest import edit, read
from tests.index_server import closed_address, serving

TRAIN = "out/cases/offload/train"


@pytest.fixture
def gate(cli, release):
    def call(*evidence, index=None, options=()):
        where = ["--index-url", f"http://me:s3cret-pass@{index}/simple/"] if index else ["--offline"]
        return cli("gate", "--evidence", *(evidence or ["out"]), "--dist", "dist", *where, *options)

    return call


def wheel(release):
    return next((release / "dist").glob("*-any.whl"))


def configure(release, **keys):
    config = yaml.safe_load((release / "acceptance.yml").read_text())
    config["cases"]["offload"] |= keys
    (release / "acceptance.yml").write_text(yaml.safe_dump(config))


def assert_refused(result, message):
    assert result.code == 1, result.text
    assert message in result.text


def spoil(folder):
    edit(f"{folder}/cases/offload/train/rank-1.json", lambda facts: facts["replay"][0].update(grad_error=0.9))


def cancel(folder):
    edit(f"{folder}/cases/offload/train/launch.json", lambda launch: launch.update(ending="cancelled"))


def test_the_tested_bytes_pass(gate, release):
    (release / "dist/.gitignore").write_text("*")
    result = gate()
    assert result.code == 0, result.text
    assert "PASSED: 2 of 2 cases passed" in result.text


def test_evidence_is_found_below_a_download_folder(gate, release):
    shutil.move(release / "out", release / "artifacts/one")
    assert gate("artifacts").code == 0


def test_one_changed_byte(gate, release):
    content = bytearray(wheel(release).read_bytes())
    content[100] ^= 1
    wheel(release).write_bytes(content)
    assert_refused(gate(), "has changed")


def test_an_extra_wheel(gate, release):
    small_wheel(release / "dist", "other", {"other.py": ""})
    assert_refused(gate(), "other-1.0-py3-none-any.whl is extra")


def test_an_empty_dist(gate, release):
    wheel(release).unlink()
    assert_refused(gate(), "is empty")


def test_an_sdist_of_a_project_that_no_case_installed(gate, release):
    sdist = release / "dist/other-1.0.tar.gz"
    sdist.write_text("source")
    facts = {"filename": sdist.name, "name": "other", "kind": "sdist", "sha256": sha256_of(sdist)}
    edit("out/run.json", lambda run: run["candidates"].append(run["candidates"][0] | facts))
    assert_refused(gate(), "other-1.0.tar.gz was sealed, but no case installed it")


def test_a_run_in_which_the_candidate_was_idle_stands_against_a_later_pass(gate, release):
    shutil.copytree("out", "idle")
    old = read("out/run.json")["run_id"]
    for path in (release / "idle").rglob("*.json"):
        path.write_text(path.read_text().replace(old, "another"))
    for path in (release / "idle").glob("cases/*/train/rank-*.json"):
        edit(path, lambda facts: facts["usage"].update(ran={}))
    assert_refused(gate("idle", "out"), "No job ran any code")


@pytest.mark.parametrize("phase", ["train", "resume-1"])
def test_a_missing_rank_file_even_under_a_waiver(gate, release, phase):
    configure(release, waive=dict.fromkeys(["resume.state", "resume.data", "resume.continuity"], "known"))
    (release / f"out/cases/offload/{phase}/rank-1.json").unlink()
    result = gate()
    assert (result.code, f"{phase}/rank-1.json is missing" in result.text) == (3, True)


@pytest.mark.parametrize(
    ("source", "what"),
    [
        ("healthy/fsdp2/out/cases/fsdp2-gpt2/train/rank-1.json", "another run"),
        ("healthy/offload/out/cases/offload-clipped/train/rank-1.json", "another training identity"),
        ("healthy/offload/out/cases/offload/resume-2/rank-1.json", "another launch"),
        ("healthy/offload/out/cases/offload/train/rank-0.json", "another rank"),
    ],
)
def test_a_rank_file_from_elsewhere(gate, recorded, source, what):
    shutil.copy(recorded / source, f"{TRAIN}/rank-1.json")
    assert_refused(gate(), f"rank-1.json belongs to {what}")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"format": 1', "breaks its contract"),
        ('{"format": 99}', "newer format"),
        (" " * (2**25 + 1), "limit of 32 MiB"),
    ],
    ids=["cut", "newer", "huge"],
)
def test_an_unreadable_rank_file(gate, release, content, message):
    (release / TRAIN / "rank-0.json").write_text(content)
    result = gate()
    assert (result.code, message in result.text) == (3, True)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"ranks": 4}, "ranks was 2, and is 4"),
        ({"holdout": True}, "holdout was None"),
        ({"args": {"bf16": True}}, "args.bf16 was None, and is True"),
        ({"environment": {"as-user": True}}, "environment.as-user was False"),
    ],
)
def test_evidence_made_with_looser_settings(gate, release, keys, message):
    configure(release, **keys)
    assert_refused(gate(), message)


def test_a_changed_script_is_another_setting(gate, release):
    (release / "offload_script.py").write_text("print()")
    assert_refused(gate(), "files.script was")


def test_settings_edited_into_the_evidence_break_its_identity(gate, release):
    configure(release, unused=["x"])
    edit("out/run.json", lambda run: run["cases"][0]["settings"].update(unused=["x"]))
    assert_refused(gate(), "training identity")


def test_a_case_with_no_evidence(gate):
    edit("out/run.json", lambda run: run["cases"].pop())
    assert_refused(gate(), "no evidence of case offload-clipped")


def test_from_index_evidence(gate):
    edit("out/run.json", lambda run: run.update(source="index"))
    assert_refused(gate(), "--from-index")


def test_a_verdict_edited_to_say_passed(gate, release):
    spoil("out")
    (release / "out/verdict.json").write_text('{"status": "passed", "checks": [], "cases": []}')
    assert_refused(gate(), "FAILED grad.replay in offload, rank 1")


def test_waivers_and_tolerances_come_from_the_config_alone(gate, release):
    spoil("out")
    edit("out/run.json", lambda run: run["cases"][0]["policy"].update(waive={"grad.replay": "trust me"}))
    assert gate().code == 1
    configure(release, tolerances={"grad.replay": 1.0})
    assert gate().code == 0
    configure(release, tolerances={}, waive={"grad.replay": "[red]known[/red]\n::error::upstream"})
    result = gate()
    assert (result.code, "1 waived" in result.text) == (0, True)
    assert "[red]known[/red]\n: :error::upstream" in result.text


def test_a_later_attempt_supersedes_an_inconclusive_one(gate):
    shutil.copytree("out", "retry")
    cancel("out")
    assert gate().code == 3
    assert gate("out", "retry").code == 0


def test_a_rejection_of_the_same_bytes_stands_and_one_of_other_bytes_does_not(gate):
    shutil.copytree("out", "retry")
    edit("retry/run.json", lambda run: run.update(started="2099-01-01T00:00:00Z"))
    spoil("out")
    assert gate("out", "retry").code == 1
    edit("out/run.json", lambda run: run["candidates"][0].update(sha256="0" * 64))
    assert gate("out", "retry").code == 0


def test_folders_that_hold_nothing(gate, release):
    assert gate("gone").code == 2
    (release / "empty").mkdir()
    assert_refused(gate("empty"), "holds no run.json")


def test_the_index_is_asked(gate, release):
    name = "offload_trainer"
    with serving(password="s3cret-pass") as address:
        assert gate(index=address).code == 0
    with serving([wheel(release)]) as address:
        assert gate(index=address).code == 0
    with serving([small_wheel(release / "index", name, {})]) as address:
        assert_refused(gate(index=address), "already on the index with other bytes")
    with serving([small_wheel(release / "index", name, {}, tag="py2-none-any")]) as address:
        assert_refused(gate(index=address), "more than 14 days old")


def test_an_unreachable_index_is_inconclusive(gate):
    result = gate(index=closed_address())
    assert (result.code, "s3cret-pass" in result.text) == (3, False)


def test_the_size_limit_is_the_configs(gate, release):
    with (release / "acceptance.yml").open("a") as config:
        config.write("publish: {max-file-size: 1KiB}\n")
    assert_refused(gate(), "above max-file-size")


def publish(release, **keys):
    with (release / "acceptance.yml").open("a") as config:
        config.write(yaml.safe_dump({"publish": keys}))


def seal(path, **facts):
    """As if the run had been given this file too."""
    edit(
        "out/run.json",
        lambda run: run["candidates"].append(read_archive(path).candidate.model_dump() | facts),
    )


def for_windows(release, change=lambda sources: sources):
    with zipfile.ZipFile(wheel(release)) as archive:
        sources = {"offload_trainer.py": archive.read("offload_trainer.py").decode()}
    return small_wheel(release / "dist", "offload_trainer", change(sources), tag="cp39-cp39-win_amd64")


def staged(folder="stage/all"):
    return sorted(path.name for path in Path(folder).iterdir())


def test_an_untested_wheel_passes_only_by_pattern_and_is_listed(gate, release):
    other = for_windows(release)
    publish(release, untested=["*-win_*"])
    assert_refused(gate(), "is extra")
    seal(other)
    result = gate(options=["--stage", "stage", "--statement", "statement.json"])
    assert (result.code, f"Untested, and allowed by the config: {other.name}" in result.text) == (0, True)
    assert staged() == staged("dist") == staged("stage/by-project/offload-trainer")
    statement = read("statement.json")
    assert statement["predicate"]["result"] == "WARNED"
    assert other.name not in [subject["name"] for subject in statement["subject"]]
    config = release / "acceptance.yml"
    config.write_text(config.read_text().replace("win_", "macosx_"))
    assert_refused(gate(), "was sealed, but no case installed it")


def test_evidence_is_bound_to_the_repository_and_the_commit(gate, monkeypatch):
    monkeypatch.setenv("GITHUB_REPOSITORY", "org/lib")
    monkeypatch.setenv("GITHUB_SHA", "a" * 40)
    assert_refused(gate(), "was not made in a workflow of org/lib")
    for repository, commit, code in (("fork/lib", "a", 1), ("org/lib", "b", 1), ("Org/Lib", "a", 0)):
        origin = {"repository": repository, "commit": commit * 40}
        edit("out/run.json", lambda run, origin=origin: run.update(origin=origin))
        assert gate().code == code


def test_the_statement_names_the_bytes_and_every_check(gate, release):
    assert gate(options=["--statement", "statement.json"]).code == 0
    statement = read("statement.json")
    assert statement["subject"] == [
        {"name": wheel(release).name, "digest": {"sha256": sha256_of(wheel(release))}}
    ]
    predicate = statement["predicate"]
    assert (predicate["result"], predicate["failedTests"]) == ("PASSED", [])
    assert {"gate.dist", "offload/grad.replay", "offload-clipped/job.exit"} <= set(predicate["passedTests"])
    assert predicate["configuration"][0]["digest"]["sha256"] == sha256_of(release / "acceptance.yml")


def test_a_refusal_stages_nothing(gate, release):
    spoil("out")
    assert gate(options=["--stage", "stage", "--statement", "statement.json"]).code == 1
    assert not (release / "stage").exists()
    assert read("statement.json")["predicate"]["failedTests"] == ["offload/grad.replay"]


def test_a_folder_in_use_is_not_staged_into(gate):
    assert "was left as it is" in gate(options=["--stage", "dist"]).text


@pytest.mark.parametrize("hashes", [True, False])
def test_a_partial_upload_is_completed(gate, release, hashes):
    first = wheel(release)
    seal(second := for_windows(release))
    publish(release, untested=["*-win_*"], **{"max-release-age-days": None})
    with serving([first], tamper=lambda entry, _html: entry if hashes else entry | {"hashes": {}}) as address:
        assert gate(index=address, options=["--stage", "stage"]).code == 0
    assert staged() == [second.name]


def test_other_bytes_are_found_on_an_index_that_lists_no_hashes(gate, release):
    other = small_wheel(release / "index", "offload_trainer", {})
    with serving([other], tamper=lambda entry, _html: entry | {"hashes": {}}) as address:
        assert_refused(gate(index=address), "already on the index with other bytes")


def test_a_model_cannot_narrow_the_gate(cli, release):
    words = ["gate", "--evidence", "out", "--dist", "dist", "--offline", "--model", "tiny:llama"]
    assert cli(*words, "--config", "acceptance.yml").code == 2
    assert_refused(cli(*words), "no evidence of case tiny-llama")


def test_projects_are_uploaded_after_those_that_they_need():
    requires = {
        "all": ["Kernel_X==1", "fork; extra == 'sft'"],
        "kernel-x": ["all; extra == 'x'", "torch"],
        "fork": [],
    }
    facts = {"filename": "", "sha256": "", "size": 0, "kind": "wheel", "version": "1"}
    files = [Candidate(name=name, requires=lines, **facts) for name, lines in requires.items()]
    assert dependency_order(files) == ["fork", "kernel-x", "all"]
