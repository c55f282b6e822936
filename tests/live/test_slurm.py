"""Whole runs on a real Slurm with two nodes."""

import subprocess
from contextlib import contextmanager

import pytest

from benchmarks.faults.fault import around
from benchmarks.stacks import cases
from benchmarks.stacks.slurm import showing_files_late
from benchmarks.stacks.wheels import ACCELERATE, COMMAND, PEFT, TRAINER_STACK, plant, released
from tests.conftest import checks_of, edit, eventually, failed, read

pytestmark = [pytest.mark.live, pytest.mark.xdist_group("slurm")]

WIDE = {"nodes": 2, "ranks": 2, "same-as": "none"}
LONG = WIDE | {"depth": "standard", "args": {"num_train_epochs": 500}}
ON_SLURM = ["--executor", "slurm"]
_WITHIN_A_NODE = around(
    "Accelerator.prepare_model",
    """
    group, _ = torch.distributed.new_subgroups(int(os.environ["LOCAL_WORLD_SIZE"]))
    plain = torch.nn.parallel.DistributedDataParallel.__init__
    torch.nn.parallel.DistributedDataParallel.__init__ = functools.partialmethod(plain, process_group=group)
    return original(*args, **kwargs)
    """,
)


def verdict_of(folder, wheel, chosen, variables=None, **environment):
    cases.write_config(folder, {"requirements": TRAINER_STACK} | environment, chosen)
    cases.run(folder, ["--wheel", wheel, *ON_SLURM], variables)
    return read(folder / "out/verdict.json")


def statuses(verdict):
    return [case["status"] for case in verdict["cases"]]


@contextmanager
def training(folder, chosen):
    cases.write_config(folder, {"requirements": TRAINER_STACK}, chosen)
    words = [*COMMAND, "run", "--wheel", released(PEFT), "--output", "out", *ON_SLURM]
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(words, cwd=folder, stdout=log, stderr=log) as run,
    ):
        try:
            eventually(
                lambda: "long: train: step" in (folder / "log").read_text() or run.poll() is not None, 400
            )
            yield run
        finally:
            run.terminate()


def test_a_case_over_two_nodes_passes_in_one_allocation(cluster, tmp_path):
    verdict = verdict_of(tmp_path, released(PEFT), {"a": WIDE})
    assert verdict["status"] == "passed", (tmp_path / "run.log").read_text()
    assert checks_of(verdict)["resume.continuity"]["status"] == "passed"
    evidence = tmp_path / "out/cases/a"
    assert [read(evidence / f"train/rank-{rank}.json")["host"] for rank in (0, 1)] == ["n1", "n2"]
    launches = [read(path) for path in evidence.glob("*/launch.json")]
    assert (len(launches), len({launch["slurm_job"] for launch in launches})) == (5, 1)
    assert cluster.jobs() == []
    edit(evidence / "train/rank-1.json", lambda facts: facts.update(host="n1"))
    judged = cases.command(tmp_path, "report", "--evidence", "out")
    assert (judged.returncode, "2 ranks ran on node n1" in judged.stdout) == (1, True)


@pytest.mark.slow
def test_other_launchers_and_shapes_pass(cluster, tmp_path):
    command = cases.with_trainer(depth="standard")
    command["script"] = ["torchrun", "--nproc-per-node={ranks}", *command["script"]]
    command["offers"] = ["model", "data", "peft", "shuffle", "chat", "ranks"]
    chosen = {
        "fsdp2": cases.FSDP2 | WIDE,
        "four": WIDE | {"ranks": 4, "depth": "standard", "accelerate": {"distributed_type": "MULTI_GPU"}},
        "command": command | WIDE,
        "one-node": WIDE | {"nodes": 1, "depth": "smoke"},
    }
    verdict = verdict_of(tmp_path, released(PEFT), chosen)
    assert verdict["status"] == "passed", (tmp_path / "run.log").read_text()


@pytest.mark.slow
def test_a_case_passes_where_files_show_late(cluster, tmp_path):
    late = showing_files_late(tmp_path, 0.3)
    verdict = verdict_of(tmp_path, released(PEFT), {"a": WIDE}, late, env={"LD_PRELOAD": late["LD_PRELOAD"]})
    assert verdict["status"] == "passed", (tmp_path / "run.log").read_text()


@pytest.mark.slow
def test_gradients_that_are_averaged_only_within_a_node_are_rejected(cluster, tmp_path):
    wheel = plant(released(ACCELERATE), {"accelerate/accelerator.py": _WITHIN_A_NODE}, tmp_path / "dist")
    standard = WIDE | {"depth": "standard"}
    verdict = verdict_of(tmp_path, wheel, {"two": standard, "one": standard | {"nodes": 1}})
    assert statuses(verdict) == ["rejected", "passed"]
    assert {"ranks.in-sync", "grad.replay"} <= failed(verdict)


@pytest.mark.slow
def test_a_crash_on_one_node_is_the_wheels_and_a_broken_network_is_not(cluster, tmp_path):
    crash = around("Accelerator.backward", "assert not RANK, 'planted'\nreturn original(*args, **kwargs)")
    wheel = plant(released(ACCELERATE), {"accelerate/accelerator.py": crash}, tmp_path / "dist")
    smoke = WIDE | {"depth": "smoke"}
    apart = smoke | {"environment": {"env": {"GLOO_SOCKET_IFNAME": "none0"}}}
    verdict = verdict_of(tmp_path, wheel, {"crash": smoke, "apart": apart})
    assert statuses(verdict) == ["rejected", "inconclusive"]
    assert "Rank 1 exited with 1" in checks_of(verdict)["job.exit"]["message"]
    assert "torch alone fails there too" in checks_of(verdict, 1)["job.exit"]["message"]


@pytest.mark.slow
def test_a_hang_on_one_node_is_rejected_with_its_stack(cluster, tmp_path):
    hang = around(
        "Accelerator.backward", "__import__('time').sleep(600 * RANK)\nreturn original(*args, **kwargs)"
    )
    wheel = plant(released(ACCELERATE), {"accelerate/accelerator.py": hang}, tmp_path / "dist")
    verdict = verdict_of(tmp_path, wheel, {"a": WIDE | {"depth": "smoke", "stall": "30s"}})
    assert verdict["status"] == "rejected"
    assert "in planted" in "".join(read(tmp_path / "out/cases/a/train/launch.json")["ranks"][1]["stack"])


@pytest.mark.slow
def test_a_cancelled_job_is_inconclusive_and_the_run_resumes(cluster, tmp_path):
    smoke = WIDE | {"depth": "smoke"}
    with training(tmp_path, {"first": smoke, "long": LONG}) as run:
        cluster("scancel", *cluster.jobs())
        assert run.wait() == 3
    verdict = read(tmp_path / "out/verdict.json")
    assert statuses(verdict) == ["passed", "inconclusive"]
    assert "was cancelled from outside the run" in checks_of(verdict, 1)["job.exit"]["message"]
    cases.write_config(tmp_path, {"requirements": TRAINER_STACK}, {"first": smoke, "long": smoke})
    assert cases.run(tmp_path, ["--wheel", released(PEFT), "--resume", *ON_SLURM]) == 0
    assert "first: train" not in (tmp_path / "run.log").read_text()


@pytest.mark.slow
def test_sigterm_leaves_the_queue_empty(cluster, tmp_path):
    with training(tmp_path, {"long": LONG}) as run:
        run.terminate()
        assert run.wait() == 143
    assert (cluster.jobs(), read(tmp_path / "out/verdict.json")["status"]) == ([], "inconclusive")


@pytest.mark.slow
def test_a_killed_slurmd_is_inconclusive(cluster, tmp_path):
    with training(tmp_path, {"long": WIDE}) as run:
        cluster.daemons["n2"].kill()
        code = run.wait()
    cluster.daemons["n2"].wait()
    cluster.start_node("n2")
    assert code == 3
    assert "did not answer" in checks_of(read(tmp_path / "out/verdict.json"))["job.exit"]["message"]
