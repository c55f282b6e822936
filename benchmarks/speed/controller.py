"""The controller by itself: its start, the gate, its memory, and the judge at scale."""

import gc
import hashlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tarfile
import time
import zipfile
from collections.abc import Callable
from pathlib import Path

from acceptance.checks.judge import judge_run
from acceptance.contracts.run import RunRecord
from acceptance.environment.records import record_hash
from acceptance.storage import read_evidence
from benchmarks.record import ARCHIVE
from benchmarks.stacks import cases
from benchmarks.stacks.wheels import TRAINER_STACK, offload_trainer

_PEAK = (
    "import atexit, resource; from acceptance.cli.main import main; "
    "atexit.register(lambda: print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)); main()"
)


def _median(action: Callable[[], object], times: int = 9) -> float:
    seconds = []
    for _ in range(times + 1):
        started = time.monotonic()
        action()
        seconds.append(time.monotonic() - started)
    return statistics.median(seconds[1:])


def _command(folder: Path, *words: str) -> None:
    assert not cases.command(folder, *words, variables={"PYTHONDONTWRITEBYTECODE": ""}).returncode


def _large_wheel(folder: Path) -> Path:
    """A working trainer, with 2 GB of weights that do not compress."""
    small, weights, block = offload_trainer(folder / "small"), folder / "weights.bin", os.urandom(10**6)
    with weights.open("wb") as file:
        file.writelines(hashlib.sha256(b"%d" % at).digest() + block for at in range(2000))
    with (
        zipfile.ZipFile(small) as source,
        zipfile.ZipFile(folder / small.name, "w") as wheel,
        weights.open("rb") as file,
    ):
        wheel.write(weights, "offload_weights.bin")
        line = f"offload_weights.bin,{record_hash(file)},\n".encode()
        for name in source.namelist():
            wheel.writestr(name, source.read(name) + line * name.endswith("/RECORD"))
    weights.unlink()
    return folder / small.name


def _peak_megabytes(folder: Path) -> float:
    cases.write_config(folder, {"requirements": TRAINER_STACK}, {"a": cases.OFFLOAD | {"depth": "smoke"}})
    words = [sys.executable, "-c", _PEAK, "run", "--wheel", _large_wheel(folder)]
    variables = os.environ | {"TRAIN_ACCEPTANCE_CACHE": str(folder / "cache")}
    result = subprocess.run(words, cwd=folder, env=variables, capture_output=True, text=True, check=True)
    return int(result.stdout.split()[-1]) * 1024 / 1e6


def _enlarged(source: Path, target: Path, ranks: int, repeats: int) -> Path:
    """A real case's evidence, with its ranks and its steps repeated. Every check still does all its work."""
    run = json.loads((source / "run.json").read_text())
    (plan,) = run["cases"] = run["cases"][:1]
    real, rows = plan["settings"]["ranks"], plan["data"]["rows"]
    plan["settings"]["ranks"], plan["data"]["rows"] = ranks, rows * (ranks // real)
    record = RunRecord.model_validate(run)
    identity = plan["identity"] = record.identity_of(record.cases[0])
    for phase in (source / "cases" / plan["name"]).iterdir():
        (folder := target / phase.relative_to(source)).mkdir(parents=True)
        size = record.cases[0].settings.world_size(phase.name)
        launch = json.loads((phase / "launch.json").read_text())
        exits = [launch["ranks"][0] | {"rank": rank} for rank in range(size)]
        (folder / "launch.json").write_text(json.dumps(launch | {"identity": identity, "ranks": exits}))
        for rank in range(size):
            facts = json.loads((phase / f"rank-{rank % real}.json").read_text())
            facts |= {"identity": identity, "rank": rank, "world_size": size}
            if "setup" in facts:
                facts["setup"]["group"] |= {"rank": rank, "size": size}
                facts["steps"] *= repeats
            if "rows" in facts:
                own = [[row + rank // real * rows for row in batch] for batch in facts["rows"]["batches"]]
                facts["rows"]["batches"] = own * repeats
            (folder / f"rank-{rank}.json").write_text(json.dumps(facts))
    (target / "run.json").write_text(json.dumps(run))
    return target


def _judging_seconds(source: Path, target: Path, *sizes: tuple[int, int]) -> dict[tuple[int, int], float]:
    """The fastest of nine. The sizes take turns, so that a change in the machine's pace meets them all."""
    folders = {size: _enlarged(source, target / str(number), *size) for number, size in enumerate(sizes)}
    seconds = {size: [] for size in sizes}
    for size in sizes * 9:
        gc.collect()  # Or one size would pay for the garbage of the others.
        started = time.monotonic()
        checks = judge_run(read_evidence(folders[size])).cases[0].checks
        seconds[size].append(time.monotonic() - started)
        assert "not-run" not in {check.status for check in checks}
    shutil.rmtree(target)
    return {size: min(own) for size, own in seconds.items()}


def measure(folder: Path) -> bool:
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(
            folder, [m for m in archive if m.name.startswith("healthy/offload/")], filter="data"
        )
    release = folder / "healthy/offload"
    gate = ("gate", "--evidence", "out", "--dist", "dist", "--offline")
    judging = _judging_seconds(release / "out", folder / "large", (6, 1), (60, 1), (64, 1), (6, 10), (6, 100))
    rows = [
        ("`--help`, seconds", _median(lambda: _command(folder, "--help")), 0.2),
        ("`gate --offline` on two full cases, seconds", _median(lambda: _command(release, *gate)), 0.5),
        ("the controller's peak with a 2 GB wheel, MB", _peak_megabytes(folder / "large"), 150),
        ("reading and judging 64 ranks, seconds", judging[64, 1], 2),
        ("the cost of 60 ranks over that of 6", judging[60, 1] / judging[6, 1], 12),
        ("the cost of 600 steps over that of 60", judging[6, 100] / judging[6, 10], 12),
    ]
    print("| What | Measured | Target |\n|---|---|---|")
    for name, value, target in rows:
        print(f"| {name} | {value:.3g} | {target} |")
    return all(value <= target for _, value, target in rows)
