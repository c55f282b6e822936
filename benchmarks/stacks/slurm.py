"""A real Slurm with two nodes on this machine's loopback. Each has a file in the place of a GPU."""

import getpass
import os
import shlex
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from acceptance.scheduling.launchers import free_port

NODES = ("n1", "n2")
_PATH = os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin"])
_STARTING_SECONDS = 60


def _settings(folder: Path) -> str:
    host = socket.gethostname().partition(".")[0]
    values = {
        "ClusterName": "gate",
        "SlurmctldHost": f"{host}(127.0.0.1)",
        "SlurmctldPort": free_port(),
        "SlurmUser": getpass.getuser(),
        "SlurmdUser": getpass.getuser(),
        "AuthInfo": f"socket={folder}/munge.socket",
        "StateSaveLocation": folder / "state",
        "SlurmdSpoolDir": folder / "%n",
        "SlurmctldPidFile": folder / "controller.pid",
        "SlurmdPidFile": folder / "%n.pid",
        "ProctrackType": "proctrack/linuxproc",
        "TaskPlugin": "task/none",
        "SelectType": "select/cons_tres",
        "SchedulerParameters": "batch_sched_delay=0,sched_interval=1",
        "PreemptType": "preempt/partition_prio",
        "PreemptMode": "CANCEL",
        "SlurmdParameters": "config_overrides",
        "GresTypes": "gpu",
        "ReturnToService": 2,
        "KillWait": 3,
    }
    lines = [f"{key}={value}" for key, value in values.items()]
    for name in NODES:
        place = f"NodeHostname={host} NodeAddr=127.0.0.1 Port={free_port()}"
        lines.append(f"NodeName={name} {place} CPUs=2 RealMemory=8000 Gres=gpu:1")
    lines.append("PartitionName=usual Nodes=ALL Default=YES PriorityTier=1 DefMemPerCPU=100")
    lines.append("PartitionName=urgent Nodes=ALL PriorityTier=2 DefMemPerCPU=100")
    return "\n".join([*lines, ""])


def _await(condition: Callable[[], object], logs: Path) -> None:
    deadline = time.monotonic() + _STARTING_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("\n".join(path.read_text()[-2000:] for path in logs.glob("*.log")))
        time.sleep(0.1)


class Cluster:
    """Commands find it through `variables`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.variables = {"SLURM_CONF": str(folder / "slurm.conf"), "GLOO_SOCKET_IFNAME": "lo"}
        self.daemons: dict[str, subprocess.Popen[bytes]] = {}

    def __call__(self, *words: str) -> str:
        own = os.environ | self.variables
        return subprocess.run(
            words, env=own, cwd=self.folder, capture_output=True, text=True, check=False
        ).stdout

    def jobs(self) -> list[str]:
        return self("squeue", "--noheader", "--format=%i").split()

    def _start(self, name: str, program: str, *words: str) -> None:
        with (self.folder / f"{name}.log").open("ab") as log:
            self.daemons[name] = subprocess.Popen(
                [shutil.which(program, path=_PATH) or program, *words],
                env=os.environ | self.variables,
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def start_node(self, name: str) -> None:
        self._start(name, "slurmd", "-D", "-N", name)

    def await_idle(self) -> None:
        _await(lambda: self("sinfo", "--noheader", "--format=%t").split() == ["idle"], self.folder)

    def start(self) -> None:
        folder = self.folder
        (folder / "slurm.conf").write_text(_settings(folder))
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        files = zip(NODES, ("/dev/null", "/dev/zero"), strict=True)
        (folder / "gres.conf").write_text(
            "".join(f"NodeName={n} Name=gpu File={file}\n" for n, file in files)
        )
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        for name in ("state", *NODES):
            (folder / name).mkdir()
        places = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        options = [f"--{option}={folder}/munge.{suffix}" for option, suffix in places.items()]
        self._start("munge", "munged", "--foreground", "--force", *options)
        _await((folder / "munge.socket").exists, folder)
        self._start("controller", "slurmctld", "-D")
        for name in NODES:
            self.start_node(name)
        self.await_idle()

    def stop(self) -> None:
        if jobs := self.jobs():
            self("scancel", *jobs)
            deadline = time.monotonic() + 10
            while self.jobs() and time.monotonic() < deadline:
                time.sleep(0.1)
        for daemon in self.daemons.values():
            daemon.kill()
            daemon.wait()


@contextmanager
def two_nodes() -> Iterator[Cluster]:
    with tempfile.TemporaryDirectory() as folder:  # The paths of sockets must be short.
        cluster = Cluster(Path(folder))
        try:
            cluster.start()
            yield cluster
        finally:
            cluster.stop()


def on_every_node(folder: Path, variables: Mapping[str, str]) -> dict[str, str]:
    """Returns a PATH under which each step has these, as it would from a cluster's prolog."""
    srun = folder / "bin/srun"
    srun.parent.mkdir()
    words = ["env", *(f"{name}={value}" for name, value in variables.items()), str(shutil.which("srun"))]
    srun.write_text(f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n')
    srun.chmod(0o755)
    return {"PATH": os.pathsep.join([str(srun.parent), os.environ["PATH"]])}


def showing_files_late(folder: Path, seconds: float) -> dict[str, str]:
    """Returns variables for the run. A case needs the same LD_PRELOAD under `env`."""
    library, notes = folder / "late_files.so", folder / "notes"
    notes.mkdir()
    options = ["-shared", "-fPIC", f'-DNOTES="{notes}"', f"-DLATE_SECONDS={seconds}"]
    subprocess.run(["cc", *options, "-o", library, Path(__file__).with_name("late_files.c")], check=True)
    preload = {"LD_PRELOAD": str(library)}
    return preload | on_every_node(folder, preload)
