"""Builds one environment: resolve, install, audit, import."""

import re
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from acceptance.contracts.config import Environment, Recipe
from acceptance.contracts.run import EnvironmentRecord, ImportResult, Installation
from acceptance.environment.archives import Sealed
from acceptance.environment.imports import try_imports
from acceptance.environment.installer import Installer, InstallError, Locked
from acceptance.environment.last_resolution import LastResolution
from acceptance.environment.mounts import Mount
from acceptance.environment.provenance import audit, site_packages
from acceptance.environment.requirements import (
    ENTRY_MODULES,
    candidate_lines,
    config_lines,
    recipe_needs,
    unknown_extra,
)
from acceptance.environment.sandbox import Access, writable
from acceptance.environment.store import Loan
from acceptance.environment.variables import job_variables, lease_variables
from acceptance.errors import RunnerError
from acceptance.scheduling.host_faults import host_lack
from acceptance.scheduling.leases import Lease
from acceptance.scheduling.lookout import Lookout
from acceptance.scheduling.processes import Outcome, run_to_end
from acceptance.storage import read_regular


def _pins(locked: list[Locked]) -> list[str]:
    return [entry.pin.partition(" ")[0] for entry in locked if " @ " not in entry.pin]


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
    shared_pins: list[str] = field(default_factory=list)
    pins_are_wishes: bool = False
    prefix: Path = field(init=False)
    installed_pins: list[str] = field(init=False, default_factory=list)
    _user_prefix: Path | None = field(init=False, default=None)
    _loans: list[Loan] = field(init=False, default_factory=list)

    @property
    def holds(self) -> list[int]:
        """For jobs to inherit: one that outlives a killed run must not write into the next run's loan."""
        return [loan.hold for loan in self._loans]

    @property
    def _last_resolution(self) -> LastResolution:
        extras = {name: sorted(own) for name, own in self.extras.items()}
        settings = [
            self.environment.model_dump(mode="json"),
            self.installer.python,
            sorted(set(self.recipes)),
            extras,
        ]
        return LastResolution(self.installer.root, self.wheels, settings)

    def _provides(self, prefix: Path, module: str) -> bool:
        top, base = site_packages(prefix) / module.partition(".")[0], self.installer.base
        inherited = base is not None and any(top.name in package.modules for package in base.packages)
        return inherited or top.is_dir() or top.with_suffix(".py").is_file()

    @property
    def torch_cuda(self) -> int | None:
        """The major version of CUDA that torch is built for."""
        inherited = self.installer.base.folders if self.installer.base and not self.record.image else []
        for site in (site_packages(self.prefix), *map(Path, inherited)):
            with suppress(OSError):
                match = re.search(
                    rb"^cuda\b.*['\"](\d+)\.", read_regular(site / "torch/version.py"), re.MULTILINE
                )
                return int(match[1]) if match else None
        return None

    def job_variables(self, prefix: Path, home: Path) -> dict[str, str]:
        base = self.installer.base
        return job_variables(self.environment, prefix, home, base.programs if base else None)

    def lease_variables(self, lease: Lease, *, serves: bool) -> dict[str, str]:
        numbered = serves or self._provides(self.prefix, "vllm")
        return lease_variables(lease, numbered=numbered, contained=bool(self.environment.container))

    def _is_candidate(self, entry: Locked) -> bool:
        return any(entry.package.name == wheel.candidate.name for wheel in self.wheels)

    def _resolve(self, additions: Sequence[str]) -> list[Locked]:
        lines = [
            *candidate_lines(self.wheels, self.extras),
            *config_lines(self.environment, self.wheels),
            *additions,
        ]
        replaced = list(self.environment.replaces)
        if not self.shared_pins:
            return self.installer.resolve(lines, replaced)
        try:
            return self.installer.resolve(lines, replaced, constraints=self.shared_pins)
        except InstallError as error:
            locked = self.installer.resolve(lines, replaced)  # If this fails too, the lock is not to blame.
            if self.pins_are_wishes:
                return locked
            raise RunnerError(
                f"The shared lock does not fit this machine: {error}",
                "Make the lock on a machine like this one, or run without it.",
            ) from None

    def _resolve_for_recipes(self) -> tuple[list[Locked], list[str], list[str]]:
        """The set; what was added for the recipes; and what they need that a fork in the set may bring."""
        locked = self._resolve([])
        names = [entry.package.name for entry in locked]
        lacking = [
            need for need in recipe_needs(self.recipes, self.environment, self.wheels) if need not in names
        ]
        # llamafactory-kt installs the module llamafactory.
        doubtful = [need for need in lacking if any(need in name.split("-") for name in names)]
        added = [need for need in lacking if need not in doubtful]
        return self._resolve(added) if added else locked, added, doubtful

    def pins(self) -> list[str]:
        """The versions that `install` would choose now. It installs nothing."""
        return _pins(self._resolve_for_recipes()[0])

    def _put_in_place(self, locked: list[Locked], *, build: bool = True) -> Path:
        dependencies = [e for e in locked if not (self._is_candidate(e) or e.package.inherited)]
        self._loans.append(loan := Loan(self.installer, dependencies, build=build))
        self.installer.install(loan.prefix / "bin/python", [e for e in locked if self._is_candidate(e)])
        if base := self.installer.base:  # Last, so that uv never sees the base.
            base.attach(loan.prefix, {entry.package.name for entry in locked if entry.package.inherited})
        return loan.prefix

    def _installation(self, install: Callable[[], list[Locked]]) -> Installation:
        try:
            lock = [entry.package for entry in install()]
        except InstallError as error:
            return Installation(error=str(error))
        return Installation(error=unknown_extra(self.wheels, self.extras), lock=lock)

    def _install_for_jobs(self) -> list[Locked]:
        locked, added, doubtful = self._resolve_for_recipes()
        self.prefix = self._put_in_place(locked)
        if lacking := [need for need in doubtful if not self._provides(self.prefix, need)]:
            locked = self._resolve([*added, *lacking])
            self.prefix = self._put_in_place(locked)
        self.installed_pins = _pins(locked)
        if not (lacking or self.environment.inherit):
            self._last_resolution.remember([entry for entry in locked if not self._is_candidate(entry)])
        return locked

    def _install_as_user(self) -> list[Locked]:
        locked = self.installer.resolve(candidate_lines(self.wheels, self.extras))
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
        if not (locked := self._last_resolution.recall()):
            return False
        try:
            self.prefix = self._put_in_place(locked, build=False)
        except (LookupError, InstallError):
            return False
        return self._note(self._installation(lambda: locked))

    def confirm(self) -> bool:
        """Whether the index resolves it in the same way today."""
        today = self._installation(lambda: self._resolve_for_recipes()[0])
        if confirmed := self.record.installation is not None and today.lock == self.record.installation.lock:
            self._add_as_user()
        return confirmed

    def start_over(self) -> None:
        self.give_back()
        self.record.installation = self.record.before = self.record.as_user = self._user_prefix = None

    def _import(self, prefix: Path, lease: Lease, *, only_present: bool) -> list[ImportResult]:
        others = [
            *self.environment.imports,
            *(name for recipe in self.recipes for name in ENTRY_MODULES[recipe]),
        ]
        modules = [name for wheel in self.wheels for name in wheel.candidate.modules]
        modules += [name for name in others if not only_present or self._provides(prefix, name)]
        home = Path(tempfile.mkdtemp(dir=self.installer.folder))
        variables = self.job_variables(prefix, home) | self.lease_variables(lease, serves=False)
        access = Access([*self.mounts, *writable(prefix, home)], lease.gpus)

        def python(words: list[str]) -> Outcome:
            start = self.installer.sandbox.invocation(
                [prefix / "bin/python", *words], variables, home, access
            )
            outcome = run_to_end(start, self.import_timeout, [*lease.holds, *self.holds])
            lookout, output = Lookout(lease, self.torch_cuda), outcome.output
            if outcome.exit_code and (trouble := host_lack(output) or lookout.excuse(output, afresh=True)):
                raise RunnerError(trouble)
            return outcome

        return try_imports(python, list(dict.fromkeys(modules)), home, self.import_timeout, self.redact)

    def import_for_jobs(self, lease: Lease) -> bool:
        """True if jobs can run. A native module may open a GPU as it is imported, hence the lease."""
        installation, files = self.record.installation, self.record.before
        if not (installation and files):
            return False
        installation.imports = self._import(self.prefix, lease, only_present=False)
        return not (files.differing or files.overlays or any(result.error for result in installation.imports))

    def import_as_user(self, lease: Lease) -> None:
        as_user, pinned = self.record.as_user, self.record.installation
        if as_user and pinned and self._user_prefix and not as_user.error:
            same = self._user_prefix == self.prefix
            as_user.imports = (
                pinned.imports if same else self._import(self._user_prefix, lease, only_present=True)
            )

    def check_imports(self, lease: Lease) -> bool:
        fit = self.import_for_jobs(lease)
        self.import_as_user(lease)
        return fit

    def finish(self) -> None:
        """After the jobs."""
        if self.record.before:
            self.record.after = audit(self.prefix, self.wheels)
        with suppress(RunnerError):
            self.give_back(tidy=True)

    def give_back(self, *, tidy: bool = False) -> None:
        while self._loans:
            self._loans.pop().give_back(tidy=tidy)
