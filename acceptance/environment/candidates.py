"""Finds the files named on the command line, seals them, and chooses those that fit a case."""

import glob
import shutil
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

from packaging import tags
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name, canonicalize_version, parse_wheel_filename

from acceptance.contracts.config import Environment, Publish
from acceptance.contracts.fields import unknown_name
from acceptance.contracts.run import Candidate
from acceptance.environment.archives import Sealed, name_and_version, read_archive
from acceptance.environment.contents import contents_of
from acceptance.errors import UsageError
from acceptance.storage import files_below, sha256_of

SUFFIXES = (".whl", ".tar.gz")
NEWEST_PROVEN_PYTHON = (3, 13)


def _expand(pattern: str) -> list[Path]:
    given = Path(pattern).expanduser() if pattern.startswith("~/") else Path(pattern)
    places = [given] if given.exists() else sorted(map(Path, glob.glob(str(given), recursive=True)))  # noqa: PTH207
    if not places:
        raise UsageError(
            f"--wheel {pattern}: no such file or folder.", "Build the wheel first, or fix the path."
        )
    files = [path for place in places for path in (files_below(place) if place.is_dir() else [place])]
    found = [path for path in files if path.name.endswith(SUFFIXES) and path.is_file()]
    if not found:
        raise UsageError(f"--wheel {pattern}: no wheel or sdist is there.", "Name a .whl or .tar.gz file.")
    return found


def find_files(patterns: Iterable[str]) -> list[Path]:
    """One path for each file name, of one version for each project."""
    by_name: dict[str, Path] = {}
    versions: dict[str, str] = {}
    for path in (path for pattern in patterns for path in _expand(pattern)):
        first = by_name.setdefault(path.name, path)
        if first != path and sha256_of(first) != sha256_of(path):
            raise UsageError(f"{first} and {path} have one name and different bytes.", "Remove one of them.")
        project, version = name_and_version(path.name)
        if canonicalize_version(versions.setdefault(project, version)) != canonicalize_version(version):
            raise UsageError(
                f"There are two versions of {project}: {versions[project]} and {version}.",
                "Remove the one that is not to be released.",
            )
    return list(by_name.values())


def seal(path: Path, folder: Path, limits: Publish | None = None) -> Sealed:
    """Hashes a private copy, so that nothing can change between hashing and installing."""
    folder.mkdir(exist_ok=True)
    try:
        sealed = read_archive(Path(shutil.copyfile(path, folder / path.name)))
    except PermissionError:
        raise UsageError(f"{path} cannot be read.", "Check its permissions.") from None
    if not sealed.candidate.problems:
        sealed.candidate.contents = contents_of(sealed.path, limits)
    return sealed


def python_of(environment: Environment) -> str:
    return environment.python or f"{sys.version_info.major}.{sys.version_info.minor}"


def proven_python() -> str:
    """For a new config: this one if the training libraries work on it. datasets 4.0 crashes on 3.14."""
    return python_of(Environment()) if (3, 11) <= sys.version_info[:2] <= NEWEST_PROVEN_PYTHON else "3.12"


@cache
def _ranking(python: str) -> dict[tags.Tag, int]:
    version = tuple(int(part) for part in python.split(".")[:2])
    interpreter = f"cp{version[0]}{version[1]}"
    supported = [*tags.cpython_tags(version, [interpreter]), *tags.compatible_tags(version, interpreter)]
    return {tag: rank for rank, tag in reversed(list(enumerate(supported)))}


def best_fit(filenames: Iterable[str], python: str) -> str | None:
    """The wheel that an installer would choose on this machine."""
    ranking = _ranking(python)
    newest_first = sorted(filenames, key=lambda name: parse_wheel_filename(name)[2], reverse=True)
    fits = [
        (ranking[t], name) for name in newest_first for t in parse_wheel_filename(name)[3] if t in ranking
    ]
    return min(fits, key=lambda fit: fit[0])[1] if fits else None


def _allows(wheel: Sealed, python: str) -> bool:
    versions = [python] if python.count(".") == 2 else [f"{python}.0", f"{python}.99"]
    return any(version in SpecifierSet(wheel.candidate.requires_python or "") for version in versions)


def wanted_extras(environment: Environment) -> dict[str, set[str]] | None:
    if environment.install is None:
        return None
    wanted: dict[str, set[str]] = {}
    for requirement in map(Requirement, environment.install):
        wanted.setdefault(canonicalize_name(requirement.name), set()).update(requirement.extras)
    return wanted


def extras_of(environment: Environment, pins: Mapping[str, Requirement]) -> dict[str, set[str]]:
    wanted = wanted_extras(environment) or {}
    return wanted | {name: pin.extras | wanted.get(name, set()) for name, pin in pins.items()}


def choose_wheels(case: str, environment: Environment, sealed: list[Sealed]) -> list[Sealed]:
    python, wanted = python_of(environment), wanted_extras(environment)
    wheels = {wheel.candidate.filename: wheel for wheel in sealed if wheel.candidate.kind == "wheel"}
    projects = sorted({wheel.candidate.name for wheel in wheels.values()})
    chosen = []
    for project in wanted or projects:
        if project not in projects:
            raise UsageError(
                f"cases.{case}: 'install' names an {unknown_name('candidate', project, projects)}"
            )
        names = [name for name, w in wheels.items() if w.candidate.name == project and _allows(w, python)]
        if best := best_fit(names, python):
            chosen.append(wheels[best])
    if not chosen or (wanted and len(chosen) < len(wanted)):
        unfit = [name for name, wheel in wheels.items() if wheel not in chosen]
        raise UsageError(
            f"cases.{case}: no wheel fits Python {python} on this platform among {', '.join(unfit)}.",
            "Build one that does, or set 'python' under 'environment'.",
        )
    return chosen


def installed_by(environments: Mapping[str, Environment], sealed: list[Sealed]) -> list[Candidate]:
    """The wheels that these cases would install on this machine. Some cases may be for another."""
    installed = []
    for case, environment in environments.items():
        with suppress(UsageError):
            installed += [wheel.candidate for wheel in choose_wheels(case, environment, sealed)]
    return installed
