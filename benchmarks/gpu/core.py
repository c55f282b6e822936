"""Runs healthy cases and faults side by side, on one GPU that is already leased."""

import json
import subprocess
import threading
import time
from pathlib import Path

from packaging.requirements import Requirement

from acceptance.contracts.evidence import Evidence
from acceptance.planning.tiny import build_tiny_model
from acceptance.storage import read_evidence
from benchmarks.faults.fault import Fault
from benchmarks.gpu.catalog import EDITS, HEALTHY, SHAPES
from benchmarks.stacks import cases
from benchmarks.stacks.wheels import plant, write_wheel

KIT = Path(__file__).parents[2] / ".gpu-kit"
_MAKE_MODEL = Path(__file__).parents[1] / "memory/make_model.py"
_LOCATE = "import importlib.metadata as m, sys; print(m.distribution(sys.argv[1])._path)"


class Core:
    def __init__(self, folder: Path, python: str, gpus: list[str]) -> None:
        self._folder, self._python, self._gpus = folder, python, gpus
        self._wheels = {"peft": next(KIT.glob("peft-*.whl"))} | {
            name: self._repack(name) for name in ("transformers", "accelerate")
        }
        self._making = {name: threading.Lock() for name in SHAPES}

    def _repack(self, name: str) -> Path:
        """A wheel of the inherited release, which is known to work with the rest."""
        info = Path(subprocess.check_output([self._python, "-c", _LOCATE, name], text=True).strip())
        paths = [*(info.parent / name).rglob("*"), info / "METADATA", info / "WHEEL"]
        files = {
            str(path.relative_to(info.parent)): path.read_bytes()
            for path in paths
            if path.is_file() and path.suffix != ".pyc"
        }
        return write_wheel(self._folder / f"{info.stem}-py3-none-any.whl", files)

    def _model(self, name: str) -> str:
        if (shape := name.removeprefix("tiny:")) not in SHAPES:
            return name
        (family, sizes), folder = SHAPES[shape], self._folder / "models" / shape
        with self._making[shape]:
            if not folder.exists():
                build_tiny_model(family, folder)
                subprocess.run(
                    [self._python, _MAKE_MODEL, folder, json.dumps(sizes)], check=True, capture_output=True
                )
        return f"../models/{shape}"

    def _run(self, folder: Path, wheel: Path, chosen: dict) -> None:
        started, device = time.monotonic(), "cuda" if self._gpus else "cpu"
        environment = {"inherit": self._python, "find-links": [str(KIT)], "env": {"OMP_NUM_THREADS": "2"}}
        placed = {
            name: own | {"device": device, "model": self._model(own.get("model", "tiny:llama"))}
            for name, own in chosen.items()
        }
        cases.write_config(folder, environment, placed)
        (folder / "host.yml").write_text("gpus: {settle: 0, ignore: [memory, load, processes]}")
        variables = {
            "CUDA_VISIBLE_DEVICES": ",".join(self._gpus),
            "TRAIN_ACCEPTANCE_LOCKS": str(folder / "locks"),
            "TRAIN_ACCEPTANCE_HOST": str(folder / "host.yml"),
        }
        code = cases.run(folder, ["--wheel", wheel, "--offline"], variables)
        print(f"{folder.name} ended with {code} after {time.monotonic() - started:.0f} s")

    def healthy(self, name: str) -> Evidence:
        wheel = plant(self._wheels["peft"], EDITS.get(name, {}), self._folder / name / "dist")
        self._run(self._folder / name, wheel, {name: HEALTHY[name]})
        return read_evidence(self._folder / name / "out")

    def fault(self, fault: Fault) -> Path:
        folder = self._folder / fault.name
        wheel = plant(self._wheels[Requirement(str(fault.wheel)).name], fault.edits, folder / "dist")
        self._run(folder, wheel, {fault.only_at: {**fault.case, "depth": fault.only_at}})
        return folder
