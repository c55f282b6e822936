"""Decides what runs when: environments one after another, and their GPU cases side by side."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from threading import Thread

from acceptance.checks.judge import case_facts, judge_case
from acceptance.contracts.plan import AGAIN, UNCACHED, CasePlan
from acceptance.contracts.verdict import CaseVerdict
from acceptance.environment.preparation import Preparation
from acceptance.errors import RunnerError
from acceptance.pipeline.baselines import Baselines
from acceptance.pipeline.case import CaseRun
from acceptance.pipeline.crew import Crew
from acceptance.pipeline.head_start import HeadStart, is_worth_it
from acceptance.pipeline.jobs import ReadyCase
from acceptance.pipeline.journal import Journal
from acceptance.pipeline.request import Request
from acceptance.pipeline.workspace import remove
from acceptance.scheduling.leases import Applicant, Lease, lease
from acceptance.scheduling.needs import Want, ensure_disk
from acceptance.scheduling.signals import checkpoint, halt
from acceptance.storage import read_evidence

_LEAST_IMPORT_SECONDS = 300
_TIMED = {"perf.throughput", "baseline.drift"}


@dataclass(frozen=True)
class Dispatcher:
    request: Request
    journal: Journal
    applicant: Applicant
    baselines: Baselines
    adapters: Path

    @contextmanager
    def _lease(self, subject: str, want: Want) -> Iterator[Lease]:
        on_wait = partial(self.journal.progress.stage, subject)
        with ExitStack() as held:
            with self.journal.span(subject, "wait"):
                granted = held.enter_context(lease(self.applicant, subject, want, on_wait))
            yield granted

    def _verdict(self, plan: CasePlan) -> CaseVerdict:
        record = self.journal.record.model_copy(update={"cases": [plan]})
        return judge_case(case_facts(read_evidence(self.journal.output.folder, record), plan, plan.policy))

    def _failed(self, plan: CasePlan) -> set[str]:
        return {check.id for check in self._verdict(plan).checks if check.status == "failed"}

    def _stop_if_rejected(self, plan: CasePlan) -> None:
        if self.request.fail_fast and self._verdict(plan).status == "rejected":
            halt(f"Stopped by --fail-fast, since case {plan.name} was rejected.")

    def _train(self, case: CaseRun, twin: CaseRun | None, head_start: HeadStart | None) -> None:
        """`twin` is the same case on the last release."""
        both = [case, *([twin] if twin else [])]
        trained = case.train()
        if head_start and not head_start.stands():
            return
        if trained:
            case.deepen()
            serves = (other.serve for other in self.request.config.config.cases.values() if other.serve)
            if any(serve.adapter == case.plan.name for serve in serves):
                case.copy_adapter(self.adapters / case.plan.name)
        if twin:
            twin.train()
        if not (trained and case.plan.settings.perf):
            return
        for each in both:
            each.measure()
        # Someone else's load can slow one launch. A slow wheel is slow twice.
        for each in both if self._failed(case.plan) & _TIMED else ():
            each.measure(AGAIN)
        for each in both if "perf.memory" in self._failed(case.plan) else ():
            each.measure(UNCACHED)
        if twin and self._failed(case.plan) - _TIMED:
            twin.deepen()

    def _adapter_for(self, ready: ReadyCase) -> Path | None:
        if not (ready.plan.settings.serve and (trainer := ready.plan.settings.serve.adapter)):
            return None
        if not (self.adapters / trainer).is_dir():
            raise RunnerError(f"Case {trainer} did not train the adapter that is to be served.")
        return self.adapters / trainer

    def _run_case(
        self, ready: ReadyCase, preparation: Preparation, head_start: HeadStart | None = None
    ) -> None:
        plan, journal = ready.plan, self.journal
        with journal.attempt(plan):
            checkpoint()
            ensure_disk(ready.planned.case.needs.disk, ready.folder)
            adapter = self._adapter_for(ready)
            case, twin = CaseRun(ready, preparation, journal), self.baselines.twin_of(ready)
            with self._lease(plan.name, Want.of(ready.planned.case)) as granted:
                for each in filter(None, (case, twin)):
                    each.use(granted)
                case.serve(adapter) if plan.settings.serve else self._train(case, twin, head_start)
                if head_start and not head_start.stands():
                    return
                self._stop_if_rejected(plan)  # Before the next case can take these GPUs.
            if self.request.keep_checkpoints:
                case.keep_checkpoints()
        journal.progress.done(plan.name)
        remove(ready.folder)

    def _start_early(self, subject: str, preparation: Preparation, first: ReadyCase, crew: Crew) -> bool:
        """True if the environment is fit, and its first case is done."""
        with self.journal.span(subject, "install", "installing"):
            installed = preparation.install_as_last_time()
        if installed:
            head_start = HeadStart(subject, preparation, self.journal, crew)
            (folder := first.folder / "early").mkdir()
            self._run_case(replace(first, folder=folder), preparation, head_start)
            if head_start.stands():
                preparation.import_as_user(Lease())
                return True
        remove(self.journal.output.case(first.plan.name))
        first.plan.identity = first.plan.trouble = None
        preparation.start_over()
        return False

    def _prepare(self, subject: str, preparation: Preparation, cases: list[ReadyCase]) -> bool:
        with self.journal.span(subject, "install", "installing"):
            installed = preparation.install()
            self.baselines.install(preparation, cases)
        if not installed:
            return False
        on_gpus = [ready.planned.case for ready in cases if ready.plan.settings.device == "cuda"]
        want = Want(1, min(case.needs.gpu_memory for case in on_gpus)) if on_gpus else Want(0)
        with self._lease(subject, want) as granted, self.journal.span(subject, "import", "importing"):
            self.baselines.check_imports(preparation, granted)
            return preparation.check_imports(granted)

    def _finish(self, preparation: Preparation, crew: Crew, jobs: list[Thread]) -> None:
        crew.wait(jobs)
        self.baselines.finish(preparation)
        preparation.finish()
        remove(preparation.installer.folder)

    def _run_environment(
        self, key: str, preparation: Preparation, cases: list[ReadyCase], crew: Crew
    ) -> None:
        fit, jobs = False, []
        if any(ready.plan.settings.serve and ready.plan.settings.serve.adapter for ready in cases):
            crew.wait()
        subject, waiting = f"environment of {key}", cases
        preparation.recipes = [ready.plan.settings.recipe for ready in cases]
        preparation.import_timeout = max(
            _LEAST_IMPORT_SECONDS, *(ready.planned.case.stall for ready in cases)
        )
        with self.journal.attempt(preparation.record):
            if is_worth_it(cases) and self._start_early(subject, preparation, cases[0], crew):
                fit, waiting = True, cases[1:]
            else:
                fit = self._prepare(subject, preparation, cases)
        if not fit:
            self._stop_if_rejected(cases[0].plan)
        for ready in waiting if fit else ():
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
            loans.callback(self.baselines.give_back)
            for key, preparation in preparations.items():
                if own := [ready for ready in cases if ready.plan.environment == key]:
                    loans.callback(preparation.give_back)
                    self._run_environment(key, preparation, own, crew)
