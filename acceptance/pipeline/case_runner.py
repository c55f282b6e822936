"""Takes one case from its lease to its last launch, beside its baseline."""

from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from acceptance.checks.judge import judge_case
from acceptance.checks.sameness import release_to_repeat
from acceptance.contracts.config import Case
from acceptance.contracts.plan import AGAIN, UNCACHED, CasePlan
from acceptance.contracts.verdict import CaseVerdict
from acceptance.environment.inputs import changed_input
from acceptance.environment.preparation import Preparation
from acceptance.errors import RunnerError
from acceptance.pipeline.baselines import Baselines
from acceptance.pipeline.case import CaseRun
from acceptance.pipeline.head_start import HeadStart
from acceptance.pipeline.jobs import ReadyCase
from acceptance.pipeline.journal import Journal
from acceptance.pipeline.request import Request
from acceptance.pipeline.resuming import Resumption
from acceptance.pipeline.workspace import remove
from acceptance.scheduling.leases import Applicant, Lease, lease
from acceptance.scheduling.needs import Want, ensure_disk
from acceptance.scheduling.signals import checkpoint, halt, shielded
from acceptance.scheduling.slurm.queueing import allocate

_TIMED = {"perf.throughput", "baseline.drift"}


def _ensure_standing(head_start: HeadStart | None, *, wait: bool = False) -> None:
    if head_start and (not head_start.stands() if wait else head_start.has_fallen):
        raise RunnerError("The environment did not pass its checks.")


@contextmanager
def _one_thread() -> Iterator[Executor]:
    pool = ThreadPoolExecutor(1)
    try:
        yield pool
    finally:
        with shielded():  # It notices a cancellation by itself, and must be left to clean up.
            pool.shutdown()


@dataclass(frozen=True)
class CaseRunner:
    request: Request
    journal: Journal
    applicant: Applicant
    baselines: Baselines
    adapters: Path
    resumed: Resumption | None = None

    @contextmanager
    def lease(
        self, subject: str, want: Want, preparation: Preparation, watch: Callable[[], None] = lambda: None
    ) -> Iterator[Lease]:
        def on_wait(stage: str) -> None:
            watch()
            self.journal.progress.stage(subject, stage)

        if self.request.executor == "slurm":
            python, folder = preparation.prefix / "bin/python", preparation.runtime.new_home()
            asked = allocate(self.applicant, self.request.host.slurm, want, python, folder, on_wait)
        else:
            asked = lease(self.applicant, subject, want, on_wait)
        with ExitStack() as held:
            with self.journal.span(subject, "wait"):
                granted = held.enter_context(asked)
            yield granted

    def _verdict(self, plan: CasePlan) -> CaseVerdict:
        return judge_case(self.journal.facts_of(plan))

    def _failed(self, plan: CasePlan) -> set[str]:
        return {check.id for check in self._verdict(plan).checks if check.status == "failed"}

    def stop_if_rejected(self, plan: CasePlan) -> None:
        if self.request.fail_fast and self._verdict(plan).status == "rejected":
            halt(f"Stopped by --fail-fast, since case {plan.name} was rejected.")

    @property
    def _chosen(self) -> dict[str, Case]:
        """A resumed run also has the cases that an earlier try passed, only to keep them."""
        return self.request.config.with_needed(self.request.cases)

    def _is_served(self, plan: CasePlan) -> bool:
        return any(one.serve and one.serve.adapter == plan.name for one in self._chosen.values())

    def _is_kept(self, ready: ReadyCase) -> bool:
        """An adapter that is to be served is not in its case's evidence."""
        plan, record = ready.plan, self.journal.record
        if not self.resumed or self._is_served(plan):
            return False

        def is_stale(before: CasePlan) -> str | None:
            return changed_input(before, record.run_id, ready.planned, self.request.config, resuming=True)

        if not self.resumed.keep(plan, record.identity_of(plan), is_stale):
            return False
        if plan.settings.baseline and self._verdict(plan).status != "passed":  # There is a newer release.
            self.resumed.discard(plan)
            return False
        record.notes.append(f"Case {plan.name} had passed already, and was not run again.")
        return True

    def _leave_out(self, plan: CasePlan) -> None:
        record = self.journal.record
        record.cases = [other for other in record.cases if other is not plan]
        record.partial = True
        record.notes.append(f"Case {plan.name} has changed since it passed, and --case does not name it.")

    def _train(
        self, case: CaseRun, baseline: CaseRun | None, head_start: HeadStart | None, beside: Executor
    ) -> Future[None]:
        """`baseline` is the same case on the last release. The layers may still be under way at the end."""
        trained = case.train()
        _ensure_standing(head_start, wait=True)
        layers = beside.submit(case.rebuild_layers)
        if case.is_on_a_cluster:  # The steps of one allocation take turns.
            layers.result()
        if trained:
            case.deepen(layers=False)
            if self._is_served(case.plan):
                case.copy_adapter(self.adapters / case.plan.name)
        if baseline:
            self._train_baseline(case, baseline)
        if trained and case.plan.settings.perf:
            layers.result()
            self._measure(case, baseline)
        return layers

    def _train_baseline(self, case: CaseRun, baseline: CaseRun) -> None:
        if baseline.train() and release_to_repeat(self.journal.facts_of(case.plan)):
            baseline.repeat()

    def _measure(self, case: CaseRun, baseline: CaseRun | None) -> None:
        both = [case, *([baseline] if baseline else [])]
        for each in both:
            each.measure()
        # Someone else's load can slow one launch. A slow wheel is slow twice.
        for each in both if self._failed(case.plan) & _TIMED else ():
            each.measure(AGAIN)
        for each in both if "perf.memory" in self._failed(case.plan) else ():
            each.measure(UNCACHED)
        if baseline and self._failed(case.plan) - _TIMED:
            baseline.deepen()

    def adapter_for(self, ready: ReadyCase) -> Path | None:
        if not (ready.plan.settings.serve and (trainer := ready.plan.settings.serve.adapter)):
            return None
        if not (self.adapters / trainer).is_dir():
            raise RunnerError(f"Case {trainer} did not train the adapter that is to be served.")
        return self.adapters / trainer

    def run_case(
        self, ready: ReadyCase, preparation: Preparation, head_start: HeadStart | None = None
    ) -> None:
        plan, journal = ready.plan, self.journal
        with journal.attempt(plan):
            checkpoint()
            baseline = self.baselines.run_of(ready)
            if self._is_kept(ready):
                return
            if plan.name not in self._chosen:
                self._leave_out(plan)
                return
            ready.folder.mkdir(exist_ok=True)
            ensure_disk(ready.planned.case.needs.disk, ready.folder)
            adapter = self.adapter_for(ready)
            case = CaseRun(ready, preparation, journal)
            watch, layers = partial(_ensure_standing, head_start), None
            with (
                ExitStack() as warm,
                _one_thread() as beside,
                self.lease(plan.name, Want.of(ready.planned.case), preparation, watch) as granted,
            ):
                for each in filter(None, (case, baseline)):
                    each.use(granted, watch)
                if plan.settings.serve:
                    case.serve(adapter)
                else:
                    warm.enter_context(case.awaiting_layers())
                    layers = self._train(case, baseline, head_start, beside)
                watch(wait=True)
                self.stop_if_rejected(plan)  # Before the next case can take these GPUs.
            if layers:
                layers.result()
                self.stop_if_rejected(plan)
            plan.audit = preparation.audit_now()
            if self.request.keep_checkpoints:
                case.keep_checkpoints()
        journal.progress.done(plan.name)
        remove(ready.folder)
