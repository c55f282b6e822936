"""Decides what runs when: environments one after another, and their GPU cases side by side."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from threading import Thread

from acceptance.environment.names import doubtful, misspelt
from acceptance.environment.preparation import Preparation
from acceptance.errors import RunnerError, UsageError
from acceptance.pipeline.case_runner import CaseRunner
from acceptance.pipeline.head_start import HeadStart, is_worth_it
from acceptance.pipeline.jobs import ReadyCase
from acceptance.pipeline.task_group import TaskGroup
from acceptance.pipeline.tiny_models import build_tiny_models
from acceptance.pipeline.workspace import remove
from acceptance.scheduling.leases import Lease
from acceptance.scheduling.needs import Want

_LEAST_IMPORT_SECONDS = 300


def _ensure_modules(ready: ReadyCase, preparation: Preparation) -> None:
    for module in (one for one in ready.planned.optional_modules if not preparation.runtime.provides(one)):
        raise RunnerError(f"The case needs {module}, and it is not installed.", "Add it to 'requirements'.")


def _ensure_arguments(ready: ReadyCase, preparation: Preparation) -> None:
    for vocabulary in ready.planned.vocabularies:
        for problem in misspelt(vocabulary, preparation.runtime, preparation.import_timeout):
            raise UsageError(f"cases.{ready.plan.name}.{problem}")


class Dispatcher(CaseRunner):
    def _start_early(
        self, subject: str, preparation: Preparation, cases: list[ReadyCase], tasks: TaskGroup
    ) -> bool:
        """True if the environment is fit, and its first case is done."""
        with self.journal.span(subject, "install", "installing"):
            installed = preparation.install_as_last_time()
        first, words = cases[0], (one for ready in cases for one in ready.planned.vocabularies)
        if installed and not any(doubtful(one, preparation.runtime) for one in words):
            head_start = HeadStart(subject, preparation, self.journal, tasks)
            (folder := first.folder / "early").mkdir()
            self.run_case(replace(first, folder=folder), preparation, head_start)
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
        for ready in cases:
            with self.journal.attempt(ready.plan):
                _ensure_modules(ready, preparation)
                _ensure_arguments(ready, preparation)
        if ordered := [ready for ready in cases if ready.order]:
            with self.journal.span(subject, "model", "building tiny models"):
                build_tiny_models(ordered, preparation.runtime, preparation.import_timeout, self.journal)
        on_gpus = [ready.planned.case for ready in cases if ready.plan.settings.device == "cuda"]
        want = Want(1, min(case.needs.gpu_memory for case in on_gpus)) if on_gpus else Want(0)
        with self.lease(subject, want) as granted, self.journal.span(subject, "import", "importing"):
            self.baselines.check_imports(preparation, granted)
            return preparation.check_imports(granted)

    def _finish(self, preparation: Preparation, tasks: TaskGroup, jobs: list[Thread]) -> None:
        tasks.wait(jobs)
        self.baselines.finish(preparation)
        preparation.finish()
        remove(preparation.installer.folder)

    def _run_environment(
        self, key: str, preparation: Preparation, cases: list[ReadyCase], tasks: TaskGroup
    ) -> None:
        fit, jobs = False, []
        if any(ready.plan.settings.serve and ready.plan.settings.serve.adapter for ready in cases):
            tasks.wait()
        subject, waiting = f"environment of {key}", cases
        preparation.recipes = [ready.plan.settings.recipe for ready in cases]
        preparation.import_timeout = max(
            _LEAST_IMPORT_SECONDS, *(ready.planned.case.stall for ready in cases)
        )
        with self.journal.attempt(preparation.record):
            if (
                not self.resumed
                and is_worth_it(cases)
                and self._start_early(subject, preparation, cases, tasks)
            ):
                fit, waiting = True, cases[1:]
            else:
                fit = self._prepare(subject, preparation, cases)
        if not fit:
            self.stop_if_rejected(cases[0].plan)
        for ready in (ready for ready in waiting if fit and not ready.plan.trouble):
            case = ready.planned.case
            if case.exclusive:
                tasks.wait()
            # CPU cases take turns, since nothing keeps them off each other's cores.
            if case.exclusive or case.device == "cpu":
                self.run_case(ready, preparation)
            else:
                jobs.append(tasks.start(partial(self.run_case, ready, preparation)))
        if jobs:
            tasks.start(partial(self._finish, preparation, tasks, jobs))
        else:
            self._finish(preparation, tasks, jobs)

    def run(self, preparations: dict[str, Preparation], cases: list[ReadyCase]) -> None:
        with ExitStack() as borrowed, TaskGroup() as tasks:
            borrowed.callback(self.baselines.give_back)
            for key, preparation in preparations.items():
                if own := [ready for ready in cases if ready.plan.environment == key]:
                    borrowed.callback(preparation.give_back)
                    borrowed.callback(preparation.audit_again)
                    self._run_environment(key, preparation, own, tasks)
