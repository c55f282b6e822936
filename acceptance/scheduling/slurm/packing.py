"""Puts the agent in one file on shared storage. The tool itself may be on the login node alone."""

import zipfile
from pathlib import Path

import pynvml

_ROOT = Path(__file__).parents[3]
_MODULES = (
    "acceptance/probe/job.py",
    "acceptance/probe/late_files.py",
    "acceptance/scheduling/host_faults.py",
    "acceptance/scheduling/inheriting.py",
    "acceptance/scheduling/keeper.py",
    "acceptance/scheduling/slurm/agent.py",
)


def pack_agent(folder: Path) -> Path:
    path = folder / "agent.pyz"
    with zipfile.ZipFile(path, "w", strict_timestamps=False) as archive:
        for package in {Path(module).parent for module in _MODULES} | {Path("acceptance")}:
            archive.writestr(f"{package}/__init__.py", "")
        for module in _MODULES:
            archive.write(_ROOT / module, module)
        archive.write(pynvml.__file__, "pynvml.py")
        archive.writestr("__main__.py", "from acceptance.scheduling.slurm.agent import main\n\nmain()\n")
    return path
