"""What is not the wheel's fault is inconclusive, and a later good run opens the gate."""

import json
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from acceptance.checks.judge import judge_run
from acceptance.scheduling.host_faults import gpu_fault, host_lack
from acceptance.storage import read_evidence
from benchmarks.troubles import GOOD, ON_GPUS, TROUBLES
from tests.conftest import edit, read

TRAIN = Path("bad/cases/a/train")


@pytest.fixture
def gate(cli, recorded, tmp_path):
    """The test's folder holds a good run in out/, with its config and its wheel."""
    shutil.copytree(recorded / "troubles" / GOOD, tmp_path, dirs_exist_ok=True)
    return lambda *folders: cli("gate", "--evidence", *folders, "--dist", "dist", "--offline")


def restamp(source, target, **stamps):
    shutil.copytree(source, target)
    for path in Path(target).rglob("*.json"):
        edit(path, lambda facts: facts.update({key: stamps[key] for key in stamps.keys() & facts.keys()}))


def earlier_run():
    restamp("out", "bad", run_id="0" * 16, started="2020-01-01T00:00:00Z")


def assert_inconclusive(result, *words):
    assert result.code == 3, result.text
    assert [word for word in words if word not in " ".join(result.text.split())] == []


def assert_may_hold_a_rejection(gate, *words):
    assert_inconclusive(gate("bad"), *words)
    assert_inconclusive(gate("bad", "out"), "may hold a rejection", *words)


def assert_superseded(gate, *words):
    assert_inconclusive(gate("bad"), *words)
    assert gate("bad", "out").code == gate("out", "bad").code == 0


@pytest.mark.parametrize("name", TROUBLES)
def test_a_trouble_of_the_host_or_the_probe(gate, recorded, name):
    troubled = recorded / "troubles" / name / "out"
    if name in ON_GPUS:
        # No run on scripted GPUs can be good, so its launch takes the place of one on the CPU.
        earlier_run()
        shutil.rmtree("bad/cases/a")
        identity = read("bad/run.json")["cases"][0]["identity"]
        restamp(troubled / "cases/a", "bad/cases/a", run_id="0" * 16, identity=identity)
    else:
        shutil.copytree(troubled, "bad")
    assert_superseded(gate, *TROUBLES[name])


@pytest.mark.parametrize("name", [name for name in TROUBLES if name.startswith("probe-")])
def test_the_other_rank_is_not_left_waiting_for_a_probe_that_failed(recorded, name):
    assert read(recorded / "troubles" / name / "out/cases/a/train/launch.json")["ending"] == "exited"


def cut(path):
    path.write_bytes(path.read_bytes()[:300])


def from_a_newer_release(path):
    edit(path, lambda facts: facts.update(format=99, more=1))


FILES = ["train/rank-1.json", "train/launch.json", "layers/rank-0.json"]


@pytest.mark.parametrize("file", FILES)
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (Path.unlink, "is missing"),
        (cut, "breaks its contract"),
        (from_a_newer_release, "upgrade train-acceptance"),
    ],
    ids=["missing", "cut", "newer"],
)
def test_a_file_that_cannot_be_read(gate, file, damage, cause):
    earlier_run()
    damage(TRAIN.parent / file)
    assert_may_hold_a_rejection(gate, Path(file).name, cause, "again")


@pytest.mark.parametrize(
    ("damage", "cause"), [(cut, "breaks its contract"), (from_a_newer_release, "upgrade")]
)
def test_a_run_that_cannot_be_read(gate, damage, cause):
    earlier_run()
    damage(Path("bad/run.json"))
    assert_may_hold_a_rejection(gate, "run.json", cause)


def test_a_rank_file_with_no_steps(gate):
    earlier_run()
    edit(TRAIN / "rank-0.json", lambda facts: facts.update(steps=[]))
    assert_may_hold_a_rejection(gate, "rank-0.json")


def test_losing_a_file_does_not_lift_a_rejection_that_another_shows(gate):
    earlier_run()
    edit(TRAIN / "launch.json", lambda launch: launch["ranks"][1].update(exit_code=1))
    (TRAIN / "rank-1.json").unlink()
    assert gate("bad", "out").code == 1


@pytest.mark.parametrize("fault", ["hangs-after-training", "rank-exits-early-with-0"])
def test_a_hang_and_an_early_exit_are_rejections(recorded, fault):
    assert {case.status for case in judge_run(read_evidence(recorded / "faults" / fault / "out")).cases} == {
        "rejected"
    }


def test_a_timeout_after_a_long_silence_is_a_hang(gate, recorded):
    shutil.copytree(recorded / "troubles/slow-host/out", "bad")

    def hang(launch):
        launch["quiet"] = 0.8 * launch["timeout"]
        for rank in launch["ranks"]:
            rank.pop("probe", None)

    edit(TRAIN / "launch.json", hang)
    assert gate("bad", "out").code == 1


@pytest.mark.parametrize(
    "output",
    [
        "RuntimeError: CUDA error: an illegal memory access was encountered",
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB",
        "triton.runtime.errors.OutOfResources: out of resource: shared memory, Required: 131072",
        "triton.compiler.errors.CompilationError: at 12:4",
    ],
)
def test_a_wheels_own_failure_is_not_excused(output):
    assert (host_lack(output), gpu_fault(output, "470.256.02", 13, unused=False)) == (None, None)


def test_a_job_that_takes_the_cpu_is_excused_by_an_old_driver_alone():
    assert "needs driver 580" in gpu_fault("", "570.86.10", 13, unused=True)
    assert gpu_fault("", "570.86.10", 12, unused=True) is gpu_fault("", "580.65.06", 13, unused=True) is None


def places(value, path=()):
    keys = value if isinstance(value, dict) else range(min(len(value), 2)) if isinstance(value, list) else ()
    for key in keys:
        yield (*path, key)
        yield from places(value[key], (*path, key))


ODD = [None, [], {}, "", "x", 0, -1, 10**400, 1e308, "NaN", "Infinity", True]


@settings(max_examples=100, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data())
def test_no_damage_gives_a_traceback(cli, release, data):
    path = data.draw(
        st.sampled_from([release / "out/run.json", *sorted(release.glob("out/cases/offload/*/*.json"))])
    )
    whole = path.read_text()
    owner = facts = json.loads(whole)
    *parents, key = data.draw(st.sampled_from(list(places(facts))))
    for parent in parents:
        owner = owner[parent]
    owner[key] = data.draw(st.sampled_from(ODD))
    path.write_text(json.dumps(facts))
    try:
        assert cli("gate", "--evidence", "out", "--dist", "dist", "--offline").code in (0, 1, 3)
        assert cli("report", "--evidence", "out", "--html", "report.html").code in (0, 1, 3)
    finally:
        path.write_text(whole)
