"""Tries one edit after another on the cases. Several benches work side by side."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from acceptance.checks.case_facts import CaseFacts
from acceptance.checks.findings import NotRunError
from acceptance.checks.launches import launch_problem
from acceptance.checks.pairing import Pair
from acceptance.contracts.mutants import Effect, Mutant, Outcome
from acceptance.contracts.plan import LAYERS, RELOAD, REPEAT, TRAIN
from acceptance.contracts.verdict import CheckResult
from acceptance.errors import RunnerError
from acceptance.mutation.drawing import Lines
from acceptance.mutation.edits import Edit
from acceptance.mutation.effects import effect_on, would_catch
from acceptance.mutation.trial import Trial
from acceptance.scheduling.leases import Lease

_LEAST_SECONDS = 30
_SLOWEST = 5
"""An edit that makes a launch this many times slower has made it hang."""
_SPARE_MEMORY = 0.3
_OF_TWO_CASES = "same.case"

Leasing = Callable[[Trial], AbstractContextManager[Lease]]


@dataclass(frozen=True)
class Survey:
    """What a case does on the unedited wheel, through its real launcher."""

    folder: Path
    facts: CaseFacts
    passed: set[str]
    lines: Lines

    @property
    def seconds(self) -> float:
        return max(phase.launch.seconds for phase in self.facts.phases.values() if phase.launch)


@dataclass(frozen=True)
class _Unedited:
    """The same on one bench, launched as its edits are."""

    facts: CaseFacts
    passed: set[str]
    configs: dict[str, Any]


def passed_in(results: dict[str, CheckResult]) -> set[str]:
    return {name for name, result in results.items() if result.status == "passed"}


def _has_spare_memory() -> bool:
    memory = psutil.virtual_memory()
    return memory.available > _SPARE_MEMORY * memory.total


class Bench:
    def __init__(
        self, trials: list[Trial], surveys: dict[str, Survey], leasing: Leasing, watch: Callable[[], None]
    ) -> None:
        self._trials = {trial.plan.name: trial for trial in trials}
        self._surveys = surveys
        self._leasing = leasing
        self._watch = watch
        self._unedited: dict[str, _Unedited] = {}
        self._has_twins = any(trial.plan.policy.twins for trial in trials)
        self.notes: list[str] = []

    @contextmanager
    def _leased(self, trial: Trial) -> Iterator[None]:
        limit = _LEAST_SECONDS + _SLOWEST * self._surveys[trial.plan.name].seconds
        with self._leasing(trial) as granted:
            trial.use(granted, self._watch, most_seconds=limit)
            yield

    # The unedited wheel.

    def _run_unedited(self, trial: Trial) -> _Unedited:
        trial.start_afresh()
        trial.repeat()
        configs = trial.saved_configs()
        trial.start_afresh(keeps_repeat=True)
        for stage in trial.stages():
            stage()
        trial.keep_evidence()
        return _Unedited(trial.facts, passed_in(trial.results()), configs)

    def _unlike_the_survey(self, trial: Trial, unedited: _Unedited) -> str | None:
        survey = self._surveys[trial.plan.name]
        for name in sorted(survey.passed - unedited.passed):
            return f"{name}: {trial.results()[name].message}"
        try:
            effect = effect_on(unedited.facts, survey.facts, TRAIN)
        except NotRunError as error:
            return str(error)
        return effect.description if effect else None

    def _set_up(self, trial: Trial, kept: ExitStack) -> None:
        name = trial.plan.name
        unforked = f"Case {name} was not forked, so each edit paid for its imports."
        with self._leased(trial), ExitStack() as forks:
            for phase in (TRAIN, LAYERS, RELOAD) if _has_spare_memory() else ():
                listings = trial.listings_from(self._surveys[name].folder, phase)
                forks.enter_context(trial.forking(phase, listings))
            unedited = self._run_unedited(trial)
            if not ((launch := unedited.facts.phase().launch) and launch.forked):
                self.notes.append(unforked)
            elif difference := self._unlike_the_survey(trial, unedited):
                self.notes.append(f"{unforked} A forked launch was unlike the real one. {difference}")
                forks.close()
                unedited = self._run_unedited(trial)
            kept.push(forks.pop_all())
        try:
            Pair("same.release", unedited.facts, unedited.facts, "the unedited wheel").with_repeat()
        except NotRunError as error:
            cause = str(error).removesuffix(" Or set 'same-as: none'.")
            raise RunnerError(f"Case {name}: {cause}", "Or leave it out, with --case.") from None
        self._unedited[name] = unedited

    @contextmanager
    def ready(self) -> Iterator[None]:
        with ExitStack() as kept:
            for trial in self._trials.values():
                self._set_up(trial, kept)
            for name, trial in self._trials.items():  # Now that its twins have run too.
                self._unedited[name].passed.update(passed_in(trial.results()))
            yield

    # An edit.

    def _crash(self, trial: Trial) -> str | None:
        """A fault of the host gets one more try."""
        for _ in range(2):
            trial.start_afresh()
            trial.repeat()
            phase = trial.facts.phase(REPEAT)
            if not (phase.launch and phase.launch.trouble):
                problem = launch_problem(phase)
                return problem.message if problem else None
        raise RunnerError(f"Case {trial.plan.name}: {phase.launch and phase.launch.trouble}")

    def _other_config(self, trial: Trial) -> Effect | None:
        unedited = self._unedited[trial.plan.name]
        configs = trial.saved_configs()
        for name in (name for name, config in unedited.configs.items() if configs.get(name) != config):
            return Effect(stage="saved", description=f"It saves another {name}.", distance=1)
        return None

    def _lost(self, trial: Trial) -> list[CheckResult]:
        """The checks that no longer pass. A failure makes the later launches needless."""
        due = self._unedited[trial.plan.name].passed - {_OF_TWO_CASES}
        trial.start_afresh(keeps_repeat=True)
        lost = []
        for stage in trial.stages():
            stage()
            lost = [one for one in trial.results().values() if one.id in due and one.status != "passed"]
            if failed := [one for one in lost if one.status == "failed"]:
                return failed
        return lost

    def _parted_twins(self) -> tuple[str, CheckResult] | None:
        for name, trial in self._trials.items():
            is_due = _OF_TWO_CASES in self._unedited[name].passed
            if is_due and (result := trial.results()[_OF_TWO_CASES]).status != "passed":
                return name, result
        return None

    def _try_on_each(self, edit: Edit) -> tuple[Outcome, dict[str, Any]]:
        effects = {}
        for name, trial in self._trials.items():
            if edit.line not in self._surveys[name].lines.get(edit.file, ()):
                continue
            (source := trial.folder / "edited.py").write_text(edit.source, encoding="utf-8")
            trial.always = {"edit": [edit.file, str(source)]}
            with self._leased(trial):
                if crash := self._crash(trial):
                    return "crashed", {"case": name, "message": crash}
                unedited = self._unedited[name]
                in_training = effect_on(unedited.facts, trial.facts)
                if not (effect := in_training or self._other_config(trial)):
                    trial.restore_evidence(keeps_repeat=True)
                    continue
                if lost := self._lost(trial):
                    return "caught", _caught(name, effect, lost)
                # Another config is no change if the same model is loaded from it.
                if in_training or "adapter.reload" not in unedited.passed:
                    effects[name] = effect
        for name, effect in effects.items():
            if parted := self._parted_twins():
                return "caught", _caught(parted[0], effect, [parted[1]])
            advice = list(would_catch(effect, self._unedited[name].facts))
            return "missed", {"case": name, "effect": effect, "would_catch": advice}
        return "inert", {}

    def try_edit(self, edit: Edit) -> Mutant:
        started = time.monotonic()
        for trial in self._trials.values() if self._has_twins else ():
            trial.restore_evidence()
        outcome, details = self._try_on_each(edit)
        return Mutant(
            id=edit.id,
            file=edit.file,
            line=edit.line,
            function=edit.function,
            kind=edit.kind,
            before=edit.before,
            after=edit.after,
            outcome=outcome,
            seconds=round(time.monotonic() - started, 1),
            **details,
        )


def _caught(case: str, effect: Effect, lost: list[CheckResult]) -> dict[str, Any]:
    checks = {result.id: result.status for result in lost}
    return {"case": case, "effect": effect, "checks": checks, "message": lost[0].message}
