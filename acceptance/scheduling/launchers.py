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
_FILE_KEY, _ONE_HOST = "deepspeed_config_file", {"deepspeed_multinode_launcher": "standard"}


class Launcher(Protocol):
    def command(self, python: Path, ranks: int, folder: Path) -> list[str]:
        """What goes before the script and its arguments. `folder` may be written to."""


class Direct:
    def command(self, python: Path, ranks: int, folder: Path) -> list[str]:
        return [str(python)]


class Torchrun:
    def command(self, python: Path, ranks: int, folder: Path) -> list[str]:
        options = ["--standalone", f"--nproc-per-node={ranks}", "--local-addr=127.0.0.1"]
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
    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings

    def command(self, python: Path, ranks: int, folder: Path) -> list[str]:
        settings: dict[str, Any] = {
            "compute_environment": "LOCAL_MACHINE",
            "distributed_type": "NO",
        } | self._settings
        # The case and its lease decide where ranks run, whatever machine the file was written on.
        settings |= {"num_processes": ranks, "num_machines": 1, "machine_rank": 0, "gpu_ids": "all"}
        settings |= {"main_process_ip": "127.0.0.1", "main_process_port": free_port(), "use_cpu": False}
        if settings["distributed_type"] == "DEEPSPEED":
            own = settings["deepspeed_config"] = settings["deepspeed_config"] | _ONE_HOST
            if content := own.get(_FILE_KEY):
                own[_FILE_KEY] = str(folder / "deepspeed.json")
                Path(own[_FILE_KEY]).write_text(json.dumps(content), encoding="utf-8")
        elif settings["distributed_type"] != "FSDP":
            # MULTI_CPU starts one process unless MPI is there. MULTI_GPU only means torch's own launcher.
            settings["distributed_type"] = "MULTI_GPU"
        path = folder / "accelerate.yaml"
        path.write_text(yaml.safe_dump(settings), encoding="utf-8")
        return [str(python), "-c", _MAIN, "accelerate.commands.launch", f"--config_file={path}"]
