"""Work that goes on beside the main thread."""

import threading
from collections.abc import Callable, Iterable
from types import TracebackType

from acceptance.scheduling.signals import halt, shielded


class TaskGroup:
    """The first exception in any thread ends the others, and is raised when the block is left."""

    def __init__(self) -> None:
        self._threads: list[threading.Thread] = []
        self._errors: list[BaseException] = []

    def _fail(self, error: BaseException) -> None:
        self._errors.append(error)
        halt("The run ended early.")

    def start(self, work: Callable[[], None]) -> threading.Thread:
        def guarded() -> None:
            try:
                work()
            except BaseException as error:
                self._fail(error)

        with shielded():
            self._threads.append(thread := threading.Thread(target=guarded))
            thread.start()
        return thread

    def wait(self, threads: Iterable[threading.Thread] | None = None) -> None:
        # Each thread notices a cancellation by itself, and must be left to clean up.
        with shielded():
            for thread in self._threads if threads is None else threads:
                thread.join()

    def __enter__(self) -> "TaskGroup":
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: TracebackType | None) -> None:
        if error:
            self._fail(error)
        self.wait()
        if self._errors and self._errors[0] is not error:
            raise self._errors[0]
