"""What the terminal shows while a run is under way."""

import threading
import time
from types import TracebackType

from rich.console import Console
from rich.text import Text

from acceptance.reporting.text import inert

_WAITING_SECONDS = 30


class Progress:
    """On a terminal, a line for each thing under way, redrawn. In a log, a line for each change."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._status = console.status("") if console.is_terminal else None
        self._started = time.monotonic()
        self._stages: dict[str, tuple[str, float]] = {}
        self._lock = threading.RLock()

    def __enter__(self) -> "Progress":
        if self._status:
            self._status.start()
        return self

    def __exit__(self, _type: object, _error: object, _traceback: TracebackType | None) -> None:
        if self._status:
            self._status.stop()

    def _line(self, subject: str) -> Text:
        minutes, seconds = divmod(int(time.monotonic() - self._started), 60)
        stage = self._stages[subject][0]
        return Text.assemble(
            (f"[{minutes:2}:{seconds:02}] ", "dim"), (inert(subject), "bold"), f": {inert(stage)}"
        )

    def stage(self, subject: str, stage: str) -> None:
        with self._lock:
            last, at = self._stages.get(subject, ("", 0))
            # A wait can last hours, and its figures change with every look.
            same_wait = stage.startswith("waiting") and last.partition(":")[0] == stage.partition(":")[0]
            if not self._status and (
                stage == last or (same_wait and time.monotonic() - at < _WAITING_SECONDS)
            ):
                return
            self._stages[subject] = stage, time.monotonic()
            if self._status:
                self._status.update(Text("\n").join(map(self._line, self._stages)))
            else:
                self._console.print(self._line(subject), soft_wrap=True)

    def done(self, subject: str) -> None:
        with self._lock:
            self._stages.pop(subject, None)

    def warn(self, message: str) -> None:
        self._console.print(Text.assemble(("warning: ", "yellow"), inert(message)), soft_wrap=True)
