"""The terminal, as something that may go away."""

import os

from rich.console import Console


class LastingConsole(Console):
    """Outlives its reader, as after `| head`. rich would exit with 1, and write no verdict."""

    def on_broken_pipe(self) -> None:
        self.quiet = True
        # What is still buffered would fail again when Python exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())
