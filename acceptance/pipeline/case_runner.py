"""Takes one case from its lease to its last launch, beside its baseline."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from acceptance.checks.judge import case_facts, judge_case
from acceptance.contracts.plan import AGAIN, UNCACHED, CasePlan
from acceptance.contracts.verdict import CaseVerdict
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
from acceptance.scheduling.signals import checkpoint, halt
from acceptance.storage import read_evidence

_TIMED = {"perf.throughput", "baseline.drift"}


@dataclass(frozen=True)
class CaseRunner:
    request: Request
    journal: Journal
    applicant: Applicant
    baselines: Baselines
    adapters: Path
    resumed: Resumption | None = None

    @contextmanager
    def lease(self, subject: str, want: Want) -> Iterator[Lease]:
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

    def stop_if_rejected(self, plan: CasePlan) -> None:
        if self.request.fail_fast and self._verdict(plan).status == "rejected":
            halt(f"Stopped by --fail-fast, since case {plan.name} was rejected.")

    def _is_served(self, plan: CasePlan) -> bool:
        return any(
            one.serve and one.serve.adapter == plan.name for one in self.request.config.config.cases.values()
        )

    def _is_kept(self, plan: CasePlan) -> bool:
        """A baseline and an adapter that is to be served are not in a case's evidence."""
        if not self.resumed or plan.settings.baseline or self._is_served(plan):
            return False
        if kept := self.resumed.keep(plan, self.journal.record.identity_of(plan)):
            self.journal.record.notes.append(f"Case {plan.name} had passed already, and was not run again.")
        return kept

    def _train(self, case: CaseRun, baseline: CaseRun | None, head_start: HeadStart | None) -> None:
        """`baseline` is the same case on the last release."""
        both = [case, *([baseline] if baseline else [])]
        trained = case.train()
        if head_start and not head_start.stands():
            return
        if trained:
            case.deepen()
            if self._is_served(case.plan):
                case.copy_adapter(self.adapters / case.plan.name)
        if baseline:
            baseline.train()
        if not (trained and case.plan.settings.perf):
            return
        for each in both:
            each.measure()
        # Someone else's load can slow one launch. A slow wheel is slow twice.
        for each in both if self._failed(case.plan) & _TIMED else ():
            each.measure(AGAIN)
        for each in both if "perf.memory" in self._failed(case.plan) else ():
            each.measure(UNCACHED)
        if baseline and self._failed(case.plan) - _TIMED:
            baseline.deepen()

    def _adapter_for(self, ready: ReadyCase) -> Path | None:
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
            if self._is_kept(plan):
                return
            ensure_disk(ready.planned.case.needs.disk, ready.folder)
            adapter = self._adapter_for(ready)
            case, baseline = CaseRun(ready, preparation, journal), self.baselines.run_of(ready)
            with self.lease(plan.name, Want.of(ready.planned.case)) as granted:
                for each in filter(None, (case, baseline)):
                    each.use(granted)
                case.serve(adapter) if plan.settings.serve else self._train(case, baseline, head_start)
                if head_start and not head_start.stands():
                    return
                self.stop_if_rejected(plan)  # Before the next case can take these GPUs.
            if self.request.keep_checkpoints:
                case.keep_checkpoints()
        journal.progress.done(plan.name)
        remove(ready.folder)
