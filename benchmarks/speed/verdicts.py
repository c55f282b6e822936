"""From a changed wheel to a finished 2-rank LLaMA-Factory job, in six ways."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

from uv import find_uv_bin

from acceptance.cache import cache_folder
from acceptance.contracts.config import Case, Environment
from acceptance.environment.variables import cpu_variables, installer_variables, job_variables
from acceptance.planning.arguments import trainer_arguments
from acceptance.planning.builtin_data import training_rows
from acceptance.planning.data_file import as_json_lines
from acceptance.planning.tiny import build_tiny_model
from acceptance.storage import read_evidence
from benchmarks.stacks import cases
from benchmarks.stacks.wheels import LLAMAFACTORY, LLAMAFACTORY_STACK, append, plant, released

CASE = {"recipe": "llamafactory", "model": "tiny:qwen3", "ranks": 2, "device": "cpu"}
TARGETS = {"smoke": 1.25, "standard": 1.5, "full": 3.2}


class Ways:
    def __init__(self, folder: Path) -> None:
        self._folder, self._released = folder, released(LLAMAFACTORY)
        self.profiles = defaultdict(lambda: defaultdict(list))
        build_tiny_model("qwen3", folder / "model")
        (folder / "args.json").write_text(json.dumps(trainer_arguments("bare", Case.model_validate(CASE))))
        (folder / "rows.jsonl").write_text(as_json_lines(training_rows(19)))
        (folder / "dataset_info.json").write_text(json.dumps({"rows": {"file_name": "rows.jsonl"}}))
        self._install_with_uv(folder / "ready", self._released)

    def changed_wheel(self) -> Path:
        edits = {"llamafactory/__init__.py": append(f"BUILD = {time.time_ns()}")}
        return plant(self._released, edits, self._folder / "scratch" / "dist")

    def _install_with_uv(self, prefix: Path, wheel: Path) -> None:
        uv = partial(subprocess.run, env=installer_variables(cache_folder(), contained=False), check=True)
        uv([find_uv_bin(), "venv", "--quiet", "--python", sys.executable, prefix])
        uv([find_uv_bin(), "pip", "install", "--quiet", "--python", prefix, wheel, *LLAMAFACTORY_STACK])

    def _job(self, prefix: Path) -> None:
        """With the variables that a case gets, so that Python may write its bytecode."""
        scratch = self._folder / "scratch"
        variables = (
            cpu_variables(2, tiny=True)
            | job_variables(Environment(), prefix, scratch)
            | {"CUDA_VISIBLE_DEVICES": ""}
        )
        words = [
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--nproc-per-node=2",
            Path(__file__).with_name("job.py"),
        ]
        command = [prefix / "bin/python", *words, self._folder, scratch / "saved"]
        result = subprocess.run(command, env=variables, cwd=scratch, capture_output=True, text=True)
        assert not result.returncode, result.stderr[-3000:]

    def pip(self, wheel: Path) -> None:
        prefix = self._folder / "scratch/venv"
        subprocess.run([sys.executable, "-m", "venv", prefix], check=True)
        subprocess.run([prefix / "bin/pip", "install", "-qq", wheel, *LLAMAFACTORY_STACK], check=True)
        self._job(prefix)

    def uv(self, wheel: Path) -> None:
        self._install_with_uv(self._folder / "scratch/venv", wheel)
        self._job(self._folder / "scratch/venv")

    def bare(self, _wheel: Path) -> None:
        self._job(self._folder / "ready")

    def gate(self, depth: str, wheel: Path) -> None:
        scratch = self._folder / "scratch"
        cases.write_config(scratch, {"requirements": LLAMAFACTORY_STACK}, {"a": CASE | {"depth": depth}})
        # An installed command has its own bytecode.
        assert not cases.run(scratch, ["--wheel", wheel], {"PYTHONDONTWRITEBYTECODE": ""}), (
            scratch / "run.log"
        ).read_text()

    def note_profile(self, depth: str) -> None:
        evidence = read_evidence(self._folder / "scratch/out")
        for span in evidence.run.timeline:
            self.profiles[depth][span.activity].append(span.seconds)
        for name, phase in evidence.cases["a"].items():
            self.profiles[depth][name].append(phase.launch.seconds)


def measure(folder: Path, rounds: int, chosen: list[str]) -> bool:
    """A first round warms the caches, and is not counted."""
    ways, seconds = Ways(folder), defaultdict(list)
    every = {"pip": ways.pip, "uv": ways.uv, "bare": ways.bare} | {d: partial(ways.gate, d) for d in TARGETS}
    for number in range(rounds + 1):
        for name in dict.fromkeys(["bare", *chosen] if chosen else every):
            wheel = ways.changed_wheel()
            os.sync()  # The last way's writes are not this one's cost.
            started = time.monotonic()
            every[name](wheel)
            taken = time.monotonic() - started
            print(f"round {number}, {name}: {taken:.1f} s", file=sys.stderr)
            if number:
                seconds[name].append(taken)
            if number and name in TARGETS:
                ways.note_profile(name)
            shutil.rmtree(folder / "scratch")
    ratios = {
        name: statistics.median(own) / statistics.median(seconds["bare"]) for name, own in seconds.items()
    }
    print(
        "| Way | Median | Range | Times the bare job | Target | Stages, "
        "in seconds |\n|---|---|---|---|---|---|"
    )
    for name, own in seconds.items():
        stages = ", ".join(
            f"{k} {s:.1f}" for k, v in ways.profiles[name].items() if (s := statistics.median(v)) >= 0.1
        )
        figures = f"{statistics.median(own):.1f} s | {min(own):.1f} to {max(own):.1f} s | {ratios[name]:.2f}"
        print(f"| {name} | {figures} | {TARGETS.get(name, '')} | {stages} |")
    return all(ratios[name] <= target for name, target in TARGETS.items() if name in ratios)
