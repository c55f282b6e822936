"""The last release, installed beside the candidates. Its evidence is a run of its own, in baseline/."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from acceptance.cache import cache_folder
from acceptance.contracts.config import Environment
from acceptance.contracts.performance import Baseline
from acceptance.contracts.run import EnvironmentRecord
from acceptance.environment.archives import Sealed
from acceptance.environment.candidates import best_fit
from acceptance.environment.from_index import fetch_release
from acceptance.environment.installer import Installer, InstallError
from acceptance.environment.preparation import Preparation
from acceptance.errors import RunnerError
from acceptance.pipeline.case import CaseRun
from acceptance.pipeline.jobs import ReadyCase
from acceptance.pipeline.journal import Journal
from acceptance.pipeline.sealing import Sealer
from acceptance.scheduling.leases import Lease
from acceptance.storage import BASELINE, Output


class Baselines:
    def __init__(
        self,
        main: Journal,
        folder: Path,
        installer: Callable[[Environment], Installer],
        fetcher: Callable[[Environment], Installer],
    ) -> None:
        self._fetcher = fetcher
        self._main, self._folder, self._installer, self._serial = main, folder, installer, itertools.count()
        empty: dict[str, object] = {
            "candidates": [],
            "environments": {},
            "cases": [],
            "timeline": [],
            "notes": [],
        }
        record = main.record.model_copy(update=empty | {"source": "baseline"})
        self._journal = Journal(record, Output(main.output.folder / BASELINE), main.redact, main.progress)
        self._installed: dict[str, tuple[Preparation, Preparation]] = {}
        """By the first case that uses it: the candidates' environment, and the last release's."""
        self._fit: set[str] = set()

    def _releases(self, candidates: Preparation, asked: Baseline, installer: Installer) -> list[Sealed]:
        """The newest that is no newer than the candidate; for a candidate from the index, the one before."""
        named = {canonicalize_name(Requirement(line).name): line for line in asked.releases}
        older = "<" if self._main.record.source == "index" else "<="
        (folder := self._folder / str(next(self._serial))).mkdir(parents=True)
        sealer = Sealer(folder, lambda _environment: installer)
        for candidate in (wheel.candidate for wheel in candidates.wheels):
            wanted = named.pop(canonicalize_name(candidate.name), None)
            try:
                line = wanted or f"{candidate.name}{older}{Version(candidate.version).public}"
                sealer.add(fetch_release(installer, line, cache_folder()))
            except InstallError as error:
                if wanted:
                    raise RunnerError(
                        f"The baseline {wanted} is not there: {error}", "Correct 'releases'."
                    ) from None
        if named:
            raise RunnerError(
                f"The baseline names {next(iter(named))}, which is no candidate.", "Correct 'releases'."
            )
        sealer.build_sdists([candidates.environment], lambda _stage: None)
        return [
            e
            for e in sealer.sealed
            if e.candidate.kind == "wheel" and best_fit([e.path.name], installer.python)
        ]

    def _install(self, key: str, candidates: Preparation, asked: Baseline) -> bool:
        """False if no candidate has been released before."""
        record = self._journal.record
        own = record.environments[key] = EnvironmentRecord(python=candidates.record.python, wheels=[])
        with self._journal.attempt(own):
            installer = self._installer(candidates.environment)
            if not (wheels := self._releases(candidates, asked, self._fetcher(candidates.environment))):
                return False
            own.wheels = [wheel.candidate.filename for wheel in wheels]
            record.candidates += [
                wheel.candidate for wheel in wheels if wheel.candidate not in record.candidates
            ]
            # With the same dependencies where it can have them, a difference is the candidates' own.
            names = {wheel.candidate.name for wheel in candidates.wheels}
            pins = [pin for pin in candidates.installed_pins if pin.partition("==")[0] not in names]
            lines = [
                line
                for line in candidates.environment.requirements
                if canonicalize_name(Requirement(line).name) not in names
            ]
            release = replace(
                candidates,
                environment=candidates.environment.model_copy(
                    update={"as_user": False, "requirements": lines}
                ),
                installer=installer,
                wheels=wheels,
                record=own,
                shared_pins=pins,
                soft_pins=True,
                must_declare=False,
            )
            self._installed[key] = candidates, release
            release.install()
        return True

    def install(self, candidates: Preparation, cases: list[ReadyCase]) -> None:
        keys: dict[tuple[str, ...], str | None] = {}
        for plan in (ready.plan for ready in cases):
            if (asked := plan.settings.baseline) is None:
                continue
            if (releases := tuple(asked.releases)) not in keys:
                keys[releases] = plan.name if self._install(plan.name, candidates, asked) else None
            if key := keys[releases]:
                self._journal.record.cases.append(plan.model_copy(update={"environment": key}))
                self._journal.save()
            else:
                plan.no_baseline = "The index has no earlier release."

    def _beside(self, candidates: Preparation) -> dict[str, Preparation]:
        return {key: release for key, (own, release) in list(self._installed.items()) if own is candidates}

    def check_imports(self, candidates: Preparation, lease: Lease) -> bool:
        """False if one that was installed does not import."""
        due = {key: one for key, one in self._beside(candidates).items() if one.record.before}
        for key in due.keys() - self._fit:
            with self._journal.attempt(due[key].record):
                if due[key].check_imports(lease):
                    self._fit.add(key)
        return due.keys() <= self._fit

    def run_of(self, ready: ReadyCase) -> CaseRun | None:
        for plan in self._journal.record.cases:
            if plan.name == ready.plan.name and plan.environment in self._fit:
                plan.model = ready.plan.model
                baseline = replace(ready, plan=plan, folder=ready.folder / BASELINE)
                return CaseRun(baseline, self._installed[plan.environment][1], self._journal)
        return None

    def finish(self, candidates: Preparation) -> None:
        for release in self._beside(candidates).values():
            release.finish()
            self._journal.save()

    def give_back(self) -> None:
        for _, release in self._installed.values():
            release.give_back()
