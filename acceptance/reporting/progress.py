"""What the terminal shows while a run is under way."""

import time
from types import TracebackType

from rich.console import Console
from rich.text import Text

from acceptance.reporting.text import inert


class Progress:
    """A line that is redrawn on a terminal. In a log, a line for each change."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._status = console.status("") if console.is_terminal else None
        self._started = time.monotonic()
        self._last = ("", "")

    def __enter__(self) -> "Progress":
        if self._status:
            self._status.start()
        return self

    def __exit__(self, _type: object, _error: object, _traceback: TracebackType | None) -> None:
        if self._status:
            self._status.stop()

    def stage(self, subject: str, stage: str) -> None:
        minutes, seconds = divmod(int(time.monotonic() - self._started), 60)
        line = Text.assemble(
            (f"[{minutes:2}:{seconds:02}] ", "dim"), (inert(subject), "bold"), f": {inert(stage)}"
        )
        if self._status:
            self._status.update(line)
        elif (subject, stage) != self._last:
            self._console.print(line, soft_wrap=True)
        self._last = (subject, stage)

    def warn(self, message: str) -> None:
        self._console.print(Text.assemble(("warning: ", "yellow"), inert(message)), soft_wrap=True)
