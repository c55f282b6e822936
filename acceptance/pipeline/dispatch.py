"""Decides what runs when: environments one after another, and their GPU cases side by side."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from threading import Thread

from acceptance.checks.judge import case_facts, judge_case
from acceptance.contracts.plan import CasePlan
from acceptance.environment.preparation import Preparation
from acceptance.environment.provenance import audit
from acceptance.errors import RunnerError
from acceptance.pipeline.case import CaseRun
from acceptance.pipeline.crew import Crew
from acceptance.pipeline.journal import Journal
from acceptance.pipeline.request import Request
from acceptance.pipeline.workspace import remove
from acceptance.planning.cases import PlannedCase
from acceptance.scheduling.leases import Applicant, Lease, lease
from acceptance.scheduling.needs import Want, ensure_disk
from acceptance.scheduling.signals import checkpoint, halt
from acceptance.storage import read_evidence

_LEAST_IMPORT_SECONDS = 300


@dataclass(frozen=True)
class ReadyCase:
    """A case whose model is there."""

    planned: PlannedCase
    plan: CasePlan
    model: Path
    folder: Path


@dataclass(frozen=True)
class Dispatcher:
    request: Request
    journal: Journal
    applicant: Applicant

    @contextmanager
    def _lease(self, subject: str, want: Want) -> Iterator[Lease]:
        on_wait = partial(self.journal.progress.stage, subject)
        with ExitStack() as held:
            with self.journal.span(subject, "wait"):
                granted = held.enter_context(lease(self.applicant, subject, want, on_wait))
            yield granted

    def _stop_if_rejected(self, plan: CasePlan) -> None:
        if self.request.fail_fast:
            record = self.journal.record.model_copy(update={"cases": [plan]})
            facts = case_facts(read_evidence(self.journal.output.folder, record), plan, plan.policy)
            if judge_case(facts).status == "rejected":
                halt(f"Stopped by --fail-fast, since case {plan.name} was rejected.")

    def _run_case(self, ready: ReadyCase, preparation: Preparation) -> None:
        plan, journal = ready.plan, self.journal
        with journal.attempt(plan):
            checkpoint()
            ensure_disk(ready.planned.case.needs.disk, ready.folder)
            plan.identity = journal.record.identity_of(plan)
            journal.save()
            case = CaseRun(ready.planned, plan, preparation, ready.model, ready.folder, journal)
            with self._lease(plan.name, Want.of(ready.planned.case)) as granted:
                case.run(granted)
                self._stop_if_rejected(plan)  # Before the next case can take these GPUs.
            if self.request.keep_checkpoints:
                case.keep_checkpoints()
        journal.progress.done(plan.name)
        remove(ready.folder)

    def _prepare(self, key: str, preparation: Preparation, cases: list[ReadyCase]) -> bool:
        subject = f"environment of {key}"
        preparation.recipes = [ready.plan.settings.recipe for ready in cases]
        preparation.import_timeout = max(
            _LEAST_IMPORT_SECONDS, *(ready.planned.case.stall for ready in cases)
        )
        with self.journal.span(subject, "install", "installing"):
            if not preparation.install():
                return False
        on_gpus = [ready.planned.case for ready in cases if ready.plan.settings.device == "cuda"]
        want = Want(1, min(case.needs.gpu_memory for case in on_gpus)) if on_gpus else Want(0)
        with self._lease(subject, want) as granted, self.journal.span(subject, "import", "importing"):
            return preparation.check_imports(granted)

    def _finish(self, preparation: Preparation, crew: Crew, jobs: list[Thread]) -> None:
        crew.wait(jobs)
        if preparation.record.before:
            preparation.record.after = audit(preparation.prefix, preparation.wheels)
        with suppress(RunnerError):
            preparation.give_back(tidy=True)
        remove(preparation.installer.folder)

    def _run_environment(
        self, key: str, preparation: Preparation, cases: list[ReadyCase], crew: Crew
    ) -> None:
        fit, jobs = False, []
        with self.journal.attempt(preparation.record):
            fit = self._prepare(key, preparation, cases)
        if not fit:
            self._stop_if_rejected(cases[0].plan)
        for ready in cases if fit else ():
            case = ready.planned.case
            if case.exclusive:
                crew.wait()
            # CPU cases take turns, since nothing keeps them off each other's cores.
            if case.exclusive or case.device == "cpu":
                self._run_case(ready, preparation)
            else:
                jobs.append(crew.start(partial(self._run_case, ready, preparation)))
        if jobs:
            crew.start(partial(self._finish, preparation, crew, jobs))
        else:
            self._finish(preparation, crew, jobs)

    def run(self, preparations: dict[str, Preparation], cases: list[ReadyCase]) -> None:
        with ExitStack() as loans, Crew() as crew:
            for key, preparation in preparations.items():
                if own := [ready for ready in cases if ready.plan.environment == key]:
                    loans.callback(preparation.give_back)
                    self._run_environment(key, preparation, own, crew)
