"""Decides what runs when: environments one after another, and their GPU cases side by side."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from threading import Thread

from acceptance.environment.names import doubtful, misspelt
from acceptance.environment.preparation import Preparation
from acceptance.environment.undeclared import imports_of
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


def _state_needs(preparation: Preparation, cases: list[ReadyCase]) -> None:
    preparation.recipes = [ready.plan.settings.recipe for ready in cases]
    preparation.images = any(ready.planned.needs_pillow for ready in cases)
    preparation.script_imports = [line for ready in cases for line in imports_of(ready.planned.command)]
    preparation.import_timeout = max(_LEAST_IMPORT_SECONDS, *(ready.planned.case.stall for ready in cases))


class Dispatcher(CaseRunner):
    def _recall(self, subject: str, preparation: Preparation, cases: list[ReadyCase]) -> bool:
        """Installs without asking the index, where that is possible."""
        if self.resumed or not is_worth_it(cases):
            return False
        with self.journal.span(subject, "install", "installing"):
            installed = preparation.install_as_last_time()
        words = (one for ready in cases for one in ready.planned.vocabularies)
        if installed and not any(doubtful(one, preparation.runtime) for one in words):
            return True
        preparation.start_over()
        return False

    def _imports(
        self,
        subject: str,
        preparation: Preparation,
        cases: list[ReadyCase],
        check: Callable[[Lease], bool],
        *,
        tried: bool = False,
    ) -> bool:
        """With no GPU. Only if that fails, with one: a native module may open it as it is imported."""
        if not tried:
            with self.journal.span(subject, "import", "importing"):
                if check(Lease()):
                    return True
        if not (on_gpus := [ready.planned.case for ready in cases if ready.plan.settings.device == "cuda"]):
            return False
        want = Want(1, min(case.needs.gpu_memory for case in on_gpus))
        with (
            self.lease(subject, want, preparation) as granted,
            self.journal.span(subject, "import", "importing"),
        ):
            return check(granted)

    def _fit_cases(self, subject: str, preparation: Preparation, cases: list[ReadyCase]) -> None:
        for ready in cases:
            with self.journal.attempt(ready.plan):
                _ensure_modules(ready, preparation)
                _ensure_arguments(ready, preparation)
        if ordered := [ready for ready in cases if ready.order]:
            with self.journal.span(subject, "model", "building tiny models"):
                build_tiny_models(ordered, preparation.runtime, preparation.import_timeout, self.journal)

    def install(self, key: str, preparation: Preparation, cases: list[ReadyCase]) -> bool:
        """For launches that decide no release: with no check of the imports, and no baseline."""
        subject = f"environment of {key}"
        _state_needs(preparation, cases)
        with self.journal.span(subject, "install", "installing"):
            installed = preparation.install()
        if installed:
            self._fit_cases(subject, preparation, cases)
        return installed

    def _prepare(self, subject: str, preparation: Preparation, cases: list[ReadyCase]) -> bool:
        with self.journal.span(subject, "install", "installing"):
            installed = preparation.install()
            self.baselines.install(preparation, cases)
        if not installed:
            return False
        self._fit_cases(subject, preparation, cases)
        if any(ready.plan.settings.baseline for ready in cases):
            self._imports(subject, preparation, cases, partial(self.baselines.check_imports, preparation))
        return True

    def _start(
        self, ready: ReadyCase, preparation: Preparation, tasks: TaskGroup, early: HeadStart | None = None
    ) -> list[Thread]:
        """The case's thread, if it is still under way."""
        if ready.plan.trouble:
            return []
        if ready.planned.case.exclusive:
            tasks.wait()
        # CPU cases take turns, since nothing keeps them off each other's cores.
        if ready.planned.case.exclusive or ready.planned.case.device == "cpu":
            self.run_case(ready, preparation, early)
            return []
        return [tasks.start(partial(self.run_case, ready, preparation, early))]

    def _begin(
        self, subject: str, preparation: Preparation, cases: list[ReadyCase], tasks: TaskGroup
    ) -> tuple[list[Thread], list[ReadyCase]] | None:
        """Checks the environment beside its first case. What is under way and what waits, if it is fit."""
        recalled = self._recall(subject, preparation, cases)
        if not (recalled or self._prepare(subject, preparation, cases)):
            return None
        head_start = HeadStart(subject, preparation, self.journal, tasks, recalled=recalled)
        first, trouble = cases[0], cases[0].plan.trouble
        (folder := first.folder / "early").mkdir()
        jobs = self._start(replace(first, folder=folder), preparation, tasks, head_start)
        if head_start.stands():
            return jobs, cases[1:]
        tasks.wait(jobs)
        remove(self.journal.output.case(first.plan.name))
        first.plan.identity, first.plan.trouble = None, trouble
        if outdated := not head_start.passed.get("install"):
            preparation.start_over()
            if not self._prepare(subject, preparation, cases):
                return None
        tried = not outdated and head_start.passed.get("import") is False
        return (
            ([], cases)
            if self._imports(subject, preparation, cases, preparation.import_for_jobs, tried=tried)
            else None
        )

    def _finish(
        self, preparation: Preparation, cases: list[ReadyCase], tasks: TaskGroup, jobs: list[Thread]
    ) -> None:
        tasks.wait(jobs)
        tidy = all(self.journal.has_trained(ready.plan) for ready in cases)
        self.baselines.finish(preparation, tidy=tidy)
        preparation.finish(tidy=tidy)
        remove(preparation.installer.folder)

    def _run_environment(
        self, key: str, preparation: Preparation, cases: list[ReadyCase], tasks: TaskGroup
    ) -> None:
        subject, begun = f"environment of {key}", None
        if any(ready.plan.settings.serve and ready.plan.settings.serve.adapter for ready in cases):
            tasks.wait()
        _state_needs(preparation, cases)
        with self.journal.attempt(preparation.record):
            begun = self._begin(subject, preparation, cases, tasks)
            if preparation.record.as_user:
                self._imports(subject, preparation, cases, preparation.import_as_user)
        if not begun:
            self.stop_if_rejected(cases[0].plan)
        jobs, waiting = begun or ([], [])
        for ready in waiting:
            # The case's own folder keeps its model, for the other side of a comparison.
            jobs += self._start(replace(ready, folder=ready.folder / "jobs"), preparation, tasks)
        if jobs:
            tasks.start(partial(self._finish, preparation, cases, tasks, jobs))
        else:
            self._finish(preparation, cases, tasks, jobs)

    def run(self, preparations: dict[str, Preparation], cases: list[ReadyCase]) -> None:
        with ExitStack() as borrowed, TaskGroup() as tasks:
            borrowed.callback(self.baselines.give_back)
            for key, preparation in preparations.items():
                if own := [ready for ready in cases if ready.plan.environment == key]:
                    borrowed.callback(preparation.give_back)
                    borrowed.callback(preparation.audit_again)
                    self._run_environment(key, preparation, own, tasks)
