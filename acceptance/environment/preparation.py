"""Takes one environment through its stages, and records each: install, audit, import."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from acceptance.contracts.config import Environment, Recipe
from acceptance.contracts.plan import FileAudit
from acceptance.contracts.run import EnvironmentRecord, ImportResult, Installation
from acceptance.environment.archives import Sealed
from acceptance.environment.changes import Function
from acceptance.environment.imports import try_imports
from acceptance.environment.installer import BuildError, Installer, InstallError, Locked
from acceptance.environment.mounts import Mount
from acceptance.environment.provenance import audit
from acceptance.environment.requirements import ENTRY_MODULES, recipe_needs, unknown_extra
from acceptance.environment.resolver import Resolver, pins_of
from acceptance.environment.runtime import Runtime
from acceptance.environment.store import CachedEnvironment
from acceptance.environment.undeclared import UndeclaredSearch
from acceptance.errors import RunnerError
from acceptance.scheduling.leases import Lease


@dataclass
class Preparation:
    environment: Environment
    installer: Installer
    wheels: list[Sealed]
    extras: dict[str, set[str]]
    record: EnvironmentRecord
    redact: Callable[[str], str]
    recipes: list[Recipe] = field(default_factory=list)
    images: bool = False
    import_timeout: float = 0
    mounts: list[Mount] = field(default_factory=list)
    links: dict[Path, Path] = field(default_factory=dict)
    shared_pins: list[str] = field(default_factory=list)
    soft_pins: bool = False
    script_imports: list[str] = field(default_factory=list)
    """The import statements of the cases' scripts."""
    must_declare: bool = True
    """Whether the wheels must declare what they need."""
    changes: "Mapping[str, Future[list[Function]]]" = field(default_factory=dict)
    """By each wheel's hash: the functions that differ from the last release's."""
    prefix: Path = field(init=False)
    installed_pins: list[str] = field(init=False, default_factory=list)
    _user_prefix: Path | None = field(init=False, default=None)
    _cached: list[CachedEnvironment] = field(init=False, default_factory=list)

    @property
    def holds(self) -> list[int]:
        """For jobs to inherit: one that outlives a killed run must not write into the next run's."""
        return [cached.hold for cached in self._cached]

    @property
    def resolver(self) -> Resolver:
        return Resolver(
            self.environment,
            self.installer,
            self.wheels,
            self.extras,
            self.recipes,
            self.shared_pins,
            self.soft_pins,
            images=self.images,
        )

    @property
    def runtime(self) -> Runtime:
        has_torch = any("torch" in wheel.candidate.modules for wheel in self.wheels)
        return Runtime(self.environment, self.installer, self.prefix, self.mounts, self.holds, has_torch)

    def changed_in(self, wheel: Sealed) -> list[Function]:
        search = self.changes.get(wheel.candidate.sha256)
        return search.result() if search else []

    def _is_candidate(self, entry: Locked) -> bool:
        return any(entry.package.name == wheel.candidate.name for wheel in self.wheels)

    def pins(self) -> list[str]:
        """The versions that `install` would choose now. It installs nothing."""
        return self.resolver.versions()

    def _put_in_place(self, locked: list[Locked], *, build: bool = True) -> Path:
        dependencies = [e for e in locked if not (self._is_candidate(e) or e.package.inherited)]
        self._cached.append(cached := CachedEnvironment(self.installer, dependencies, build=build))
        candidates = [entry for entry in locked if self._is_candidate(entry)]
        self.installer.install_candidates(cached.prefix / "bin/python", candidates)
        if base := self.installer.base:  # Last, so that uv never sees the base.
            inherited = {entry.package.name for entry in locked if entry.package.inherited}
            base.attach(
                cached.prefix, inherited, {m for wheel in self.wheels for m in wheel.candidate.modules}
            )
        return cached.prefix

    def _installation(self, install: Callable[[], list[Locked]]) -> Installation:
        try:
            lock = [entry.package for entry in install()]
        except BuildError as error:  # Candidates are wheels by now, so it is a dependency.
            raise RunnerError(
                f"A dependency does not build on this host: {error}",
                "Install what its build needs, put its wheel under 'find-links', or use 'inherit'.",
            ) from None
        except InstallError as error:
            return Installation(error=str(error))
        return Installation(error=unknown_extra(self.wheels, self.extras), lock=lock)

    def _install_for_jobs(self) -> list[Locked]:
        locked, added, doubtful = self.resolver.for_recipes()
        self.prefix = self._put_in_place(locked)
        if lacking := [need for need in doubtful if not self.runtime.provides(need)]:
            locked = self.resolver.resolve([*added, *lacking])
            self.prefix = self._put_in_place(locked)
        self.installed_pins = pins_of(locked)
        if not (lacking or self.environment.inherit):
            self.resolver.last.remember([entry for entry in locked if not self._is_candidate(entry)])
        return locked

    def _install_as_user(self) -> list[Locked]:
        locked = self.resolver.as_user()
        same = self.record.installation and self.record.installation.lock == [e.package for e in locked]
        self._user_prefix = self.prefix if same else self._put_in_place(locked)
        return locked

    def _note(self, installation: Installation) -> bool:
        self.record.image, self.record.installation = self.installer.sandbox.image, installation
        if not installation.error:
            self.record.prefix, self.record.before = str(self.prefix), audit(self.prefix, self.wheels)
        return not installation.error

    def _add_as_user(self) -> None:
        if self.environment.as_user:
            self.record.as_user = self._installation(self._install_as_user)

    def install(self) -> bool:
        """True if there is something to import."""
        if installed := self._note(self._installation(self._install_for_jobs)):
            self._add_as_user()
        return installed

    def install_as_last_time(self) -> bool:
        """Without asking the index, if the dependencies are still in the store. `confirm` must follow."""
        if not (locked := self.resolver.last.recall()):
            return False
        try:
            self.prefix = self._put_in_place(locked, build=False)
        except (LookupError, InstallError):
            return False
        return self._note(self._installation(lambda: locked))

    def confirm(self) -> bool:
        """Whether the index resolves it in the same way today."""
        today = self._installation(lambda: self.resolver.for_recipes()[0])
        if confirmed := self.record.installation is not None and today.lock == self.record.installation.lock:
            self._add_as_user()
        return confirmed

    def start_over(self) -> None:
        self.give_back()
        self.record.installation = self.record.before = self.record.as_user = self._user_prefix = None

    @property
    def _named_modules(self) -> list[str]:
        return [*self.environment.imports, *(name for one in self.recipes for name in ENTRY_MODULES[one])]

    def _undeclared(self, lease: Lease) -> ImportResult | None:
        home = self.runtime.new_home()
        python = partial(self.runtime.python, home, lease, self.import_timeout)
        lines = [
            *self.environment.requirements,
            *recipe_needs(self.recipes, self.environment, self.wheels, images=self.images),
        ]
        asked_for = {canonicalize_name(Requirement(line).name) for line in lines}
        lock = self.record.installation.lock if self.record.installation else []
        platform = {package.name for package in lock if package.inherited} - asked_for
        candidates = [wheel.candidate for wheel in self.wheels]
        search = UndeclaredSearch(self.environment, candidates, platform, python, home)
        used = [*(f"import {name}" for name in self._named_modules), *self.script_imports]
        found = search.search(self.extras, used)
        return found and found.model_copy(update={"error": self.redact(found.error or "")})

    def _import(self, prefix: Path, lease: Lease, *, only_present: bool) -> list[ImportResult]:
        runtime, timeout = replace(self.runtime, prefix=prefix), self.import_timeout
        modules = [name for wheel in self.wheels for name in wheel.candidate.modules]
        modules += [name for name in self._named_modules if not only_present or runtime.provides(name)]
        python = partial(runtime.python, home := runtime.new_home(), lease, timeout)
        return try_imports(python, list(dict.fromkeys(modules)), home, timeout, self.redact)

    def import_for_jobs(self, lease: Lease) -> bool:
        """True if jobs can run."""
        installation, files = self.record.installation, self.record.before
        if not (installation and files):
            return False
        imports = self._import(self.prefix, lease, only_present=False)
        if self.must_declare and not any(result.error for result in imports):
            imports += filter(None, [self._undeclared(lease)])
        installation.imports = imports
        return not (files.differing or files.overlays or any(result.error for result in imports))

    def import_as_user(self, lease: Lease) -> bool:
        """False if an import fails that another lease could change."""
        as_user, pinned = self.record.as_user, self.record.installation
        if as_user and pinned and self._user_prefix and not as_user.error:
            same = self._user_prefix == self.prefix
            as_user.imports = (
                pinned.imports if same else self._import(self._user_prefix, lease, only_present=True)
            )
            return same or not any(result.error for result in as_user.imports or ())
        return True

    def check_imports(self, lease: Lease) -> bool:
        fit = self.import_for_jobs(lease)
        self.import_as_user(lease)
        return fit

    def audit_now(self) -> FileAudit:
        return audit(self.prefix, self.wheels)

    def audit_again(self) -> None:
        """After the jobs, also those of a cancelled run: the cases that ended can then be kept."""
        if self.record.before and not self.record.after:
            self.record.after = self.audit_now()

    def finish(self, *, tidy: bool) -> None:
        """`tidy` compiles a new environment for the next run, which would otherwise do that itself."""
        self.audit_again()
        with suppress(RunnerError):
            self.give_back(tidy=tidy)

    def give_back(self, *, tidy: bool = False) -> None:
        while self._cached:
            self._cached.pop().give_back(tidy=tidy)
