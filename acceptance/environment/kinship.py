"""Whether a wheel from the index is of the same project as a candidate.

A private project's name may be anyone's on a public index, and a run that nobody asked for must not run
a stranger's code.
"""

import re
import zipfile
from email.parser import BytesParser
from pathlib import Path

_CONTACTS = ("Home-page", "Project-URL", "Author-email", "Maintainer-email")
_ADDRESS = re.compile(r"https?://\S+|[\w.+-]+@[\w.-]+")
_PLACEHOLDER = re.compile(r"example\.|sampleproject")
_SHARED_LINES = 0.25


def _addresses(archive: zipfile.ZipFile) -> set[str]:
    name = next(name for name in archive.namelist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", name))
    metadata = BytesParser().parsebytes(archive.read(name))
    values = (str(value) for key in _CONTACTS for value in metadata.get_all(key, []))
    found = (address for value in values for address in _ADDRESS.findall(value))
    return {address.lower().rstrip("/") for address in found if not _PLACEHOLDER.search(address)}


def _lines(archive: zipfile.ZipFile) -> set[bytes]:
    sources = (archive.read(name) for name in archive.namelist() if name.endswith(".py"))
    return {line.strip() for source in sources for line in source.splitlines()} - {b""}


def is_same_project(candidate: Path, release: Path) -> bool:
    """They share a link or an e-mail address, or the release has a good part of the candidate's lines."""
    with zipfile.ZipFile(candidate) as ours, zipfile.ZipFile(release) as theirs:
        if _addresses(ours) & _addresses(theirs):
            return True
        lines = _lines(ours)
        return len(lines & _lines(theirs)) > _SHARED_LINES * len(lines)
