"""The commands that start a case's ranks."""

import json
import socket
from pathlib import Path
from typing import Any, Protocol

import yaml

# What a console script does, except that the cycle collector is kept from scanning torch. That saves a
# second on each launch.
_MAIN = (
    "import gc, importlib, sys; gc.disable(); sys.argv.pop(0); "
    "module = importlib.import_module(sys.argv[0]); gc.freeze(); gc.enable(); module.main()"
)
_FILE_KEY, _BY_TORCHRUN = "deepspeed_config_file", {"deepspeed_multinode_launcher": "standard"}


class Launcher(Protocol):
    def command(self, python: Path, ranks: int, folder: Path) -> list[str]:
        """What goes before the script and its arguments. `folder` may be written to."""


def _of_the_node(number: str, address: str, port: str) -> list[str]:
    """Each node's agent fills in the values."""
    return [number, "$NODE_RANK", address, "$MASTER_ADDR", port, "$MASTER_PORT"]


class Direct:
    def command(self, python: Path, ranks: int, folder: Path) -> list[str]:
        return [str(python)]


class Torchrun:
    def __init__(self, nodes: int = 1) -> None:
        self._nodes = nodes

    def command(self, python: Path, ranks: int, folder: Path) -> list[str]:
        options = ["--standalone", f"--nproc-per-node={ranks}", "--local-addr=127.0.0.1"]
        if self._nodes > 1:
            options = [f"--nnodes={self._nodes}", f"--nproc-per-node={ranks // self._nodes}"]
            options += _of_the_node("--node-rank", "--master-addr", "--master-port")
        return [
            str(python),
            "-c",
            _MAIN,
            "torch.distributed.run",
            *options,
            f"--log-dir={folder / 'torchrun'}",
        ]


def torchrun_variables(rank: int, ranks: int) -> dict[str, str]:
    """What it tells a rank, but for the port. With no agent, rank 0 holds the store."""
    return {
        **dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(ranks)),
        **dict.fromkeys(("GROUP_RANK", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS"), "0"),
        "GROUP_WORLD_SIZE": "1",
        "ROLE_NAME": "default",
        "MASTER_ADDR": "127.0.0.1",
        "TORCHELASTIC_RUN_ID": "none",
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
    }


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


class Accelerate:
    def __init__(self, settings: dict[str, Any], nodes: int = 1) -> None:
        self._settings = settings
        self._nodes = nodes

    def command(self, python: Path, ranks: int, folder: Path) -> list[str]:
        settings: dict[str, Any] = {
            "compute_environment": "LOCAL_MACHINE",
            "distributed_type": "NO",
        } | self._settings
        # The case and its lease decide where ranks run, whatever machine the file was written on.
        settings |= {"num_processes": ranks, "num_machines": self._nodes, "machine_rank": 0, "gpu_ids": "all"}
        settings |= {"main_process_ip": "127.0.0.1", "main_process_port": free_port(), "use_cpu": False}
        if self._nodes > 1:
            settings |= {"rdzv_backend": "static", "same_network": True}
        if settings["distributed_type"] == "DEEPSPEED":
            own = settings["deepspeed_config"] = settings["deepspeed_config"] | _BY_TORCHRUN
            if content := own.get(_FILE_KEY):
                own[_FILE_KEY] = str(folder / "deepspeed.json")
                Path(own[_FILE_KEY]).write_text(json.dumps(content), encoding="utf-8")
        elif settings["distributed_type"] != "FSDP":
            # MULTI_CPU starts one process unless MPI is there. MULTI_GPU only means torch's own launcher.
            settings["distributed_type"] = "MULTI_GPU"
        path = folder / "accelerate.yaml"
        path.write_text(yaml.safe_dump(settings), encoding="utf-8")
        options = [f"--config_file={path}"]
        if self._nodes > 1:
            options += _of_the_node("--machine_rank", "--main_process_ip", "--main_process_port")
        return [str(python), "-c", _MAIN, "accelerate.commands.launch", *options]
