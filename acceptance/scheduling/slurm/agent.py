"""Runs on each node of an allocation, with the environment's Python. See `packing.py` for what it can import.

Usage: agent.pyz describe | list FOLDER | run ORDER SECONDS
"""

import json
import os
import shutil
import signal
import socket
import sys
from pathlib import Path
from typing import Any

from acceptance.probe.job import NODE, replace_file
from acceptance.probe.late_files import await_files, list_files
from acceptance.scheduling.host_faults import SHARED_MEMORY, oom_kills
from acceptance.scheduling.inheriting import FABRIC, inherit
from acceptance.scheduling.keeper import Keeper

STOP = signal.SIGURG
"""The controller's way to end a step. Other processes ignore it, and SIGTERM is then someone else's."""
_GRACE_SECONDS = 2.5
# A cluster's prolog sets these for the node that it runs on.
_OF_THE_NODE = ("TMPDIR", *FABRIC)


class NodeError(Exception):
    """The node cannot start the command."""


def report_file(folder: Path, number: int) -> Path:
    return folder / f"node-{number}.exit"


def _number() -> int:
    return int(os.environ["SLURM_NODEID"])


def _gpus() -> list[dict[str, Any]]:
    """Slurm counts them as NVML does, and names MIG instances by their UUIDs."""
    import pynvml

    found = []
    for entry in filter(None, os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")):
        pynvml.nvmlInit()
        if entry.isdigit():
            handle = pynvml.nvmlDeviceGetHandleByIndex(int(entry))
        else:
            handle = pynvml.nvmlDeviceGetHandleByUUID(entry)
        try:
            memory = pynvml.nvmlDeviceGetMemoryInfo(handle).total
        except pynvml.NVMLError_NotSupported:  # It shares the host's.
            memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        name = pynvml.nvmlDeviceGetName(handle)
        found.append({"uuid": pynvml.nvmlDeviceGetUUID(handle), "name": name, "memory": memory})
    return found


def _describe() -> None:
    """A line for each GPU, since srun may mix longer ones."""
    node: dict[str, Any] = {"number": _number(), "name": os.environ["SLURMD_NODENAME"]}
    node["shared_memory"] = shutil.disk_usage(SHARED_MEMORY).free
    try:
        for gpu in _gpus():
            print(json.dumps({"number": _number(), "gpu": gpu}), flush=True)
    except Exception as error:
        node["gpu_error"] = str(error)
    print(json.dumps(node), flush=True)


def _list(folder: str) -> None:
    for path, state in list_files(folder).items():
        print(json.dumps({"path": path, "state": state}), flush=True)


def _ensure_seen(listing: dict[str, Any], seconds: float) -> None:
    if lacking := await_files(listing, seconds):
        raise NodeError(f"did not see {lacking[0]} within {seconds:g} s")


def _read(path: Path, seconds: float) -> Any:
    _ensure_seen({str(path): (0, 0)}, seconds)
    return json.loads(path.read_bytes())


def _rendezvous(order: dict[str, Any], folder: Path, seconds: float) -> dict[str, str]:
    """Only the first node can tell which of its ports is free. torchrun takes its defaults from PET_*."""
    if _number() == 0:
        with socket.socket() as trial:
            trial.bind(("", 0))
            replace_file(folder / "port", str(trial.getsockname()[1]).encode())
    plain = {
        "NNODES": str(order["nodes"]),
        "NODE_RANK": str(_number()),
        "MASTER_ADDR": order["address"],
        "MASTER_PORT": str(_read(folder / "port", seconds)),
    }
    return plain | {f"PET_{name}": value for name, value in plain.items()}


def _variables(order: dict[str, Any]) -> dict[str, str]:
    """Slurm's own are withheld: libraries would take each node's one task for one rank."""
    own = inherit(_OF_THE_NODE)
    variables: dict[str, str] = own | order["variables"] | {NODE: os.environ["SLURMD_NODENAME"]}
    if order["has_gpus"]:
        variables["CUDA_VISIBLE_DEVICES"] = os.environ["CUDA_VISIBLE_DEVICES"]
        variables["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    if order["nodes"] > 1:  # Caches rely on file locks, which need not reach across machines.
        home = Path(variables["HOME"], f"node-{_number()}")
        home.mkdir(exist_ok=True)
        variables |= {"HOME": str(home), "TORCHINDUCTOR_CACHE_DIR": str(home / "inductor")}
    return variables


def _carry_out(path: Path, seconds: float) -> dict[str, Any]:
    ours, theirs = socket.socketpair()
    signal.signal(STOP, lambda *_: ours.send(b"."))
    order = _read(path, seconds)
    _ensure_seen(order["files"], seconds)
    shared = _rendezvous(order, path.parent, seconds) if order["nodes"] > 1 else {}
    words = [shared.get(word[1:], word) if word.startswith("$") else word for word in order["words"]]
    variables = _variables(order) | shared
    os.chdir(order["cwd"])
    os.environ.clear()
    os.environ.update(variables)
    earlier_kills = oom_kills()
    keeper = Keeper(theirs.fileno(), words, adopt=True)
    was_stopped = not keeper.watch()
    keeper.end(_GRACE_SECONDS)
    return {
        "code": int(ours.recv(16)),
        "stopped": was_stopped,
        "signalled": keeper.asked_to_end,
        "oom_kills": oom_kills() - earlier_kills,
    }


def _run(order: str, seconds: str) -> None:
    path = Path(order)
    target = report_file(path.parent, _number())
    try:
        report = _carry_out(path, float(seconds))
    except (NodeError, OSError) as error:
        report = {"code": 1, "problem": str(error)}
    replace_file(target, json.dumps(report).encode())


def main() -> None:
    command, *words = sys.argv[1:]
    if command == "describe":
        _describe()
    elif command == "list":
        _list(*words)
    else:
        _run(*words)
