"""Reads and writes an output folder."""

import errno
import fcntl
import hashlib
import json
import os
import re
import secrets
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeVar, cast

from pydantic import BaseModel, ValidationError

from acceptance.contracts.evidence import Evidence, Phase
from acceptance.contracts.launch import Launch
from acceptance.contracts.rank import RankEvidence
from acceptance.contracts.run import RunRecord
from acceptance.contracts.verdict import Verdict
from acceptance.errors import RunnerError, UsageError
from acceptance.upgrading import Format, upgrade_rank

BASELINE = "baseline"
EARLIER = "earlier"
RESERVE = ".reserve"
MAX_DOCUMENT_BYTES = 32 * 2**20
_RESERVE_BYTES = 512 * 2**10

Document = TypeVar("Document", bound=BaseModel)


class UnreadableError(Exception):
    """A file of the evidence is not the document that it should be."""


def open_regular(path: Path) -> BinaryIO:
    """For a file that a job may have made: a link could lead out of its sandbox, and a pipe would block."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise OSError(errno.EINVAL, "not a regular file", str(path))
    return os.fdopen(descriptor, "rb")


def read_regular(path: Path, limit: int = MAX_DOCUMENT_BYTES) -> bytes:
    with open_regular(path) as file:
        if (size := os.fstat(file.fileno()).st_size) > limit:
            raise OSError(errno.EFBIG, f"above the limit of {limit >> 20} MiB", str(path))
        return file.read(size)


def sha256_of(path: Path, between_blocks: Callable[[], None] = lambda: None) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
            between_blocks()
    return digest.hexdigest()


def _raise(error: OSError) -> None:
    raise error


def walk(
    root: Path, on_error: Callable[[OSError], None] = _raise
) -> Iterator[tuple[Path, list[str], list[str]]]:
    """Like os.walk, in order of name, through links too, and each folder once."""
    seen = set()
    for parent, subfolders, names in os.walk(root, onerror=on_error, followlinks=True):
        real = os.path.realpath(parent)
        if real in seen:
            subfolders.clear()
            continue
        seen.add(real)
        subfolders.sort()
        yield Path(parent), subfolders, sorted(names)


def files_below(root: Path) -> list[Path]:
    return [folder / name for folder, _, names in walk(root) for name in names if (folder / name).is_file()]


def write_atomically(path: Path, text: str, *, mode: int | None = None, replace: bool = True) -> None:
    """Jobs and other users may write to the folder, so the draft is never opened or changed by its name.

    `mode` goes over the umask. Without `replace`, a file that is there stays.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with draft.open("x", encoding="utf-8", errors="replace") as file:
            if mode is not None:
                os.fchmod(file.fileno(), mode)
            file.write(text)
        with suppress(FileExistsError):
            (os.replace if replace else os.link)(draft, path)
    finally:
        with suppress(OSError):
            draft.unlink()


def count_fields(value: Any) -> int:
    """The keys of a JSON value, at any depth."""
    if isinstance(value, dict):
        return len(value) + sum(map(count_fields, value.values()))
    return sum(map(count_fields, value)) if isinstance(value, list) else 0


def write_document(path: Path, document: BaseModel) -> None:
    content = json.loads(document.model_dump_json())
    if "field_count" in content:
        content["field_count"] = count_fields(content)
    write_atomically(path, json.dumps(content, indent=1, ensure_ascii=False) + "\n")


def _ensure_whole(path: Path, document: BaseModel, content: bytes) -> None:
    """A default would take the place of a lost field, and a lost key of a mapping would leave no trace."""
    if "field_count" not in type(document).model_fields:
        return
    if not Format(vars(document)["format"]).records("field_count"):
        return
    stated, found = vars(document)["field_count"], count_fields(json.loads(content))
    if stated is None or found < stated:
        raise UnreadableError(f"{path.name} has lost some of its fields")


def read_document(path: Path, model: type[Document]) -> Document:
    try:
        content = read_regular(path)
        document = model.model_validate_json(content)
    except FileNotFoundError:
        raise UnreadableError(f"{path.name} is missing") from None
    except OSError as error:
        why = "not a regular file" if error.errno == errno.ELOOP else error.strerror
        raise UnreadableError(f"{path.name} cannot be read ({why})") from None
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "the file"
        if any(e["loc"] == ("format",) and e["type"] == "literal_error" for e in error.errors()):
            raise UnreadableError(f"{path.name} has a newer format: upgrade train-acceptance") from None
        if first["type"] == "extra_forbidden":
            raise UnreadableError(
                f"{path.name} has {place}, which a newer release may have added: upgrade train-acceptance"
            ) from None
        raise UnreadableError(f"{path.name} breaks its contract ({place}: {first['msg']})") from None
    _ensure_whole(path, document, content)
    return document


def read_phase(folder: Path) -> Phase:
    phase = Phase()
    for path in sorted(folder.glob("*.json")):
        try:
            if path.name == "launch.json":
                phase.launch = read_document(path, Launch)
            elif match := re.fullmatch(r"rank-(0|[1-9]\d*)\.json", path.name):
                phase.ranks[int(match[1])] = upgrade_rank(read_document(path, cast(Any, RankEvidence)))
        except UnreadableError as error:
            phase.unreadable.append(str(error))
    return phase


def read_evidence(folder: Path, run: RunRecord | None = None) -> Evidence:
    """The facts in an output folder. verdict.json is not among them."""
    evidence = Evidence(run or read_document(folder / "run.json", RunRecord))
    for plan in evidence.run.cases:
        places = {name: folder / "cases" / plan.name / name for name in plan.settings.phases}
        evidence.cases[plan.name] = {name: read_phase(at) for name, at in places.items() if at.is_dir()}
    if evidence.run.source != "baseline" and (folder / BASELINE).is_dir():
        with suppress(UnreadableError):  # The judge reports that it is missing.
            evidence.baseline = read_evidence(folder / BASELINE)
    return evidence


def find_runs(folder: Path, option: str = "--evidence") -> list[Path]:
    """Downloaded artifacts lie one folder down, so the folder is searched."""
    if not folder.is_dir():
        raise UsageError(f"{option} {folder} is not a folder.", "Name the --output of a run.")
    places = []
    for place, subfolders, names in walk(folder):
        if "run.json" in names:
            places.append(place)
            subfolders.clear()
    return places


def read_runs(folders: Iterable[Path], option: str = "--evidence") -> list[Evidence]:
    """Oldest first. For commands that decide no release, and so can stop at what they cannot read."""
    runs = []
    for folder in folders:
        if not (places := find_runs(folder, option)):
            raise UsageError(f"{option} {folder} holds no run.json.", "Name the --output of a run.")
        for place in places:
            try:
                runs.append(read_evidence(place))
            except UnreadableError as error:
                kind = RunnerError if option == "--evidence" else UsageError
                raise kind(f"{option}: in {place}, {error}.") from None
    return sorted(runs, key=lambda evidence: evidence.run.started)


def read_one_run(folder: Path, option: str = "--evidence") -> Evidence:
    if len(runs := read_runs([folder], option)) > 1:
        raise UsageError(f"{option} {folder} holds {len(runs)} runs.", "Name one of them.")
    return runs[0]


class Output:
    """The folder that one run writes."""

    def __init__(self, folder: Path, *, resumed: bool = False) -> None:
        self.folder = folder.absolute()
        # Claims the folder against a second run, and holds room for the verdict on a disk that fills up.
        self._reserve = self.folder / RESERVE
        self._claim: BinaryIO | None = None
        if self.folder.exists() and not self.folder.is_dir():
            raise UsageError(f"The output {folder} is a file.", "Give --output a new or empty folder.")
        names = () if resumed else ("run.json", "verdict.json", "cases", RESERVE)
        if any((self.folder / name).exists() for name in names):
            raise self._taken()

    def _taken(self) -> UsageError:
        return UsageError(
            f"The output folder {self.folder} already holds a run, which was left as it is.",
            "Give --output a new folder, or move that one away. To finish an unfinished run, add --resume.",
        )

    def claim(self) -> None:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._claim = self._reserve.open("xb", buffering=0)
            with suppress(
                OSError
            ):  # The lock tells --resume that this run lives. Not every file system has it.
                fcntl.flock(self._claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._claim.write(bytes(_RESERVE_BYTES))
        except FileExistsError:
            raise self._taken() from None
        except (PermissionError, NotADirectoryError) as error:
            raise UsageError(
                f"Cannot write to {self.folder}: {error.strerror}.", "Give --output another folder."
            ) from None
        except OSError:
            self.release()
            raise

    def release(self) -> None:
        self._reserve.unlink(missing_ok=True)
        if self._claim:
            self._claim.close()

    def abandon(self) -> None:
        """For a run that turns out to be a usage error: the folder is free for the corrected command."""
        self.release()
        (self.folder / "run.json").unlink(missing_ok=True)
        with suppress(OSError):
            self.folder.rmdir()

    def case(self, name: str) -> Path:
        return self.folder / "cases" / name

    def save_run(self, run: RunRecord) -> None:
        write_document(self.folder / "run.json", run)

    def save_verdict(self, verdict: Verdict) -> None:
        write_document(self.folder / "verdict.json", verdict)
