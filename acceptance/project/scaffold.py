"""`init`: a config and a workflow for the project in a folder."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import tomli
from packaging.utils import canonicalize_name

from acceptance.contracts.host import GpuLimits
from acceptance.environment.candidates import proven_python
from acceptance.errors import RunnerError, UsageError
from acceptance.planning.config_file import DEFAULT_PATH
from acceptance.planning.yaml_file import MAX_BYTES, read_text
from acceptance.project.compiled import build_runners, is_compiled, uncovered_wheels
from acceptance.project.matrix import HOSTED_MINUTES
from acceptance.scheduling.inventory import driver, inventory
from acceptance.storage import write_atomically

_WORKFLOW = Path(".github/workflows/acceptance.yml")
_RUN_BY_TRAINER = ("peft", "transformers", "accelerate", "torch", "safetensors", "tokenizers")
_OF_KT = ("ktransformers", "kt-kernel", "transformers-kt", "accelerate-kt", "llamafactory-kt")
_OF_LIGHTNING = ("lightning", "pytorch-lightning")
_WITH_A_SCRIPT = ("script", "lightning", "litgpt")
_NEED_PINS = ("ktransformers",)
_ROWS_OF_A_RANK = 4  # In a step, by the recipes' defaults.
_SCRIPT = Path("acceptance_train.py")
_PLACEHOLDER = "org/train-acceptance@v1"
_ACTION = re.compile(r"(?P<repository>\w[\w.-]*/[\w.-]+)@(?P<ref>\w[\w./-]*)", re.ASCII)
_UPLOADS = re.compile(
    r"gh-action-pypi-publish|twine\s+upload|\b(uv|poetry|hatch|flit|pdm|maturin)\s+(publish|upload)"
)
_GATES = re.compile(r"/gate@|train-acceptance\s+gate")
_NAME = r"[A-Za-z0-9][\w.-]*"
_NAMED_IN = {
    "PKG-INFO": rf"(?m)^Name: ({_NAME})",
    "setup.cfg": rf"(?ms)^\[metadata\].*?^name\s*=\s*({_NAME})",
    "setup.py": rf"""(?s)setup\(.*?\bname\s*=\s*["']({_NAME})["']""",
}


def _names(folder: Path) -> Iterator[object]:
    """setup.py is read, never run."""
    if (path := folder / "pyproject.toml").is_file():
        try:
            document = tomli.loads(read_text(path, "project file", MAX_BYTES))
        except tomli.TOMLDecodeError as error:
            raise UsageError(f"{path} is not valid TOML: {error}.", "Correct it.") from None
        yield document.get("project", {}).get("name")
        yield document.get("tool", {}).get("poetry", {}).get("name")
    for name, pattern in _NAMED_IN.items():
        if (folder / name).is_file() and (
            match := re.search(pattern, read_text(folder / name, "project file", MAX_BYTES))
        ):
            yield match[1]


def _project(folder: Path) -> str:
    if not any((folder / name).is_file() for name in ("pyproject.toml", "setup.py", "setup.cfg")):
        raise UsageError(
            "There is no pyproject.toml or setup.py here.", "Run init in the root of your project."
        )
    return next(
        (canonicalize_name(n) for n in _names(folder) if isinstance(n, str) and re.fullmatch(_NAME, n)), ""
    )


def _gpus() -> int:
    try:
        with driver():
            return sum(not gpu.unusable and not gpu.is_instance for gpu in inventory(GpuLimits()))
    except RunnerError:
        return 0


def _filled(template: str, values: dict[str, object]) -> str:
    text = (Path(__file__).parent / template).read_text(encoding="utf-8")
    return re.sub(r"<(\w+)>", lambda match: str(values[match[1]]), text)


def _starter(project: str) -> str:
    if project in _OF_KT:
        return "ktransformers"
    if project.replace("-", "") == "llamafactory":
        return "llamafactory"
    if project in _RUN_BY_TRAINER:
        return "trainer"
    if project in _OF_LIGHTNING:
        return "lightning"
    return project if project in ("trl", "litgpt") else "script"


def _ungated(folder: Path) -> Iterator[Path]:
    """The workflows that upload with no gate before it."""
    for path in sorted((folder / _WORKFLOW.parent).glob("*.y*ml")):
        text = re.sub(r"(?m)(^|\s)#.*", "", read_text(path, "workflow", MAX_BYTES))
        if _UPLOADS.search(text) and not _GATES.search(text):
            yield path.relative_to(folder)


def _values(folder: Path, starter: str, device: str, gpus: int) -> dict[str, object]:
    python = "3.11" if starter == "ktransformers" else proven_python()
    untested = uncovered_wheels(python, on_this_machine=device == "cuda" and gpus > 0)
    ranks = 1 if device == "cuda" and gpus < 2 else 2
    values: dict[str, object] = {
        "python": python,
        "as_user": str(starter not in _NEED_PINS).lower(),
        "device": device,
        "on_cpu": str(device == "cpu").lower(),
        "ranks": ranks,
        "step_rows": _ROWS_OF_A_RANK * ranks,
        "runner": "[self-hosted, gpu]" if device == "cuda" else "ubuntu-latest",
        "minutes": 480 if device == "cuda" else HOSTED_MINUTES,
        "build_runners": ", ".join(build_runners(folder)),
        "untested": "\n".join(f'    - "{pattern}"' for pattern in untested),
    }
    build = "build-compiled.template" if is_compiled(folder) else "build-pure.template"
    return values | {"build": _filled(build, values)}


def _templates(starter: str, *, compiled: bool) -> dict[Path, list[str]]:
    files = {DEFAULT_PATH: ["config.template", f"starters/{starter}.yml"], _WORKFLOW: ["workflow.template"]}
    if compiled:
        files[DEFAULT_PATH].append("publish.template")
    if starter in _WITH_A_SCRIPT:
        files[_SCRIPT] = [f"starters/{starter}.template"]
    return files


def scaffold(folder: Path, device: Literal["cuda", "cpu"] | None, action: str | None = None) -> Iterator[str]:
    """Says what it did, and what is left to do."""
    if not (source := _ACTION.fullmatch(action or _PLACEHOLDER)):
        raise UsageError(f"--action {action} names no action.", "Write it like OWNER/train-acceptance@v1.")
    project = _project(folder)
    starter = _starter(project)
    compiled = is_compiled(folder)
    ungated = list(_ungated(folder))
    files = _templates(starter, compiled=compiled)
    if taken := [str(path) for path in files if (folder / path).exists()]:
        raise UsageError(
            f"{' and '.join(taken)}: already there, and left as it is.", "Move it away to start anew."
        )
    if starter == "ktransformers" and device == "cpu":
        raise UsageError("KTransformers trains on a GPU alone.", "Leave --device out.")
    gpus = _gpus()
    device = device or ("cuda" if gpus or starter == "ktransformers" else "cpu")
    values = (
        _values(folder, starter, device, gpus) | source.groupdict() | {"module": project.replace("-", "_")}
    )
    for path, templates in files.items():
        write_atomically(folder / path, "".join(_filled(template, values) for template in templates))
        yield f"Wrote {path}."
    if compiled:
        yield (
            "The project has native code, so cibuildwheel builds its wheels. "
            f"{DEFAULT_PATH} lists the platforms and Pythons that no case covers, under publish.untested."
        )
    if starter == "script":
        yield (
            f"init does not know how {project or 'this project'} trains, so the case has 'recipe: script'. "
            f"Fill in {_SCRIPT}: until it runs code of yours, candidate.exercised fails."
        )
    if not action:
        yield f"In {_WORKFLOW}, {_PLACEHOLDER} is a placeholder. Replace it, or give init --action."
    for path in ungated:
        yield f"warning: {path} uploads past the gate. Remove that step, or put the gate before it."
    yield "Try it: python -m build && train-acceptance run --wheel dist"
    yield f"To publish on a tag, add {_WORKFLOW.name} and the environment 'pypi' as a trusted publisher."
