"""Installs the candidates once, runs the cases unedited, and then tries edits until the budget ends."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

from rich.console import Console

from acceptance import __version__
from acceptance.checks.launches import launch_problem
from acceptance.contracts.base import digest_of
from acceptance.contracts.mutants import Mutant, Mutants
from acceptance.contracts.verdict import SealedFile
from acceptance.environment.changes import changed_lines, source_of
from acceptance.environment.preparation import Preparation
from acceptance.errors import RunnerError, UsageError
from acceptance.mutation.bench import Bench, Survey, passed_in
from acceptance.mutation.drawing import Choice, Lines, in_order
from acceptance.mutation.edits import Edit, edits_of
from acceptance.mutation.ledger import Ledger
from acceptance.mutation.trial import Trial
from acceptance.pipeline.jobs import ReadyCase
from acceptance.pipeline.journal import Journal
from acceptance.pipeline.releases import NoReleaseError
from acceptance.pipeline.request import Request
from acceptance.pipeline.run import Run
from acceptance.pipeline.task_group import TaskGroup
from acceptance.pipeline.workspace import workspace
from acceptance.redaction import Redactor
from acceptance.reporting.mutants import tally
from acceptance.reporting.progress import Progress
from acceptance.scheduling.leases import Lease, lease
from acceptance.scheduling.needs import Want
from acceptance.scheduling.signals import shielded
from acceptance.storage import Output

_MOST_BENCHES = 4
_OF_RELEASES = ("same.release", "loss.judged")


class _BudgetSpentError(Exception):
    """What was under way is given up."""


@dataclass(frozen=True)
class Allowance:
    seconds: float
    edits: int | None = None
    benches: int | None = None


class Campaign(Run):
    def __init__(
        self, request: Request, choice: Choice, allowance: Allowance, redact: Redactor, progress: Progress
    ) -> None:
        self._deadline = time.monotonic() + allowance.seconds
        self._ledger = Ledger(request.output, must_resume=request.resume)
        super().__init__(replace(request, resume=False, for_release=False), redact, progress)
        self._choice = choice
        self._allowance = allowance
        self._installed: dict[str, Preparation] = {}
        self._notes: list[str] = []
        self._drawing = threading.Lock()
        self._first_draw: float | None = None

    def _watch(self) -> None:
        if time.monotonic() > self._deadline:
            raise _BudgetSpentError

    @contextmanager
    def _leasing(self, trial: Trial) -> Iterator[Lease]:
        """For each try, so that others get their turn on a shared machine."""

        def on_wait(stage: str) -> None:
            self._watch()
            self._journal.progress.stage(trial.plan.name, stage)

        with lease(self._applicant, trial.plan.name, Want.of(trial.planned.case), on_wait) as granted:
            yield granted

    def _trials(self, cases: list[ReadyCase], name: str, progress: Progress) -> list[Trial]:
        """With evidence of their own, which stays in the scratch folder."""
        plans = [ready.plan.model_copy() for ready in cases]
        record = self._record.model_copy(update={"cases": plans, "source": "edited", "timeline": []})
        journal = Journal(record, Output(self._scratch / name), self._journal.redact, progress)
        return [
            Trial(
                replace(ready, plan=plan, folder=ready.folder / name),
                self._installed[plan.environment],
                journal,
            )
            for ready, plan in zip(cases, plans, strict=True)
        ]

    # The unedited wheel.

    def _install(self, cases: list[ReadyCase], borrowed: ExitStack) -> None:
        for key in dict.fromkeys(ready.plan.environment for ready in cases):
            preparation = self._installed[key]
            borrowed.callback(preparation.give_back)
            if not self._dispatcher().install(
                key, preparation, [r for r in cases if r.plan.environment == key]
            ):
                error = preparation.record.installation and preparation.record.installation.error
                raise RunnerError(f"The candidates cannot be installed: {error}")
        self._ensure_no_trouble()

    def _ensure_no_trouble(self) -> None:
        troubles = [record.trouble for record in self._record.environments.values()]
        for trouble in filter(None, [*troubles, *(plan.trouble for plan in self._record.cases)]):
            raise RunnerError(trouble)

    def _survey(self, trial: Trial) -> Survey:
        name = trial.plan.name
        trial.always = {"lists_lines": True}
        with self._leasing(trial) as granted:
            trial.use(granted, self._watch)
            if not trial.train():
                problem = launch_problem(trial.facts.phase())
                cause = problem.message if problem else "It makes no step."
                raise RunnerError(f"Case {name} does not train unedited. {cause}", f"See: {trial.plan.rerun}")
            trial.rebuild_layers()
            trial.reload()
        results = trial.results()
        failed = [one.id for one in results.values() if one.status == "failed" and one.id not in _OF_RELEASES]
        if failed:
            self._notes.append(f"Case {name} fails {', '.join(failed)} unedited, so these catch nothing.")
        return Survey(trial.folder, trial.facts, passed_in(results), trial.lines())

    # The edits.

    def _changed_lines(self) -> Lines:
        changed: dict[str, set[int]] = {}
        is_stated = any(plan.policy.names_a_release for plan in self._record.cases)
        for preparation in self._installed.values():
            for wheel in preparation.wheels:
                try:
                    _, release = self._releases.last_wheel(
                        wheel, preparation.environment, is_stated=is_stated
                    )
                except NoReleaseError as lack:
                    raise UsageError(f"--changed: {lack}", "Leave it out, or give --index-url.") from None
                changed |= changed_lines(wheel.path, release)
        return changed

    def _edits(self, surveys: dict[str, Survey], changed: Lines | None) -> list[Edit]:
        wheels = {
            file: wheel.path
            for preparation in self._installed.values()
            for wheel in preparation.wheels
            for file in wheel.files
        }
        edits = []
        for file in sorted({file for survey in surveys.values() for file in survey.lines} & wheels.keys()):
            numbers = {number for survey in surveys.values() for number in survey.lines.get(file, ())}
            numbers &= numbers if changed is None else changed.get(file, set())
            if not (numbers and self._choice.takes(file)):
                continue
            try:
                edits += edits_of(file, source_of(wheels[file], file), numbers)
            except (SyntaxError, ValueError, RecursionError):
                self._notes.append(f"{file} was left out: the Python of train-acceptance cannot parse it.")
        return in_order(edits, self._choice.seed)

    def _draw(self, edits: Iterator[Edit]) -> Edit | None:
        with self._drawing:
            self._first_draw = self._first_draw or time.monotonic()
            return next(edits, None)

    def _redacted(self, mutant: Mutant) -> Mutant:
        mutant.message = mutant.message and self._journal.redact(mutant.message)
        return mutant

    def _work(self, bench: Bench, edits: Iterator[Edit]) -> None:
        with suppress(_BudgetSpentError), bench.ready():
            self._ledger.document.notes = list(dict.fromkeys([*self._ledger.document.notes, *bench.notes]))
            while edit := self._draw(edits):
                self._watch()
                self._ledger.add(self._redacted(bench.try_edit(edit)))
                self._journal.progress.stage("edits", tally(self._ledger.document))

    def _bench_count(self, cases: list[ReadyCase]) -> int:
        """A tiny model takes one core for each rank. Any other takes all, or a GPU."""
        settings = [ready.plan.settings for ready in cases]
        if not all(one.tiny and one.device == "cpu" for one in settings):
            return 1
        return max(1, min(_MOST_BENCHES, len(os.sched_getaffinity(0)) // max(one.ranks for one in settings)))

    def _try_edits(self, cases: list[ReadyCase], surveys: dict[str, Survey], edits: list[Edit]) -> None:
        document = self._ledger.document
        done = {mutant.id for mutant in document.mutants}
        valid = (edit for edit in edits if edit.id in done or edit.is_valid())
        due = (edit for edit in islice(valid, self._allowance.edits) if edit.id not in done)
        quiet = Progress(Console(quiet=True))
        self._journal.progress.stage("edits", f"{len(edits)} are possible; running the unedited wheel again")
        try:
            with TaskGroup() as tasks:
                for number in range(self._allowance.benches or self._bench_count(cases)):
                    trials = self._trials(cases, f"bench-{number}", quiet)
                    tasks.start(partial(self._work, Bench(trials, surveys, self._leasing, self._watch), due))
        finally:
            with shielded():
                places = {edit.id: at for at, edit in enumerate(edits)}
                document.mutants.sort(key=lambda mutant: places.get(mutant.id, len(places)))
                document.seconds += round(time.monotonic() - (self._first_draw or time.monotonic()), 1)
                self._ledger.save()

    def _document(self) -> Mutants:
        files = [SealedFile(filename=file.filename, sha256=file.sha256) for file in self._record.candidates]
        fields = {"name", "settings", "policy", "args", "lora", "data"}
        cases = [plan.model_dump(mode="json", include=fields) for plan in self._record.cases]
        given = [file.sha256 for file in self._record.candidates if not file.built_from]
        identity = digest_of([given, cases, vars(self._choice), self._record.probe_sha256])
        return Mutants(
            format=1, tool_version=__version__, identity=identity, candidates=files, seed=self._choice.seed
        )

    def _campaign(self, borrowed: ExitStack) -> None:
        self._installed, ready = self._prepare()
        for file in (file for file in self._record.candidates if file.problems):
            raise UsageError(f"{file.filename} is not valid: {'; '.join(file.problems)}.", "Build it again.")
        self._ledger.begin(document := self._document())
        self._ensure_no_trouble()
        if not (cases := [one for one in ready if not one.plan.settings.serve]):
            raise UsageError("No chosen case trains.", "Name one that does, with --case.")
        changed = self._changed_lines() if self._choice.changed else None
        self._install(cases, borrowed)
        trials = self._trials(cases, "survey", self._journal.progress)
        surveys = {trial.plan.name: self._survey(trial) for trial in trials}
        edits = self._edits(surveys, changed)
        document.cases, document.notes, document.possible = list(surveys), self._notes, len(edits)
        document.lines = len({(edit.file, edit.line) for edit in edits})
        self._ledger.save()
        if edits:
            self._try_edits(cases, surveys, edits)

    def carry_out(self) -> Mutants:
        with self._ledger.claimed(), workspace(self._record.run_id) as self._scratch, ExitStack() as borrowed:
            self._journal.output = Output(self._scratch / "set-up")
            with suppress(_BudgetSpentError):
                self._campaign(borrowed)
        document = self._ledger.document
        if not document.mutants and time.monotonic() > self._deadline:
            raise RunnerError(
                "The budget ended during the install and the unedited runs, before any edit.",
                "Give a larger --budget.",
            )
        return document
