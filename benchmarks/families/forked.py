"""The command, with one-rank launches forked from a process that has imported the stack.

A tiny model's launch is nearly all imports, which are the same for each family.
"""

import atexit
import functools
import subprocess
import sys
import tempfile
from pathlib import Path

from acceptance.cli.main import invoke
from acceptance.contracts.config import Environment
from acceptance.environment.variables import cpu_variables, job_variables
from acceptance.scheduling.launchers import Direct, Torchrun


@functools.cache
def _asking(python: Path) -> list[str]:
    home = Path(tempfile.mkdtemp())
    words = [str(python), str(Path(__file__).with_name("preloaded.py")), str(home / "socket")]
    variables = cpu_variables(1, tiny=True) | job_variables(Environment(), python.parents[1], home)
    server = subprocess.Popen(words, env=variables | {"CUDA_VISIBLE_DEVICES": ""}, stdout=subprocess.PIPE)
    atexit.register(server.kill)
    server.stdout.readline()
    return words


if __name__ == "__main__":
    Direct.command = Torchrun.command = lambda _launcher, python, _ranks, _folder: _asking(python)
    sys.exit(invoke(sys.argv[1:]))
