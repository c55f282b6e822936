"""Finds the release that a case is compared with, and installs it. Its evidence is a run of its own."""

import itertools
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from acceptance.cache import cache_folder
from acceptance.contracts.config import Environment
from acceptance.contracts.plan import CasePlan
from acceptance.contracts.run import EnvironmentRecord
from acceptance.environment.archives import Sealed, name_and_version
from acceptance.environment.candidates import best_fit
from acceptance.environment.from_index import fetch_release
from acceptance.environment.installer import Installer, InstallError
from acceptance.environment.kinship import is_same_project
from acceptance.environment.preparation import Preparation
from acceptance.errors import RunnerError
from acceptance.pipeline.journal import Journal
from acceptance.pipeline.sealing import Sealer
from acceptance.storage import BASELINE, Output


class NoReleaseError(Exception):
    """There is none to compare with."""


@dataclass(frozen=True)
class Wanted:
    pins: tuple[str, ...]
    """For any other candidate, it is the last release."""
    is_stated: bool
    """Whether the config asks for it, and so vouches for what the index has under that name."""

    @classmethod
    def of(cls, plan: CasePlan) -> "Wanted":
        baseline = plan.settings.baseline
        pins = baseline.releases if baseline else plan.policy.pins
        return cls(tuple(pins), bool(baseline or plan.policy.names_a_release))


class Releases:
    def __init__(
        self,
        main: Journal,
        folder: Path,
        installer: Callable[[Environment], Installer],
        fetcher: Callable[[Environment], Installer],
    ) -> None:
        self.installer = installer
        self._main = main
        self._folder = folder
        self._fetcher = fetcher
        self._serial = itertools.count()
        empty: dict[str, object] = {
            "candidates": [],
            "environments": {},
            "cases": [],
            "changes": {},
            "timeline": [],
            "notes": [],
        }
        record = main.record.model_copy(update=empty | {"source": "baseline"})
        self.journal = Journal(record, Output(main.output.folder / BASELINE), main.redact, main.progress)

    def _fetch(self, wheel: Sealed, pin: str | None, installer: Installer, *, is_stated: bool) -> Path | None:
        """The newest that is no newer than the candidate; for a candidate from the index, the one before."""
        candidate = wheel.candidate
        older = "<" if self._main.record.source == "index" else "<="
        line = pin or f"{candidate.name}{older}{Version(candidate.version).public}"
        try:
            return fetch_release(installer, line, cache_folder(), wheels_only=not is_stated)
        except InstallError as error:
            if pin:
                raise RunnerError(f"The release {pin} is not there: {error}", "Correct the case.") from None
            return None

    def last_wheel(self, wheel: Sealed, environment: Environment, *, is_stated: bool) -> tuple[str, Path]:
        """Returns the last release's version and its wheel, for reading."""
        path = self._fetch(wheel, None, self._fetcher(environment), is_stated=False)
        if path is None or path.suffix != ".whl":
            raise NoReleaseError("The index has no wheel of an earlier release.")
        try:
            is_kin = is_same_project(wheel.path, path)
        except (zipfile.BadZipFile, StopIteration):
            raise NoReleaseError(f"The index's {path.name} is not a valid wheel.") from None
        if not (is_stated or is_kin):
            raise NoReleaseError(f"The index's {path.name} does not look like this project.")
        return name_and_version(path.name)[1], path

    def _wheels(self, candidates: Preparation, wanted: Wanted) -> list[Sealed]:
        installer = self._fetcher(candidates.environment)
        pins = {canonicalize_name(Requirement(line).name): line for line in wanted.pins}
        for name in pins.keys() - {wheel.candidate.name for wheel in candidates.wheels}:
            raise RunnerError(f"The case names a release of {name}, which is no candidate.", "Correct it.")
        folder = self._folder / str(next(self._serial))
        folder.mkdir(parents=True)
        sealer = Sealer(folder, lambda _environment: installer)
        for wheel in candidates.wheels:
            name = canonicalize_name(wheel.candidate.name)
            path = self._fetch(wheel, pins.get(name), installer, is_stated=wanted.is_stated)
            if path is None:
                continue
            release = sealer.add(path)
            if not wanted.is_stated and (release.candidate.problems or not is_same_project(wheel.path, path)):
                raise NoReleaseError(
                    f"The index's {name} {release.candidate.version} does not look like this project, so it "
                    "was not run. If it is, state 'same-as: last-release'."
                )
        sealer.build_sdists([candidates.environment], lambda _stage: None)
        wheels = (entry for entry in sealer.sealed if entry.candidate.kind == "wheel")
        return [wheel for wheel in wheels if best_fit([wheel.path.name], installer.python)]

    def prepare(self, key: str, candidates: Preparation, wanted: Wanted) -> Preparation | None:
        """Returns one that is still to be installed, or None after the runner's trouble.

        `key` is the name of a case that uses it.
        """
        record = self.journal.record
        own = EnvironmentRecord(python=candidates.record.python, wheels=[])
        try:
            wheels = self._wheels(candidates, wanted)
            installer = self.installer(candidates.environment)
        except RunnerError as error:
            self.journal.note_trouble(own, error)
            record.environments[key] = own
            return None
        if not wheels:
            sdists = "" if wanted.is_stated else " An sdist counts only under 'same-as: last-release'."
            raise NoReleaseError(f"The index has no earlier release.{sdists}")
        record.environments[key] = own
        own.wheels = [wheel.candidate.filename for wheel in wheels]
        record.candidates += [wheel.candidate for wheel in wheels if wheel.candidate not in record.candidates]
        names = {wheel.candidate.name for wheel in candidates.wheels}
        stated = candidates.environment.requirements
        lines = [line for line in stated if canonicalize_name(Requirement(line).name) not in names]
        return replace(
            candidates,
            environment=candidates.environment.model_copy(update={"as_user": False, "requirements": lines}),
            installer=installer,
            wheels=wheels,
            record=own,
            # With the same dependencies where it can have them, a difference is the candidates' own.
            shared_pins=self._main.record.pins_of(key) or candidates.shared_pins,
            soft_pins=True,
            must_declare=False,
            changes={},
        )

    def add_case(self, plan: CasePlan, key: str) -> CasePlan:
        fresh = {"environment": key, "identity": None, "inputs": None, "audit": None}
        own = plan.model_copy(update=fresh)
        self.journal.record.cases.append(own)
        self.journal.save()
        return own
