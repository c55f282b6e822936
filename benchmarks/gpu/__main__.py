"""benchmarks/gpu/run [--output FOLDER] [--jobs N] [--device cpu]

The CUDA tests, and the core of the healthy and fault benchmarks, on one GPU and the packages of a Python
that has torch, transformers and accelerate. Exits with 1 unless all of it came out right.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

from acceptance.errors import RunnerError
from acceptance.planning.host_file import load_host
from acceptance.scheduling.leases import Applicant, Lease, lease
from acceptance.scheduling.needs import Want
from benchmarks.faults.__main__ import caught
from benchmarks.gpu.core import FAULTS, HEALTHY, Core
from benchmarks.healthy.__main__ import report

_PATIENCE_SECONDS = 3600


def _run_core(options: argparse.Namespace) -> bool:
    turn = (
        lease(Applicant("benchmarks", load_host().gpus, _PATIENCE_SECONDS), "gpu", Want(1), print)
        if options.device == "cuda"
        else nullcontext(Lease())
    )
    with turn as held, ThreadPoolExecutor(options.jobs) as pool:
        core = Core(options.output, options.inherit, held.gpus)
        runs = pool.map(core.healthy, [name for name in HEALTHY if held.gpus or "fsdp2" not in name])
        folders = pool.map(core.fault, FAULTS)
        right = report(list(runs))
        for fault, folder in zip(FAULTS, folders, strict=True):
            checks = caught(fault, folder)[-1]
            print(f"{fault.name}: {'rejected by' if fault.check in checks else 'MISSED by'} {fault.check}")
            right &= fault.check in checks
    return right


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--inherit", required=True)
    parser.add_argument("--output", type=lambda name: Path(name).absolute())
    parser.add_argument("--jobs", type=int, default=min(6, max(1, len(os.sched_getaffinity(0)) // 2)))
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    options, started = parser.parse_args(), time.monotonic()
    options.output = Path(tempfile.mkdtemp(prefix="gpu-evidence-", dir=options.output))
    tests = [sys.executable, "-m", "pytest", "-qrs", "-m", "cuda and not slow", "tests/live/test_cuda.py"]
    failed = subprocess.run(
        tests, env=os.environ | {"CUDA_TEST_PYTHON": options.inherit}, check=False
    ).returncode
    try:
        right = _run_core(options)
    except RunnerError as error:
        sys.exit(str(error))
    print(f"\nIt took {time.monotonic() - started:.0f} s. The evidence is in {options.output}.")
    return bool(failed) or not right


if __name__ == "__main__":
    sys.exit(main())
