"""Marks a checkpoint complete, and lets only such a checkpoint be resumed."""

from pathlib import Path

from acceptance.contracts.launch import Checkpoint
from acceptance.scheduling.signals import raise_if_cancelled
from acceptance.storage import UnreadableError, read_document, sha256_of, write_document

_MARK = "train-acceptance-complete.json"


def _files(folder: Path) -> dict[str, str]:
    # A link could lead out of the job's sandbox.
    paths = sorted(p for p in folder.rglob("*") if p.is_file() and p.resolve() == p and p.name != _MARK)
    return {str(path.relative_to(folder)): sha256_of(path, raise_if_cancelled) for path in paths}


def mark_complete(folder: Path, identity: str, step: int) -> Checkpoint | None:
    """To be called once every rank is past the save. None if nothing was saved."""
    if not (files := _files(folder)):
        return None
    mark = Checkpoint(identity=identity, step=step, files=files)
    write_document(folder / _MARK, mark)
    return mark


def why_not_resumable(folder: Path, identity: str) -> str | None:
    try:
        mark = read_document(folder / _MARK, Checkpoint)
    except UnreadableError:
        return f"{folder.name} was never written in full"
    if mark.identity != identity:
        return f"{folder.name} was saved under another training identity"
    files = _files(folder)
    changed = sorted(
        name for name in files.keys() | mark.files.keys() if files.get(name) != mark.files.get(name)
    )
    return f"{folder.name} changed after it was complete: {', '.join(changed[:5])}" if changed else None
