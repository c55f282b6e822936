"""The healthy stack in an ordinary environment, for training with no gate and no probe."""

import os
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from acceptance.contracts.config import Environment
from acceptance.environment.variables import cpu_variables, job_variables
from benchmarks.stacks.wheels import TRAINER_STACK, installer


class BareStack:
    def __init__(self, folder: Path, requirements: Sequence[str] = TRAINER_STACK) -> None:
        uv = installer(folder)
        self._folder, self.python = folder, uv.create(folder / "venv")
        uv.install(self.python, uv.resolve(requirements))

    def run(self, *words: str | Path, ranks: int = 0, variables: Mapping[str, str] | None = None) -> str:
        """Runs Python, under torchrun if `ranks` is given, with the variables that a CPU job gets."""
        launcher = (
            ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"] if ranks else []
        )
        own = (
            cpu_variables(ranks or 1, tiny=False)
            | {"CUDA_VISIBLE_DEVICES": ""}
            | job_variables(Environment(), self._folder / "venv", self._folder)
        )
        result = subprocess.run(
            [self.python, *launcher, *map(os.fspath, words)],
            env=own | dict(variables or {}),
            capture_output=True,
            text=True,
            check=False,
        )
        if result.returncode:
            raise RuntimeError(result.stdout[-12000:] + result.stderr[-4000:])
        return result.stdout
