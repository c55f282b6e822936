"""Builds one environment: resolve, install, audit, import."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from acceptance.contracts.config import Environment, Recipe
from acceptance.contracts.run import EnvironmentRecord, ImportResult, Installation
from acceptance.environment.archives import Sealed
from acceptance.environment.imports import try_imports
from acceptance.environment.installer import Installer, InstallError
from acceptance.environment.mounts import Mount
from acceptance.environment.provenance import audit, site_packages
from acceptance.environment.sandbox import Access, writable
from acceptance.environment.variables import job_variables, lease_variables
from acceptance.scheduling.leases import Lease
from acceptance.scheduling.processes import Outcome, run_to_end

# Each name is both a distribution and the module that it installs.
_NEEDS: dict[Recipe, tuple[str, ...]] = {
    "trainer": ("torch", "transformers", "peft", "accelerate"),
    "llamafactory": ("llamafactory",),
    "script": ("torch", "transformers", "peft", "accelerate"),
}
_ENTRY_MODULES: dict[Recipe, tuple[str, ...]] = {
    "trainer": ("transformers.trainer", "peft"),
    "llamafactory": ("llamafactory.train.tuner",),
    "script": ("torch", "transformers"),
}


def _provides(prefix: Path, module: str) -> bool:
    top = site_packages(prefix) / module.partition(".")[0]
    return top.is_dir() or top.with_suffix(".py").is_file()


@dataclass
class Preparation:
    environment: Environment
    installer: Installer
    wheels: list[Sealed]
    extras: dict[str, set[str]]
    record: EnvironmentRecord
    redact: Callable[[str], str]
    recipes: list[Recipe] = field(default_factory=list)
    import_timeout: float = 0
    mounts: list[Mount] = field(default_factory=list)
    links: dict[Path, Path] = field(default_factory=dict)

    @property
    def prefix(self) -> Path:
        return self.installer.folder / "venv"

    @property
    def _user_prefix(self) -> Path:
        return self.installer.folder / "as-user"

    def _candidates(self) -> list[str]:
        lines = []
        for wheel in self.wheels:
            extras = ",".join(sorted(self.extras.get(wheel.candidate.name, ())))
            lines.append(f"{wheel.candidate.name}{f'[{extras}]' if extras else ''} @ {wheel.path.as_uri()}")
        return lines

    def _unknown_extra(self) -> str | None:
        # Installers only warn about this, and then install less than was asked for.
        for candidate in (wheel.candidate for wheel in self.wheels):
            for extra in self.extras.get(candidate.name, ()):
                if canonicalize_name(extra) not in candidate.extras:
                    return (
                        f"{candidate.filename} has no extra {extra!r}; it has {candidate.extras or 'none'}."
                    )
        return None

    def _install(
        self, python: Path, requirements: Sequence[str], excluded: Sequence[str] = ()
    ) -> Installation:
        try:
            locked = self.installer.resolve(python, requirements, excluded)
            self.installer.install(python, locked)
        except InstallError as error:
            return Installation(error=str(error))
        return Installation(error=self._unknown_extra(), lock=[entry.package for entry in locked])

    def _import(self, prefix: Path, lease: Lease, *, only_present: bool) -> list[ImportResult]:
        others = [
            *self.environment.imports,
            *(name for recipe in self.recipes for name in _ENTRY_MODULES[recipe]),
        ]
        modules = [name for wheel in self.wheels for name in wheel.candidate.modules]
        modules += [name for name in others if not only_present or _provides(prefix, name)]
        home = self.installer.folder / f"{prefix.name}-home"
        home.mkdir()
        variables = job_variables(self.environment, prefix, home) | lease_variables(lease)
        access = Access([*self.mounts, *writable(prefix, home)], lease.gpus)

        def python(words: list[str]) -> Outcome:
            start = self.installer.sandbox.invocation(
                [prefix / "bin/python", *words], variables, home, access
            )
            return run_to_end(start, self.import_timeout, lease.holds)

        return try_imports(python, list(dict.fromkeys(modules)), home, self.import_timeout, self.redact)

    def install(self) -> bool:
        """True if there is something to import."""
        python = self.installer.create(self.prefix)
        self.record.prefix, self.record.image = str(self.prefix), self.installer.sandbox.image
        candidates = {wheel.candidate.name for wheel in self.wheels}
        forks = [
            f
            for f in self.environment.replaces.values()
            if canonicalize_name(Requirement(f).name) not in candidates
        ]
        requirements = [*self._candidates(), *self.environment.requirements, *forks]
        replaced = list(self.environment.replaces)
        installation = self._install(python, requirements, replaced)
        # Only now is it known what a fork has brought: llamafactory-kt installs the module llamafactory.
        needs = dict.fromkeys(name for recipe in self.recipes for name in _NEEDS[recipe])
        if not installation.error and (
            lacking := [name for name in needs if not _provides(self.prefix, name)]
        ):
            installation = self._install(python, [*requirements, *lacking], replaced)
        self.record.installation = installation
        if installation.error:
            return False
        self.record.before = audit(self.prefix, self.wheels)
        if self.environment.as_user:
            self.record.as_user = self._install(self.installer.create(self._user_prefix), self._candidates())
        return True

    def check_imports(self, lease: Lease) -> bool:
        """True if jobs can run. A native module may open a GPU as it is imported, hence the lease."""
        record = self.record
        if not (record.installation and record.before):
            return False
        record.installation.imports = self._import(self.prefix, lease, only_present=False)
        if record.as_user and not record.as_user.error:
            record.as_user.imports = self._import(self._user_prefix, lease, only_present=True)
        damaged = record.before.differing or record.before.overlays
        return not damaged and not any(result.error for result in record.installation.imports)
