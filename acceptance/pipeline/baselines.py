"""The last release of a case whose speed is compared. It runs beside the candidates, under their lease."""

from dataclasses import replace

from acceptance.environment.preparation import Preparation
from acceptance.pipeline.case import CaseRun
from acceptance.pipeline.jobs import ReadyCase
from acceptance.pipeline.releases import NoReleaseError, Releases, Wanted
from acceptance.scheduling.leases import Lease
from acceptance.storage import BASELINE


class Baselines:
    def __init__(self, releases: Releases) -> None:
        self._releases = releases
        self._journal = releases.journal
        self._installed: dict[str, tuple[Preparation, Preparation]] = {}
        """By the first case that uses it: the candidates' environment, and the last release's."""
        self._fit: set[str] = set()

    def _install(self, key: str, candidates: Preparation, wanted: Wanted) -> None:
        if release := self._releases.prepare(key, candidates, wanted):
            self._installed[key] = candidates, release
            with self._journal.attempt(release.record):
                release.install()

    def install(self, candidates: Preparation, cases: list[ReadyCase]) -> None:
        keys: dict[Wanted, str] = {}
        for plan in (ready.plan for ready in cases if ready.plan.settings.baseline):
            wanted = Wanted.of(plan)
            try:
                if wanted not in keys:
                    self._install(plan.name, candidates, wanted)
            except NoReleaseError as lack:
                plan.no_baseline = str(lack)
            else:
                self._releases.add_case(plan, keys.setdefault(wanted, plan.name))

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

    def finish(self, candidates: Preparation, *, tidy: bool) -> None:
        for release in self._beside(candidates).values():
            release.finish(tidy=tidy)
            self._journal.save()

    def give_back(self) -> None:
        for _, release in self._installed.values():
            release.give_back()
