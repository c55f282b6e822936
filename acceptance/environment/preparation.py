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
from acceptance.environment.provenance import audit, site_packages
from acceptance.environment.variables import job_variables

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

    @property
    def prefix(self) -> Path:
        return self.installer.folder / "venv"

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

    def _import(self, prefix: Path, *, only_present: bool) -> list[ImportResult]:
        others = [
            *self.environment.imports,
            *(name for recipe in self.recipes for name in _ENTRY_MODULES[recipe]),
        ]
        modules = [name for wheel in self.wheels for name in wheel.candidate.modules]
        modules += [name for name in others if not only_present or _provides(prefix, name)]
        home = prefix.with_name(f"{prefix.name}-home")
        home.mkdir()
        variables = job_variables(self.environment, prefix, home)
        python = prefix / "bin" / "python"
        return try_imports(
            python, list(dict.fromkeys(modules)), variables, home, self.import_timeout, self.redact
        )

    def prepare(self, on_stage: Callable[[str], None]) -> bool:
        """Fills in the record. True if jobs can run."""
        on_stage("installing")
        python = self.installer.create(self.prefix)
        self.record.prefix = str(self.prefix)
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
        on_stage("importing")
        installation.imports = self._import(self.prefix, only_present=False)
        if self.environment.as_user:
            on_stage("installing without the config's pins")
            self._prepare_as_user()
        damaged = self.record.before.differing or self.record.before.overlays
        return not damaged and not any(result.error for result in installation.imports)

    def _prepare_as_user(self) -> None:
        prefix = self.installer.folder / "as-user"
        installation = self._install(self.installer.create(prefix), self._candidates())
        if not installation.error:
            installation.imports = self._import(prefix, only_present=True)
        self.record.as_user = installation
