"""benchmarks/gpu/run [--output FOLDER] [--jobs N] [--device cpu] [tests | core | healthy | faults | NAME ...]

The CUDA tests, healthy cases and faults, on one GPU and the packages of a Python that has torch,
transformers and accelerate. The default is `tests core`. Exits with 1 unless all of it came out right.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import cache
from pathlib import Path

from acceptance.contracts.fields import unknown_name
from acceptance.errors import RunnerError
from acceptance.planning.host_file import load_host
from acceptance.scheduling.leases import Applicant, Lease, lease
from acceptance.scheduling.needs import Want
from benchmarks.faults.__main__ import caught
from benchmarks.gpu.catalog import CORE, FAULTS, HEALTHY
from benchmarks.gpu.core import Core
from benchmarks.healthy.__main__ import report

_PATIENCE_SECONDS = 3600
_GROUPS = {"tests": [], "core": CORE, "healthy": [*HEALTHY], "faults": [*FAULTS]}


def _run_cases(options: argparse.Namespace, names: list[str]) -> bool:
    turn = (
        lease(Applicant("benchmarks", load_host().gpus, _PATIENCE_SECONDS), "gpu", Want(1), cache(print))
        if options.device == "cuda"
        else nullcontext(Lease())
    )
    faults = [FAULTS[name] for name in names if name in FAULTS]
    with turn as held, ThreadPoolExecutor(options.jobs) as pool:
        core = Core(options.output, options.inherit, held.gpus)
        healthy = [name for name in names if name in HEALTHY and (held.gpus or "fsdp2" not in name)]
        runs, folders = pool.map(core.healthy, healthy), pool.map(core.fault, faults)
        right = report(list(runs))
        for fault, folder in zip(faults, folders, strict=True):
            checks = caught(fault, folder)[-1]
            print(f"{fault.name}: {'rejected by' if fault.check in checks else 'MISSED by'} {fault.check}")
            right &= fault.check in checks
    return right


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("names", nargs="*", default=["tests", "core"])
    parser.add_argument("--inherit", required=True)
    parser.add_argument("--output", type=lambda name: Path(name).absolute())
    parser.add_argument("--jobs", type=int, default=max(1, len(os.sched_getaffinity(0)) // 2))
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    options, started, known = parser.parse_args(), time.monotonic(), [*_GROUPS, *HEALTHY, *FAULTS]
    for name in (name for name in options.names if name not in known):
        parser.error(unknown_name("name", name, known))
    options.output = Path(tempfile.mkdtemp(prefix="gpu-evidence-", dir=options.output))
    tests = [sys.executable, "-m", "pytest", "-qrs", "-m", "cuda and not slow", "tests/live/test_cuda.py"]
    variables = os.environ | {"CUDA_TEST_PYTHON": options.inherit}
    failed = "tests" in options.names and subprocess.run(tests, env=variables, check=False).returncode
    names = list(dict.fromkeys(name for word in options.names for name in _GROUPS.get(word, [word])))
    try:
        right = not names or _run_cases(options, names)
    except RunnerError as error:
        sys.exit(str(error))
    print(f"\nIt took {time.monotonic() - started:.0f} s. The evidence is in {options.output}.")
    return bool(failed) or not right


if __name__ == "__main__":
    sys.exit(main())
