"""The cases and faults that say most about a GPU, run side by side on one that is already leased."""

import subprocess
from dataclasses import replace
from pathlib import Path

from acceptance.contracts.evidence import Evidence
from acceptance.storage import read_evidence
from benchmarks.faults import catalog
from benchmarks.faults.fault import Fault
from benchmarks.healthy.catalog import CLIPPED, RECOMPUTED, case
from benchmarks.stacks import cases
from benchmarks.stacks.wheels import plant, write_wheel

KIT = Path(__file__).parents[2] / ".gpu-kit"
_STANDARD = {"depth": "standard"}
HEALTHY = {
    "dropout-bf16": case("llama", 1, {"lora": {"lora_dropout": 0.05}}, bf16=True, **RECOMPUTED),
    "moe-bf16": case("qwen3-moe", 1, bf16=True, **CLIPPED),
    "fp32": case("qwen2", 1),
    "fp16": case("qwen3", 1, _STANDARD, fp16=True, **CLIPPED),
    "fsdp2-bf16": case("llama", 1, _STANDARD | {"accelerate": cases.ACCELERATE_FSDP2}, bf16=True),
}
FAULTS = [
    replace(catalog.FAULTS[name], only_at=catalog.FAULTS[name].depths[-1])
    for name in (
        "resume-forgets-the-generator",
        "doubled-backward-in-bf16",
        "moments-reset-every-step",
        "dense-forward-off-in-bf16",
        "moe-backward-off-in-bf16",
        "optimizer-does-nothing",
    )
]
_LOCATE = "import importlib.metadata as m, sys; print(m.distribution(sys.argv[1])._path)"


class Core:
    def __init__(self, folder: Path, python: str, gpus: list[str]) -> None:
        self._folder, self._python, self._gpus = folder, python, gpus
        self._peft = next(KIT.glob("peft-*.whl"))
        self._wheels = {"peft": self._peft} | {
            name: self._repack(name) for name in ("transformers", "accelerate")
        }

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

    def _run(self, folder: Path, wheel: Path, chosen: dict) -> None:
        environment = {"inherit": self._python, "find-links": [str(KIT)]}
        device = {"device": "cuda" if self._gpus else "cpu"}
        cases.write_config(folder, environment, {name: own | device for name, own in chosen.items()})
        (folder / "host.yml").write_text("gpus: {settle: 0, ignore: [memory, load, processes]}")
        variables = {
            "CUDA_VISIBLE_DEVICES": ",".join(self._gpus),
            "TRAIN_ACCEPTANCE_LOCKS": str(folder / "locks"),
            "TRAIN_ACCEPTANCE_HOST": str(folder / "host.yml"),
        }
        cases.run(folder, ["--wheel", wheel, "--offline"], variables)
        print(f"ran {folder.name}")

    def healthy(self, name: str) -> Evidence:
        self._run(self._folder / name, self._peft, {name: HEALTHY[name]})
        return read_evidence(self._folder / name / "out")

    def fault(self, fault: Fault) -> Path:
        folder = self._folder / fault.name
        wheel = plant(self._wheels[str(fault.wheel).partition("=")[0]], fault.edits, folder / "dist")
        self._run(folder, wheel, {fault.only_at: {**fault.case, "depth": fault.only_at}})
        return folder
