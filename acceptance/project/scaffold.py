"""`init`: a config and a workflow for the project in a folder."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import tomli
from packaging.utils import canonicalize_name

from acceptance.contracts.host import GpuLimits
from acceptance.errors import RunnerError, UsageError
from acceptance.planning.config_file import DEFAULT_PATH
from acceptance.planning.yaml_file import MAX_BYTES, read_text
from acceptance.scheduling.inventory import driver, inventory
from acceptance.storage import write_atomically

_WORKFLOW = Path(".github/workflows/acceptance.yml")
_RUN_BY_TRAINER = ("peft", "transformers", "accelerate", "torch", "safetensors", "tokenizers")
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
    text = Path(__file__).with_name(template).read_text(encoding="utf-8")
    return re.sub(r"<(\w+)>", lambda match: str(values[match[1]]), text)


def scaffold(folder: Path, device: Literal["cuda", "cpu"] | None) -> Iterator[str]:
    """Says what it did, and what is left to do."""
    project, gpus = _project(folder), _gpus()
    if taken := [str(path) for path in (DEFAULT_PATH, _WORKFLOW) if (folder / path).exists()]:
        raise UsageError(
            f"{' and '.join(taken)}: already there, and left as it is.", "Move it away to start anew."
        )
    device = device or ("cuda" if gpus else "cpu")
    factory = "llamafactory" in project.replace("-", "")
    values: dict[str, object] = {
        "recipe": "llamafactory" if factory else "trainer",
        "device": device,
        "ranks": 1 if device == "cuda" and gpus < 2 else 2,
        "runner": "[self-hosted, gpu]" if device == "cuda" else "ubuntu-latest",
    }
    for path, template in ((DEFAULT_PATH, "config.template"), (_WORKFLOW, "workflow.template")):
        write_atomically(folder / path, _filled(template, values))
        yield f"Wrote {path}."
    if not factory and project not in _RUN_BY_TRAINER:
        yield (
            "The case trains with transformers and peft. "
            f"If that runs no code of {project or 'your project'}, "
            "candidate.exercised will fail: give the case 'recipe: script' and a script that trains with it."
        )
    yield "Try it: python -m build && train-acceptance run --wheel dist"
    yield f"To publish on a tag, add {_WORKFLOW.name} and the environment 'pypi' as a trusted publisher."
