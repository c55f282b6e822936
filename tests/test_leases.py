"""Real processes, real locks and the real nvidia-ml-py, on scripted GPUs."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from benchmarks.stacks import cases
from benchmarks.stacks.nvml import ScriptedGpus
from tests.conftest import eventually

ME = os.getpid()


class Holder:
    def __init__(self, machine, name, patience, command, variables, want):
        self._log = machine.folder / f"{name}.log"
        words = [
            sys.executable,
            "-u",
            "-m",
            "tests.lease_holder",
            name,
            json.dumps(want),
            str(patience),
            *command,
        ]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                words,
                cwd=Path(__file__).parents[1],
                env=os.environ | machine.variables | variables,
                stdin=subprocess.PIPE,
                stdout=log,
            )

    @property
    def last(self):
        return "".join(self._log.read_text().splitlines()[-1:])

    def says(self, text):
        eventually(lambda: text in self.last or self.process.poll() is not None, 60)
        assert text in self.last
        return self

    def still_says(self, text):
        """After several more looks."""
        self.says(text)
        seen = self._log.read_text().count("\n")
        eventually(lambda: self._log.read_text().count("\n") > seen + 3 or text not in self.last)
        assert text in self.last

    def release(self):
        self.process.communicate()


class Machine(ScriptedGpus):
    def __init__(self, folder):
        super().__init__(folder, "i")
        self.holders = []

    def ask(self, name, gpus=1, *, patience=600, command=(), variables=None, **want):
        self.holders.append(Holder(self, name, patience, command, variables or {}, {"gpus": gpus} | want))
        return self.holders[-1]

    def command(self, *words, **variables):
        return cases.command(self.folder, *words, variables=self.variables | variables)

    def state(self, **variables):
        return json.loads(self.command("gpus", "--json", **variables).stdout)


@pytest.fixture
def machine(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        yield (machine := Machine(Path(folder)))
        for holder in machine.holders:
            holder.process.kill()
            holder.process.wait()
            holder.process.stdin.close()


def test_only_a_gpu_that_is_known_to_be_idle_is_free(machine):
    machine.set(["i", f"i {ME}", *"mltxhug"])
    expected = [
        ("free", "None"),
        ("busy", f"(pid {ME})"),
        ("busy", "40.0 GiB in use, by no listed process"),
        ("busy", "90% load"),
        ("busy", "a query failed"),
        ("unusable", "it is lost"),
        ("unusable", "it is lost"),
        ("unusable", "as with unified memory; to do without it, add memory to gpus.ignore"),
        *[("unusable", "as under MIG; to do without it, add load to gpus.ignore")] * 2,
    ]
    for gpu, (state, reason) in zip(machine.state()["gpus"], expected, strict=True):
        assert (gpu["state"], reason in str(gpu["reason"])) == (state, True), gpu


def test_the_operator_sets_the_limits(machine):
    machine.set("mlugx")
    machine.limit(**{"max-used-memory": "41GiB", "max-load": 95})
    assert [gpu["state"] for gpu in machine.state()["gpus"]] == ["free"] * 2 + ["unusable"] * 4
    machine.limit(ignore=["memory", "load"])
    assert [gpu["state"] for gpu in machine.state()["gpus"]] == ["free"] * 5 + ["unusable"]
    machine.set("g")
    machine.ask("one").says("leased 0-1")
    machine.ask("two", 2).says("MIG instances serve cases of one rank only")
    machine.limit(max_load=5)
    assert "Did you mean 'max-load'?" in machine.command("gpus").stdout


@pytest.mark.parametrize(
    ("visible", "indices"),
    [("2,GPU-stand-in-0", [2, 0]), ("", []), ("1,7,2", [1]), ("GPU-stand", []), ("-1", []), ("1, 1", [1])],
)
def test_cuda_visible_devices_is_read_as_cuda_reads_it(machine, visible, indices):
    machine.set("iii")
    assert [gpu["index"] for gpu in machine.state(CUDA_VISIBLE_DEVICES=visible)["gpus"]] == indices


def test_busy_then_free(machine):
    machine.set([f"i {ME}", "m", "t", "x"])
    waiter = machine.ask("a")
    waiter.still_says(f"(pid {ME}); GPU 1: 40.0 GiB in use, by no listed process; GPU 2: a query failed")
    machine.set([f"i {ME}", "i", "t", "x"])
    waiter.says("leased 1")


def test_a_gpu_must_settle_unless_a_job_of_ours_hands_it_over(machine):
    first = machine.ask("first").says("leased 0")
    machine.limit(settle="1h")
    second = machine.ask("second").says("leased to first of")
    machine.set("l")
    first.release()
    second.says("leased 0")
    third = machine.ask("third").says("leased to second of")
    machine.set([f"i {ME}"])
    second.release()
    third.says("used by")
    machine.set("i")
    third.still_says("idle, and settling")


def test_a_large_case_is_not_starved_and_takes_all_or_nothing(machine):
    machine.set("iii")
    first = machine.ask("first").says("leased 0")
    large = machine.ask("large", 3).says("GPU 0: leased to first of")
    small = machine.ask("small")
    small.still_says("is ahead in the queue")
    state = machine.state()
    assert [gpu["state"] for gpu in state["gpus"]] == ["leased", "free", "free"]
    assert [waiter["case"] for waiter in state["queue"]] == ["large", "small"]
    assert "1. 3 GPU(s): large of" in machine.command("gpus").stdout
    first.release()
    large.says("leased 0 1 2")
    small.says("leased to large of")
    large.release()
    small.says("leased 0")


def test_a_waiter_holds_up_only_the_gpus_that_it_could_use(machine):
    machine.set("sm")
    machine.ask("big", gpu_memory=2**35).says("GPU 1: 40.0 GiB")
    machine.ask("small").says("leased 0")


@pytest.mark.parametrize("ending", ["terminate", "kill"])
def test_a_cancelled_waiter_leaves_the_queue(machine, ending):
    machine.set("ii")
    machine.ask("first").says("leased 0")  # Behind a stranger, the large one would soon lend the idle GPU.
    large = machine.ask("large", 2).says("waiting")
    small = machine.ask("small").says("ahead in the queue")
    getattr(large.process, ending)()
    small.says("leased 1")
    eventually(lambda: not list(machine.folder.glob("locks/queue-*")))


def test_a_killed_holder_frees_its_lease_only_once_its_job_is_gone(machine):
    ready = machine.folder / "ready"
    job = [
        sys.executable,
        "-c",
        f"import signal; signal.signal(15, signal.SIG_IGN); open({str(ready)!r}, 'w'); signal.pause()",
    ]
    holder = machine.ask("doomed", command=job).says("leased 0")
    eventually(ready.exists)
    waiter = machine.ask("next").says("leased to doomed")
    keeper, rank = psutil.Process(holder.process.pid).children(recursive=True)
    try:
        keeper.kill()
        holder.process.kill()
        holder.process.wait()
        waiter.still_says("leased to doomed")
    finally:
        rank.kill()
    waiter.says("leased 0")


def test_an_exclusive_case_holds_every_gpu(machine):
    machine.set("six")
    machine.ask("alone", exclusive=True, gpu_memory=2**35).says("leased 1")
    assert [gpu["state"] for gpu in machine.state()["gpus"]] == ["leased", "leased", "unusable"]


def test_host_memory_that_a_holder_asked_for_is_not_given_twice(machine):
    machine.set("ii")
    share = psutil.virtual_memory().total // 8
    first = machine.ask("first", host_memory=share).says("leased 0")
    note = machine.folder / "locks/GPU-stand-in-0.json"
    note.write_text(json.dumps(json.loads(note.read_text()) | {"host_memory": share * 8, "later": "key"}))
    second = machine.ask("second", host_memory=share)
    second.still_says("of host memory are not free")
    first.release()
    second.says("leased")


@pytest.mark.parametrize(
    ("states", "want", "message"),
    [
        ("ii", {"gpus": 3}, "needs 3 GPU(s). 2 are visible"),
        ("ix", {"gpus": 2}, "GPU 1: it is lost"),
        ("s", {"gpu_memory": 2**35}, "GPU 0: it has 16.0 GiB"),
        ("m", {"patience": 0.2}, "did not come free within 0.2 s: GPU 0: 40.0 GiB in use"),
    ],
)
def test_a_wait_that_cannot_end_well_is_an_error(machine, states, want, message):
    machine.set(states)
    assert message in machine.ask("a", **want).says("error:").last


def test_an_unwritable_lock_folder_is_an_error(machine):
    (machine.folder / "locks").write_text("")
    machine.ask("a").says("cannot be used: Not a directory")


@pytest.mark.skipif(os.geteuid() != 0, reason="Only root can start processes as two other users.")
def test_users_with_a_strict_umask_share_the_locks(machine):
    machine.folder.chmod(0o1777)
    first = machine.ask("first", variables={"BECOME_USER": "61001"}).says("leased 0")
    second = machine.ask("second", variables={"BECOME_USER": "61002"}).says("leased to first of 61001")
    first.release()
    second.says("leased 0")
    (machine.folder / "locks").chmod(0o755)
    machine.ask("third", variables={"BECOME_USER": "61003"}).says("cannot be used: Permission denied")
