"""Keeps run.json and the terminal up to date, from any thread."""

import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timezone

from acceptance.checks.case_facts import CaseFacts
from acceptance.checks.judge import case_facts
from acceptance.contracts.plan import CasePlan
from acceptance.contracts.run import Activity, EnvironmentRecord, RunRecord, Span
from acceptance.errors import RunnerError, describe_os_error
from acceptance.redaction import Redactor
from acceptance.reporting.progress import Progress
from acceptance.storage import Output, read_evidence, read_phase


class Journal:
    def __init__(self, record: RunRecord, output: Output, redact: Redactor, progress: Progress) -> None:
        self.record, self.output, self.redact, self.progress = record, output, redact, progress
        self._saving = threading.Lock()

    def subject(self, name: str) -> str:
        return f"{name}, last release" if self.record.source == "baseline" else name

    def save(self) -> None:
        with self._saving:
            self.output.save_run(self.record)

    def facts_of(self, plan: CasePlan) -> CaseFacts:
        """What the case has left so far."""
        record = self.record if plan.policy.twins else self.record.model_copy(update={"cases": [plan]})
        return case_facts(read_evidence(self.output.folder, record), plan, plan.policy)

    def has_trained(self, plan: CasePlan) -> bool:
        """Or served. If not, nothing is to hold up its verdict."""
        main = read_phase(self.output.case(plan.name) / plan.settings.main_phase)
        return any(facts.steps or facts.answer for facts in main.ranks.values())

    def note_trouble(self, subject: CasePlan | EnvironmentRecord | RunRecord, error: BaseException) -> None:
        if isinstance(error, OSError):
            message = describe_os_error(error)
        elif isinstance(error, Exception) and not isinstance(error, RunnerError):
            message = f"train-acceptance itself failed: {error!r}. Please report it."
            self.progress.warn(self.redact("".join(traceback.format_exception(error))))
        else:
            message = str(error)
        subject.trouble = subject.trouble or self.redact(message)

    @contextmanager
    def attempt(self, subject: CasePlan | EnvironmentRecord) -> Iterator[None]:
        """A fault of the runner ends one case or one environment, and the others go on."""
        try:
            yield
        except RunnerError as error:
            self.note_trouble(subject, error)
        self.save()

    @contextmanager
    def span(self, subject: str, activity: Activity, stage: str | None = None) -> Iterator[None]:
        now, started = datetime.now(timezone.utc), time.monotonic()
        if stage:
            self.progress.stage(subject, stage)
        try:
            yield
        finally:
            seconds = round(time.monotonic() - started, 2)
            self.record.timeline.append(
                Span(subject=subject, activity=activity, started=now, seconds=seconds)
            )
            self.progress.done(subject)
