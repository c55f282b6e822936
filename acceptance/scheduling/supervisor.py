"""Watches one launch: its progress, its limits, and how each rank ended."""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from acceptance.contracts.launch import Ending, RankExit
from acceptance.scheduling.logs import last_lines, read_end, signal_name
from acceptance.scheduling.signals import checkpoint
from acceptance.scheduling.tracebacks import excerpt
from acceptance.storage import read_regular

_POLL_SECONDS = 0.1
_STACK_SECONDS = 0.7
_NOTE_BYTES = 2**20
_TAIL_LINES = 15
_STACK_LINES = 80
_WAITING = "waiting for SIGTERM"


class Running(Protocol):
    def wait(self, seconds: float, /) -> bool:
        """Whether it has ended."""


class Supervisor:
    def __init__(self, folder: Path, ranks: int, timeout: float, stall: float) -> None:
        self._folder, self._ranks, self._timeout, self._stall = folder, range(ranks), timeout, stall
        self.quiet = self.slowest = 0.0
        self._file_delay = 0.0
        self._catch_up: Callable[[], None] | None = None

    def expect_late_files(self, seconds: float, catch_up: Callable[[], None]) -> None:
        self._file_delay = seconds
        self._catch_up = catch_up

    def _file(self, rank: int, suffix: str) -> Path:
        return self._folder / f"rank-{rank}.{suffix}"

    def _read(self, rank: int, suffix: str) -> dict[str, Any]:
        with suppress(OSError, ValueError, TypeError):
            return dict(json.loads(read_regular(self._file(rank, suffix), _NOTE_BYTES)))
        return {}

    def _log_bytes(self) -> int:
        total = 0
        for path in self._folder.glob("*.log"):
            with suppress(OSError):  # On shared storage, a file may be listed before it can be read.
                total += path.lstat().st_size
        return total

    def watch(self, tree: Running, on_stage: Callable[[str], None]) -> Ending:
        started = moved = time.monotonic()
        last: object = None
        training = False
        while not tree.wait(_POLL_SECONDS):
            progress = [self._read(rank, "progress") for rank in self._ranks]
            stages = [entry.get("stage", "starting") for entry in progress]
            on_stage(stages[0])
            if all(stage == _WAITING for stage in stages):
                return "interrupted"
            # While a model loads, its log is the only sign of life. Later, a loop that prints is still stuck.
            loading = not any(entry.get("batches") for entry in progress)
            now, state = time.monotonic(), (progress, self._log_bytes() if loading else 0)
            if state != last:
                self.slowest = max(self.slowest, round(now - moved, 1) if training else 0)
                last, moved, training = state, now, not loading
            self.quiet = round(now - moved, 1)
            if now - moved > self._stall and self._has_moved_unseen(progress):
                continue
            if now - started > self._timeout or now - moved > self._stall:
                self._ask_for_stacks()
                return "timeout" if now - started > self._timeout else "stalled"
        return "exited"

    def _has_moved_unseen(self, progress: list[dict[str, Any]]) -> bool:
        if not self._catch_up:
            return False
        self._catch_up()
        return progress != [self._read(rank, "progress") for rank in self._ranks]

    def _has_all_stacks(self) -> bool:
        living = (rank for rank in self._ranks if not self._read(rank, "exit"))
        return all(read_end(self._file(rank, "stack")) for rank in living)

    def _ask_for_stacks(self) -> None:
        with suppress(OSError):
            (self._folder / "stacks-wanted").mkdir()
        deadline = time.monotonic() + self._file_delay
        while time.monotonic() < deadline and not self._has_all_stacks():
            checkpoint()
            time.sleep(_POLL_SECONDS)
        time.sleep(_STACK_SECONDS)

    def _log_tail(self, rank: int, code: int | None, redact: Callable[[str], str]) -> list[str]:
        """Without what libraries print as Python shuts down, unless the rank failed there."""
        log, progress = self._file(rank, "log"), self._read(rank, "progress")
        end = progress["log_bytes"] if isinstance(progress.get("log_bytes"), int) else None
        if code == 0:
            return last_lines(redact(read_end(log, up_to=end)), _TAIL_LINES)
        if code is None or code < 0:
            return excerpt(redact(read_end(log)), _TAIL_LINES, crashed=True)
        # Python prints an uncaught exception only after the probe has marked the end.
        up_to = end if progress.get("exited") else None
        return excerpt(redact(read_end(log, up_to=up_to)), _TAIL_LINES)

    def exits(self, redact: Callable[[str], str]) -> list[RankExit]:
        exits = []
        for rank in self._ranks:
            # A rank leaves no record only when it was killed together with its parent, from outside.
            record = self._read(rank, "exit") or {"code": None, "stopped": True}
            code = record["code"]
            exits.append(
                RankExit(
                    rank=rank,
                    exit_code=code if code is None or code >= 0 else None,
                    signal=signal_name(-code) if code is not None and code < 0 else None,
                    stopped=record["stopped"],
                    stage=self._read(rank, "progress").get("stage"),
                    probe=self._read(rank, "progress").get("probe"),
                    log_tail=self._log_tail(rank, code, redact),
                    stack=last_lines(redact(read_end(self._file(rank, "stack"))), _STACK_LINES),
                )
            )
        return exits
