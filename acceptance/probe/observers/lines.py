"""Which lines of the candidates run in training, and never during an import."""

import json
import sys
import sysconfig
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from ..job import LINES, Job


class Lines:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._files = job.candidate_files
        self._in_training: set[tuple[str, int]] = set()
        self._in_imports: set[tuple[str, int]] = set()
        self._ran = self._in_training

    def _on_call(self, frame: FrameType, _event: str, _argument: Any) -> Any:
        return self._on_line if frame.f_code.co_filename in self._files else None

    def _on_line(self, frame: FrameType, _event: str, _argument: Any) -> Any:
        self._ran.add((frame.f_code.co_filename, frame.f_lineno))
        return self._on_line

    @contextmanager
    def importing(self, _module: str) -> Iterator[None]:
        self._ran = self._in_imports
        try:
            yield
        finally:
            self._ran = self._in_training

    def start(self) -> None:
        threading.settrace(self._on_call)
        sys.settrace(self._on_call)

    def stop(self) -> None:
        sys.settrace(None)
        threading.settrace(None)
        site = f"{sysconfig.get_paths()['purelib']}/"
        by_file = defaultdict(list)
        for file, line in self._in_training - self._in_imports:
            by_file[file.removeprefix(site)].append(line)
        with self._job.rank_file(LINES).open("a", encoding="utf-8") as listing:
            print(json.dumps(by_file), file=listing)
