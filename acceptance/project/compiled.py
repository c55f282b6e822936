"""Tells a project that builds native code, and for which platforms it does."""

import platform
import re
from collections.abc import Iterator
from pathlib import Path

from acceptance.planning.yaml_file import MAX_BYTES, read_text

_SIGNS = {
    "pyproject.toml": (
        r"cibuildwheel|scikit[-_]build|meson[-_]?py|maturin|setuptools[-_]rust|ext[-_]modules|pybind11"
        r"|nanobind|py[-_]build[-_]cmake|(?i:[\"']cython\b)"
    ),
    "setup.py": r"ext_modules|Extension\(|cythonize|rust_extensions|cffi_modules|skbuild",
    "setup.cfg": r"cffi_modules|\[build_ext\]",
}
_LINUX = ("ubuntu-latest", "ubuntu-24.04-arm")
_OTHER_SYSTEMS = {
    "macos-latest": r"cibuildwheel\.macos|Operating System :: MacOS",
    "windows-latest": r"cibuildwheel\.windows|Operating System :: Microsoft",
}
_ARCHITECTURES = ("x86_64", "aarch64")
_PYTHONS = range(9, 16)


def _build_files(folder: Path) -> dict[str, str]:
    """Without their comments. They are read, never run."""
    paths = (folder / name for name in _SIGNS if (folder / name).is_file())
    return {
        path.name: re.sub(r"(?m)(^|\s)#.*", "", read_text(path, "project file", MAX_BYTES)) for path in paths
    }


def is_compiled(folder: Path) -> bool:
    return any(re.search(_SIGNS[name], text) for name, text in _build_files(folder).items())


def build_runners(folder: Path) -> list[str]:
    text = "\n".join(_build_files(folder).values())
    return [*_LINUX, *(runner for runner, sign in _OTHER_SYSTEMS.items() if re.search(sign, text))]


def uncovered_wheels(python: str, *, on_this_machine: bool) -> Iterator[str]:
    """Patterns of what cibuildwheel may build, and no case on this machine or a hosted runner installs."""
    tested = platform.machine() if on_this_machine else "x86_64"
    yield from (f"*_{architecture}.whl" for architecture in _ARCHITECTURES if architecture != tested)
    yield from ("*-musllinux_*", "*-macosx_*", "*-win*.whl")
    yield from (f"*-cp3{minor}-*" for minor in _PYTHONS if f"3.{minor}" != python)
    yield "*-cp3??t-*"
