"""Scripted GPUs, for a machine that has none."""

import subprocess
from collections.abc import Iterable
from pathlib import Path

import yaml

from acceptance.storage import write_atomically

WORKING = {"pass-env": ["PYTHONPATH"]}
"""For the environment of a run that has the variables of `that_work`."""
_CONTROL_ON_THE_CPU = """import sys

if sys.argv[0].endswith("/control.py"):
    sys.argv[1] = "cpu"
"""


class ScriptedGpus:
    """Under `variables`, NVML shows one GPU for each state; nvml.c lists the states."""

    def __init__(
        self, folder: Path, states: Iterable[str], *, old_driver: bool = False, **limits: object
    ) -> None:
        self.folder = folder / "gpus"
        self.set(states)
        self.limit(**limits)
        library = self.folder / "libnvidia-ml.so.1"
        options = ["-shared", "-fPIC", *["-DOLD_DRIVER"] * old_driver]
        subprocess.run(["cc", *options, "-o", library, Path(__file__).with_suffix(".c")], check=True)
        if old_driver:
            (self.folder / "libcuda.so.1").symlink_to(library.name)
        self.variables = {
            "LD_LIBRARY_PATH": str(self.folder),
            "STAND_IN_GPUS": str(self.folder / "states"),
            "TRAIN_ACCEPTANCE_LOCKS": str(self.folder / "locks"),
            "TRAIN_ACCEPTANCE_HOST": str(self.folder / "host.yml"),
        }

    def that_work(self) -> dict[str, str]:
        """Returns variables under which the control with torch alone passes, since the CPU stands in."""
        write_atomically(self.folder / "python/sitecustomize.py", _CONTROL_ON_THE_CPU)
        return self.variables | {"PYTHONPATH": str(self.folder / "python")}

    def set(self, states: Iterable[str]) -> None:
        write_atomically(self.folder / "states", "".join(f"{state}\n" for state in states))

    def limit(self, **limits: object) -> None:
        write_atomically(self.folder / "host.yml", yaml.safe_dump({"gpus": {"settle": 0} | limits}))
