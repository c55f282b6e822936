"""The Python that `inherit` names: what it has, and how the resolver and an environment get at that."""

import shlex
import shutil
import zipfile
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version
from pydantic import BaseModel, field_validator

from acceptance.environment.provenance import site_packages

SCRIPTS = Path(__file__).with_name("base_scripts")
_START_UP = "_train_acceptance_inherit"
_LAUNCHER = """#!/bin/sh
'''exec' {python} "$0" "$@"
'''
import importlib, operator, sys

if __name__ == "__main__":
    sys.exit(operator.attrgetter({function!r})(importlib.import_module({module!r}))())
"""
# The base may be an image's, so what kind of program it is can only be told where it runs.
_PLAIN_SCRIPT = """#!/bin/sh
read -r first < {original}
case "$first" in '#!'*python*) exec {python} {original} "$@" ;; esac
exec {original} "$@"
"""


class Package(BaseModel):
    name: str
    version: str
    requires: list[str]
    extras: list[str]
    modules: list[str]
    scripts: dict[str, str]
    programs: list[str] = []
    path_files: list[str] = []
    """Its .pth files, through which an editable install leads to its checkout."""

    @field_validator("name")
    @classmethod
    def _canonical(cls, name: str) -> str:
        return canonicalize_name(name)

    @property
    def normal_version(self) -> str | None:
        with suppress(InvalidVersion):
            return str(Version(self.version))
        return None

    def _requirements_of_extras(self) -> list[str]:
        """Its plain ones are left out. A base works as it is, and a vendor's often breaks its own pins."""
        lines = []
        for line in self.requires:
            with suppress(InvalidRequirement):
                requirement = Requirement(line)
                requirement.url = None
                lines += [str(requirement)] if "extra" in str(requirement.marker) else []
        return lines

    def write_stub(self, folder: Path) -> None:
        """A wheel with metadata alone, for the resolver to choose. It is never installed."""
        stem = f"{self.name.replace('-', '_')}-{self.normal_version}"
        fields = ["Metadata-Version: 2.1", f"Name: {self.name}", f"Version: {self.normal_version}"]
        fields += [f"Provides-Extra: {extra}" for extra in self.extras]
        fields += [f"Requires-Dist: {line}" for line in self._requirements_of_extras()]
        with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{stem}.dist-info/METADATA", "\n".join(fields) + "\n")
            wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            wheel.writestr(f"{stem}.dist-info/RECORD", "")


class Base(BaseModel):
    python: str
    programs: str
    folders: list[str]
    packages: list[Package]

    @property
    def installed(self) -> dict[str, Package]:
        """Of two with one name, the one that Python would find."""
        return {package.name: package for package in reversed(self.packages)}

    def write_stubs(self, folder: Path) -> dict[str, str]:
        """Returns their versions, for uv to prefer."""
        folder.mkdir(exist_ok=True)
        versions = {}
        for package in self.installed.values():
            if package.normal_version:
                package.write_stub(folder)
                versions[package.name] = package.normal_version
        return versions

    def unlike(self, constraints: Iterable[str], preferred: Mapping[str, str]) -> list[str]:
        """The names of its packages whose version is ruled out, or is not the preferred one."""
        versions = {name: package.normal_version for name, package in self.installed.items()}
        names = {name for name, version in preferred.items() if versions.get(name) not in (None, version)}
        for constraint in map(Requirement, constraints):
            version = versions.get(name := canonicalize_name(constraint.name))
            if version and not constraint.specifier.contains(version, prereleases=True):
                names.add(name)
        return sorted(names)

    def attach(self, prefix: Path, inherited: Collection[str], candidates: Collection[str] = ()) -> None:
        """Lets the environment at `prefix` use these of its packages, and none of the others.

        `candidates` are the candidates' top-level modules.
        """
        site, used = site_packages(prefix), [p for p in self.installed.values() if p.name in inherited]
        hidden = [package for package in self.installed.values() if package.name not in inherited]
        # A namespace such as nvidia is shared by several.
        modules = {*candidates, *(m for p in hidden for m in p.modules)} - {
            m for p in used for m in p.modules
        }
        shutil.copyfile(SCRIPTS / "start_up.py", site / f"{_START_UP}.py")
        projects = sorted(package.name for package in hidden)
        path_files = {name: False for package in hidden for name in package.path_files}
        path_files |= {name: True for package in used for name in package.path_files}
        arguments = ascii((self.folders, projects, sorted(modules), path_files))
        (site / f"{_START_UP}.pth").write_text(f"import {_START_UP}; {_START_UP}.inherit{arguments}\n")
        # The base's own commands would start the base's Python, which has no candidate.
        for name, target in (script for package in used for script in package.scripts.items()):
            module, _, function = target.partition("[")[0].replace(" ", "").partition(":")
            if "/" not in name and not (path := prefix / "bin" / name).exists():
                python = shlex.quote(str(prefix / "bin/python"))
                path.write_text(
                    _LAUNCHER.format(python=python, module=module, function=function), encoding="utf-8"
                )
                path.chmod(0o755)
        for name in (name for package in used for name in package.programs):
            if not (path := prefix / "bin" / name).exists():
                python = shlex.quote(str(prefix / "bin/python"))
                original = shlex.quote(str(Path(self.programs, name)))
                path.write_text(_PLAIN_SCRIPT.format(python=python, original=original), encoding="utf-8")
                path.chmod(0o755)


def as_preferences(versions: Mapping[str, str]) -> str:
    """A lock, which uv takes as the versions to prefer."""
    entries = (
        f'[[packages]]\nname = "{name}"\nversion = "{version}"\n' for name, version in versions.items()
    )
    return "".join(['lock-version = "1.0"\ncreated-by = "train-acceptance"\n', *entries])
