"""A rejection is not lost: by where its evidence lies, by damage to it, or by building again."""

import shutil
import zipfile
from pathlib import Path

import pytest
import yaml

from acceptance.contracts.config import Publish
from acceptance.contracts.run import Origin
from acceptance.environment.candidates import seal as seal_file
from acceptance.environment.contents import contents_of
from acceptance.release.dist import read_dist
from acceptance.storage import read_evidence, sha256_of
from benchmarks.stacks.wheels import small_wheel
from tests.conftest import edit, read
from tests.test_gate import assert_refused, configure, gate, spoil, wheel  # noqa: F401

# ruff: noqa: F811


def restamp(folder, old, new):
    for path in Path(folder).rglob("*.json"):
        path.write_text(path.read_text().replace(old, new))


@pytest.fixture
def rejected(cli, release):
    """all/passed and all/rejected are two runs of the same bytes."""
    shutil.copytree("out", "all/passed")
    shutil.copytree("out", "all/rejected")
    restamp("all/rejected", read("out/run.json")["run_id"], "0123456789abcdef")
    spoil("all/rejected")
    verdict = {"format": 1, "status": "rejected", "run_ids": [], "candidates": [], "checks": []}
    Path("all/rejected/verdict.json").write_text("{}")
    edit("all/rejected/verdict.json", lambda old: old.update(verdict, cases=[_REJECTED_CASE]))
    return release / "all/rejected"


_FAILED = {"id": "grad.replay", "status": "failed", "message": ""}
_REJECTED_CASE = {"name": "offload", "status": "rejected", "checks": [_FAILED]}


def test_the_control_passes_without_the_rejected_run(gate, rejected):
    assert (gate("all").code, gate("all/passed").code) == (1, 0)


def test_a_folder_behind_a_link(gate, release, rejected):
    shutil.move(rejected, "elsewhere")
    rejected.symlink_to(release / "elsewhere")
    assert_refused(gate("all"), "FAILED grad.replay")
    shutil.rmtree("elsewhere")
    result = gate("all")
    assert (result.code, "leads nowhere" in result.text) == (3, True)


@pytest.mark.parametrize("place", ["first", "baseline", "earlier/001", "cases/offload/old"])
def test_a_folder_inside_the_other(gate, rejected, place):
    shutil.move(rejected, f"all/passed/{place}")
    assert_refused(gate("all/passed"), "FAILED grad.replay")


def cut(path):
    path.write_bytes(path.read_bytes()[:100])


TRAIN = "cases/offload/train"
DAMAGE = {
    "run.json deleted": lambda folder: (folder / "run.json").unlink(),
    "run.json and the verdict deleted": lambda folder: [path.unlink() for path in folder.glob("*.json")],
    "run.json empty": lambda folder: (folder / "run.json").write_text(""),
    "run.json newer": lambda folder: edit(folder / "run.json", lambda run: run.update(format=99)),
    "launch.json cut short": lambda folder: cut(folder / TRAIN / "launch.json"),
    "launch.json deleted": lambda folder: (folder / TRAIN / "launch.json").unlink(),
    "the rank's file cut short": lambda folder: cut(folder / TRAIN / "rank-1.json"),
    "the rank's file deleted": lambda folder: (folder / TRAIN / "rank-1.json").unlink(),
    "the launch deleted": lambda folder: shutil.rmtree(folder / TRAIN),
    "all cases deleted": lambda folder: shutil.rmtree(folder / "cases"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_evidence_that_may_hold_a_rejection_keeps_the_gate_shut(gate, rejected, damage):
    DAMAGE[damage](rejected)
    result = gate("all")
    # Without its launch, the ranks' files may still show the fault.
    assert result.code == 3 or (result.code, "launch.json" in damage) == (1, True), result.text
    assert result.code == 1 or "remove that folder" in result.text


def test_a_rejection_is_not_lost_with_a_file_of_a_run_that_was_then_cancelled(gate, rejected):
    edit(rejected / "run.json", lambda run: run.update(trouble="The run was cancelled by SIGINT."))
    (rejected / TRAIN / "rank-1.json").unlink()
    result = gate("all")
    assert (result.code, "it failed grad.replay" in result.text) == (3, True), result.text


def test_a_killed_run_lost_nothing_and_a_later_pass_supersedes_it(gate, release):
    shutil.copytree("out", "killed")
    edit("killed/run.json", lambda run: [case.update(audit=None) for case in run["cases"]])
    shutil.rmtree("killed/cases")
    Path("killed", TRAIN).mkdir(parents=True)
    assert (gate("killed").code, gate("killed", "out").code) == (3, 0)


def rebuilt(path, folder, comment=b"built later"):
    """The same members, in another order and at another time."""
    folder.mkdir(exist_ok=True)
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(folder / path.name, "w") as new:
        new.comment = comment
        for name in reversed(old.namelist()):
            new.writestr(name, old.read(name))
    return folder / path.name


def as_run_of(folder, path, scratch):
    """Makes the evidence in `folder` that of another wheel, with the identity that follows."""
    before = read_evidence(folder).run
    restamp(folder, before.candidates[0].sha256, sha256_of(path))
    contents = seal_file(path, scratch).candidate.contents.model_dump()
    edit(folder / "run.json", lambda run: run["candidates"][0].update(contents=contents))
    after = read_evidence(folder).run
    for old, new in zip(before.cases, after.cases, strict=True):
        restamp(folder, before.identity_of(old), after.identity_of(new))


def test_building_again_does_not_wash_a_rejection_away(gate, release, rejected):
    as_run_of(rejected, rebuilt(wheel(release), release / "first"), release / "sealed")
    assert_refused(gate("all"), "rejected an earlier build with the same contents")


def test_a_fix_does(gate, release, rejected):
    as_run_of(rejected, small_wheel(release / "first", "offload_trainer", {"a.py": ""}), release / "sealed")
    assert gate("all").code == 0


def test_a_pass_of_another_build_opens_nothing(gate, release):
    as_run_of(release / "out", rebuilt(wheel(release), release / "first"), release / "sealed")
    assert_refused(gate(), "has changed")


def test_compiled_files_count_unless_the_commit_is_the_same(tmp_path):
    first = seal_file(small_wheel(tmp_path / "a", "lib", {"lib.py": "", "_c.so": "1"}), tmp_path / "sealed")
    second = small_wheel(tmp_path / "dist", "lib", {"lib.py": "", "_c.so": "2"})
    commit, other = (Origin(repository="org/lib", commit=letter * 40) for letter in "ab")
    assert contents_of(second).sources == first.candidate.contents.sources
    assert read_dist(second.parent, commit).holds_a_build_of(first.candidate, commit)
    assert not read_dist(second.parent, other).holds_a_build_of(first.candidate, commit)
    assert not read_dist(second.parent).holds_a_build_of(first.candidate, None)


@pytest.mark.parametrize(
    ("varying", "is_the_same"),
    [
        ("lib/_build_info.py", True),
        ("lib/_version.py", True),
        ("lib.libs/libk-{}.so", True),
        ("lib/a.py", False),
    ],
)
def test_what_a_build_stamps_does_not_make_another_wheel(tmp_path, varying, is_the_same):
    limits, commit = Publish(generated=["_build_info.py"]), Origin(repository="org/lib", commit="a" * 40)
    first, second = (
        small_wheel(tmp_path / stamp, "lib", {"lib/__init__.py": "", varying.format(stamp): stamp})
        for stamp in "12"
    )
    rejected = seal_file(first, tmp_path / "sealed", limits).candidate
    assert read_dist(second.parent, commit, limits).holds_a_build_of(rejected, commit) == is_the_same


def test_the_statement_names_a_rejected_case_that_left_the_config(gate, release):
    spoil("out")
    config = yaml.safe_load(Path("acceptance.yml").read_text())
    del config["cases"]["offload"]
    Path("acceptance.yml").write_text(yaml.safe_dump(config))
    result = gate(options=["--statement", "statement.json"])
    assert (result.code, "Case offload rejected these files" in result.text) == (0, True)
    predicate = read("statement.json")["predicate"]
    assert (predicate["result"], predicate["warnedTests"]) == ("WARNED", ["offload/grad.replay"])
    assert [case["name"] for case in predicate["droppedCases"]] == ["offload"]


def test_respelling_a_case_keeps_its_evidence_and_its_rejection(gate, release):
    config = yaml.safe_load(Path("acceptance.yml").read_text())
    lines = config["environment"]["requirements"]
    config["environment"]["requirements"] = [line.replace("==", " == ").upper() for line in reversed(lines)]
    config["environment"]["python"] = next(iter(read("out/run.json")["environments"].values()))["python"]
    Path("acceptance.yml").write_text(yaml.safe_dump(config))
    configure(release, trains="adapter", offers=config["cases"]["offload"]["offers"][::-1])
    result = gate()
    assert result.code == 0, result.text
    spoil("out")
    assert_refused(gate(), "FAILED grad.replay")
