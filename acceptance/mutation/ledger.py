"""The output folder of `mutate`, which is up to date after every edit."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from acceptance.contracts.mutants import Mutant, Mutants
from acceptance.errors import UsageError
from acceptance.reporting.mutants import as_markdown
from acceptance.storage import UnreadableError, read_document, write_atomically, write_document

_FILE = "mutants.json"
_NEW_FOLDER = "Give --output a new folder."


class Ledger:
    document: Mutants

    def __init__(self, folder: Path, *, must_resume: bool) -> None:
        self._folder = folder
        self._must_resume = must_resume
        self._earlier: Mutants | None = None
        self._saving = threading.Lock()

    @contextmanager
    def claimed(self) -> Iterator[None]:
        path = self._folder / _FILE
        if self._must_resume and not path.exists():
            raise UsageError(f"--resume: {self._folder} holds no {_FILE}.", "Name the earlier --output.")
        lock = FileLock(self._folder / ".lock", timeout=0)
        try:
            lock.acquire()
        except Timeout:
            raise UsageError(f"Another mutate is writing to {self._folder}.", _NEW_FOLDER) from None
        except (PermissionError, NotADirectoryError) as error:
            raise UsageError(f"Cannot write to {self._folder}: {error.strerror}.", _NEW_FOLDER) from None
        try:
            self._earlier = read_document(path, Mutants) if path.exists() else None
            yield
        except UnreadableError as error:
            raise UsageError(f"In {self._folder}, {error}. It was left as it is.", _NEW_FOLDER) from None
        finally:
            lock.release()

    def begin(self, document: Mutants) -> None:
        """Goes on from the edits that the folder has."""
        if earlier := self._earlier:
            if earlier.identity != document.identity:
                raise UsageError(
                    f"{self._folder / _FILE} is of other wheels, cases, options or another release of "
                    "train-acceptance. It was left as it is.",
                    _NEW_FOLDER,
                )
            document.mutants, document.seconds = earlier.mutants, earlier.seconds
        self.document = document

    def add(self, mutant: Mutant) -> None:
        with self._saving:
            self.document.mutants = [*self.document.mutants, mutant]
        self.save()

    def save(self) -> None:
        with self._saving:
            write_document(self._folder / _FILE, self.document)
            write_atomically(self._folder / "mutants.md", as_markdown(self.document))
