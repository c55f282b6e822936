"""Lets jobs start while their environment is still being checked.

A job begins with the same imports as the check, and the index mostly resolves as it did last time. If either
turns out otherwise, the launches are ended at once and thrown away.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from acceptance.contracts.run import Activity
from acceptance.environment.preparation import Preparation
from acceptance.errors import RunnerError
from acceptance.pipeline.jobs import ReadyCase
from acceptance.pipeline.journal import Journal
from acceptance.pipeline.task_group import TaskGroup
from acceptance.scheduling.leases import Lease


def is_worth_it(cases: list[ReadyCase]) -> bool:
    """Whether to begin on the last resolution. Not if something is made from its versions beforehand."""
    return not any(one.order or one.planned.optional_modules or one.plan.settings.baseline for one in cases)


class HeadStart:
    def __init__(
        self,
        subject: str,
        preparation: Preparation,
        journal: Journal,
        tasks: TaskGroup,
        *,
        recalled: bool = True,
    ) -> None:
        """`recalled` says that the versions are those of last time."""
        self._tasks = tasks
        self.passed: dict[Activity, bool | None] = {} if recalled else {"install": True}
        """None for a check that the runner could not make."""

        def check(subject: str, activity: Activity, test: Callable[[], bool]) -> None:
            result = None
            with suppress(RunnerError), journal.span(subject, activity):
                result = test()
            self.passed[activity] = result

        checks = [partial(check, subject, "import", partial(preparation.import_for_jobs, Lease()))]
        checks += [partial(check, f"{subject}, resolved again", "install", preparation.confirm)] * recalled
        self._threads = [tasks.start(one) for one in checks]

    @property
    def has_fallen(self) -> bool:
        return not all(list(self.passed.values()))

    def stands(self) -> bool:
        self._tasks.wait(self._threads)
        return len(self.passed) == 2 and not self.has_fallen
