"""Lets a small job start while its environment is still being checked.

Resolving and importing take as long as a tiny model's whole launch. If either turns out otherwise than
assumed, that launch is thrown away, and the environment is prepared in the ordinary order.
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
    """Only where little is lost by a false start. On GPUs, the import check needs a lease of its own."""
    first, every = cases[0].planned, [ready.plan.settings for ready in cases]
    plain = all(settings.device == "cpu" and not settings.baseline for settings in every)
    plain = plain and not any(ready.order or ready.planned.optional_modules for ready in cases)
    return plain and first.settings.tiny and not (first.case.exclusive or first.case.serve)


class HeadStart:
    def __init__(self, subject: str, preparation: Preparation, journal: Journal, tasks: TaskGroup) -> None:
        self._preparation, self._tasks = preparation, tasks
        self._passed: list[bool] = []

        def check(subject: str, activity: Activity, test: Callable[[], bool]) -> None:
            with suppress(RunnerError), journal.span(subject, activity):
                self._passed.append(test())

        self._threads = [
            tasks.start(partial(check, f"{subject}, resolved again", "install", preparation.confirm)),
            tasks.start(partial(check, subject, "import", partial(preparation.import_for_jobs, Lease()))),
        ]

    def stands(self) -> bool:
        self._tasks.wait(self._threads)
        return self._passed == [True, True]
