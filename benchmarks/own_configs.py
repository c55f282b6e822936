"""python -m benchmarks.own_configs FOLDER

Runs one glob over all the YAML files in the examples of LLaMA-Factory's sdist, unedited, on tiny models.
Prints what becomes of them, and exits with 1 unless each passes or is refused before training,
but for the one whose loss nothing can judge.
"""

import sys
import tarfile
from pathlib import Path

import yaml
from pypi_simple import PyPISimple

from acceptance.checks.judge import judge_run
from acceptance.planning.config_file import load_config
from acceptance.storage import read_evidence
from benchmarks.running import is_finished
from benchmarks.stacks import cases, wheels

# It refuses Qwen-VL on torch 2.9, and takes DeepSpeed only up to this version.
_STACK = ["torch==2.10.0", "torchvision==0.25.0", "torchaudio==2.10.0", "deepspeed==0.18.4", "setuptools"]
_CASE = {"recipe": "llamafactory", "model": "tiny:auto", "device": "cpu", "depth": "standard"}
# Its loss has no formula here, and the release before does not know it.
_UNJUDGED = "lf-extras-eaft-qwen25_05b_eaft_full: inconclusive"


def _unpacked(folder: Path) -> Path:
    name, _, version = wheels.LLAMAFACTORY.partition("==")
    project = folder / f"{name}-{version}"
    if not project.exists():
        index = PyPISimple()
        files = index.get_project_page(name).packages
        (sdist,) = (file for file in files if (file.version, file.package_type) == (version, "sdist"))
        index.download_package(sdist, folder / sdist.filename, verify=False)
        with tarfile.open(folder / sdist.filename) as archive:
            archive.extractall(folder, filter="data")
    return project


def main(folder: Path) -> int:
    project = _unpacked(folder.absolute())
    environment = {"requirements": [*_STACK, wheels.BITSANDBYTES, "adam-mini"]}
    config = {"environment": environment, "cases": {"lf": _CASE | {"args-from": "examples/**/*.yaml"}}}
    (project / "acceptance.yml").write_text(yaml.safe_dump(config))
    if not is_finished(project):
        cases.run(project, ["--from-index", wheels.LLAMAFACTORY, *["--resume"] * (project / "out").exists()])
    refusals = load_config(project / "acceptance.yml").refusals
    verdicts = judge_run(read_evidence(project / "out")).cases
    others = [f"{case.name}: {case.status}" for case in verdicts if case.status != "passed"]
    print("\n".join([*refusals, *others]))
    print(f"\n{len(verdicts) - len(others)} of {len(verdicts)} pass, and {len(refusals)} files are refused.")
    return any(other != _UNJUDGED for other in others)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
