"""Runs the other side of each comparison, once the candidates' own launches have shown what is needed."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

from acceptance.checks.catalog import DECLARED
from acceptance.checks.judge import failed_checks
from acceptance.checks.sameness import is_unrepeatable, release_to_repeat, twins_to_repeat, wants_release
from acceptance.contracts.launch import Launch
from acceptance.contracts.plan import REPEAT, CasePlan
from acceptance.contracts.run import EnvironmentRecord
from acceptance.environment.preparation import Preparation
from acceptance.errors import RunnerError
from acceptance.pipeline.case import CaseRun
from acceptance.pipeline.case_runner import CaseRunner
from acceptance.pipeline.jobs import ReadyCase
from acceptance.pipeline.kept_sides import KeptSide
from acceptance.pipeline.releases import NoReleaseError, Releases, Wanted
from acceptance.pipeline.workspace import remove
from acceptance.scheduling.inventory import driver, inventory
from acceptance.scheduling.leases import Lease
from acceptance.scheduling.needs import Want
from acceptance.scheduling.signals import checkpoint
from acceptance.storage import BASELINE


@dataclass(frozen=True)
class _Due:
    """A case that is to run on a release."""

    ready: ReadyCase
    failed: set[str]
    """On the candidates."""

    def _any_failed(self, *kinds: str) -> bool:
        checks = (DECLARED[name] for name in self.failed if name in DECLARED)
        return any(check.depth in kinds or check.opt_in in kinds for check in checks)

    @property
    def is_deep(self) -> bool:
        return self._any_failed("full", "overfit")

    @property
    def is_timed(self) -> bool:
        return self._any_failed("perf")


class References:
    def __init__(self, runner: CaseRunner, releases: Releases, preparations: dict[str, Preparation]) -> None:
        self._runner = runner
        self._main = runner.journal
        self._releases = releases
        self._preparations = preparations

    def _first_launch(self, name: str) -> Launch | None:
        plan = next(plan for plan in self._main.record.cases if plan.name == name)
        return self._main.facts_of(plan).phase().launch

    def _hardware(self, name: str) -> str:
        """What a release must have run on, for its side to be used again."""
        launch = self._first_launch(name)
        nodes = ",".join(node.name for node in launch.nodes) if launch else ""
        return self._gpu_model(launch) or nodes or os.uname().nodename

    def _gpu_model(self, launch: Launch | None) -> str:
        """That of the GPUs on which the candidates made that launch."""
        if not (launch and launch.lease):
            return ""
        if launch.nodes:
            return launch.nodes[0].gpu_model or ""
        with driver():
            return next(
                (gpu.name for gpu in inventory(self._runner.request.host.gpus) if gpu.uuid in launch.lease),
                "",
            )

    @contextmanager
    def _leased(self, run: CaseRun, subject: str) -> Iterator[None]:
        model = self._gpu_model(self._first_launch(run.plan.name))
        want = replace(Want.of(run.planned.case), gpu_model=model)
        with self._runner.lease(subject, want, run.preparation) as granted:
            run.use(granted)
            yield

    # Other cases.

    def _repeat_twin(self, ready: ReadyCase) -> None:
        """Its environment has been given back, and is borrowed again with the same versions."""
        plan = ready.plan
        first = self._preparations[plan.environment]
        again = replace(
            first,
            environment=first.environment.model_copy(update={"as_user": False}),
            installer=self._releases.installer(first.environment),
            record=EnvironmentRecord(python=first.record.python, wheels=first.record.wheels),
            shared_pins=self._main.record.pins_of(plan.name),
        )
        with ExitStack() as borrowed:
            borrowed.callback(again.give_back)
            if not again.install():
                raise RunnerError("its environment could not be installed again.")
            remove(self._main.output.case(plan.name) / REPEAT)
            own = replace(ready, plan=plan.model_copy(), folder=ready.folder / REPEAT)
            run = CaseRun(own, again, self._main)
            with self._leased(run, plan.name):
                run.repeat()

    def _repeat_twins(self, cases: list[ReadyCase]) -> None:
        comparing = (ready.plan for ready in cases if ready.plan.policy.twins)
        names = {name for plan in comparing for name in twins_to_repeat(self._main.facts_of(plan))}
        for ready in (ready for ready in cases if ready.plan.name in names):
            try:
                self._repeat_twin(ready)
            except RunnerError as error:
                note = f"Case {ready.plan.name} could not be run a second time: {error}"
                self._main.record.notes.append(self._main.redact(note))

    # Releases.

    def _due(self, cases: list[ReadyCase]) -> Iterator[_Due]:
        """A failure is tried on the last release unasked, to tell a new fault from an old one."""
        open_cases = [ready for ready in cases if not ready.plan.settings.baseline]
        facts = {ready.plan.name: self._main.facts_of(ready.plan) for ready in open_cases}
        failed = {name: failed_checks(own) for name, own in facts.items()}
        if not self._runner.request.explains_failures:
            failed = {name: set() for name in failed}
        twins = {twin for name, own in facts.items() if "same.case" in failed[name] for twin in own.twins}
        for ready in (ready for ready in open_cases if not ready.plan.policy.forbids_releases):
            name = ready.plan.name
            if failed[name] or name in twins or wants_release(facts[name]):
                yield _Due(ready, failed[name])

    def _needs_repeat(self, plan: CasePlan, dues: list[_Due]) -> bool:
        """For the candidates' sake, or for that of another case on the release."""
        if release_to_repeat(self._main.facts_of(plan)):
            return True
        return any("same.case" in due.failed and plan.name in due.ready.plan.policy.twins for due in dues)

    def _launch(self, due: _Due, run: CaseRun, dues: list[_Due], *, is_kept: bool) -> None:
        plan = due.ready.plan
        with self._leased(run, self._releases.journal.subject(plan.name)):
            if plan.settings.serve:
                run.serve(self._runner.adapter_for(due.ready))
                return
            if not is_kept and not run.train():
                return
            if self._needs_repeat(plan, dues):
                run.repeat()
            if due.is_deep:
                run.deepen(layers=False)
            if due.is_timed:
                run.measure()
            if run.is_on_a_cluster:
                run.rebuild_layers()
                return
        run.rebuild_layers()

    def _run_case(self, due: _Due, own: CasePlan, release: Preparation, dues: list[_Due]) -> None:
        plan, journal = due.ready.plan, self._releases.journal
        ready = replace(due.ready, plan=own, folder=due.ready.folder / BASELINE)
        kept = KeptSide(ready, journal, self._hardware(plan.name))
        is_kept = not due.is_timed and kept.restore(self._runner.request.config, deep=due.is_deep)
        journal.save()
        if is_kept and (
            (journal.output.case(plan.name) / REPEAT).is_dir() or not self._needs_repeat(plan, dues)
        ):
            return
        self._launch(due, CaseRun(ready, release, journal), dues, is_kept=is_kept)
        if is_unrepeatable(self._main.facts_of(plan)):
            kept.forget()  # What was kept may be the odd one out.
        elif not due.is_timed:
            kept.keep(deep=due.is_deep)
        remove(ready.folder)

    def _install(self, release: Preparation, candidates: Preparation, failed: set[str]) -> bool:
        """Imports are checked only where the candidates' failed. Otherwise a job shows as much."""
        with_imports = bool(failed & {"env.imports", "env.as-user", "env.provenance"})
        if with_imports:
            release.must_declare = True
            release.environment.as_user = candidates.environment.as_user
        installed = release.install()
        return installed and (not with_imports or release.check_imports(Lease()))

    def _run_release(self, candidates: Preparation, wanted: Wanted, dues: list[_Due]) -> None:
        key, journal = dues[0].ready.plan.name, self._releases.journal
        with ExitStack() as borrowed:
            with self._main.span(journal.subject(f"environment of {key}"), "install", "installing"):
                release = self._releases.prepare(key, candidates, wanted)
                plans = [self._releases.add_case(due.ready.plan, key) for due in dues]
                if release is None:
                    return
                borrowed.callback(release.give_back)
                is_fit = False
                with journal.attempt(release.record):
                    is_fit = self._install(release, candidates, {name for due in dues for name in due.failed})
            for due, own in zip(dues, plans, strict=True):
                if is_fit and self._main.facts_of(due.ready.plan).started:
                    with journal.attempt(own):
                        self._run_case(due, own, release, dues)
            release.finish(tidy=any(map(journal.has_trained, plans)))
            journal.save()

    def run(self, cases: list[ReadyCase]) -> None:
        checkpoint()
        cases = [ready for ready in cases if any(ready.plan is plan for plan in self._main.record.cases)]
        self._repeat_twins(cases)
        groups: dict[tuple[str, Wanted], list[_Due]] = {}
        for due in self._due(cases):
            groups.setdefault((due.ready.plan.environment, Wanted.of(due.ready.plan)), []).append(due)
        for (environment, wanted), dues in groups.items():
            checkpoint()
            try:
                self._run_release(self._preparations[environment], wanted, dues)
            except NoReleaseError as lack:
                for due in dues:
                    due.ready.plan.no_baseline = str(lack)
