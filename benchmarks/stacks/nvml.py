"""Scripted GPUs, for a machine that has none."""

import subprocess
from pathlib import Path


def stand_in_gpus(folder: Path, states: str) -> dict[str, str]:
    """The variables under which NVML shows one GPU for each letter of `states`; see nvml.c."""
    source, library = Path(__file__).with_suffix(".c"), folder / "libnvidia-ml.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    return {
        "LD_LIBRARY_PATH": str(folder),
        "STAND_IN_GPUS": states,
        "TRAIN_ACCEPTANCE_LOCKS": str(folder / "locks"),
    }
