"""What a wheel or an sdist contains, apart from the times and the order that each build gives it anew."""

import re
import tarfile
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

from acceptance.contracts.base import digest_of
from acceptance.contracts.config import Publish
from acceptance.contracts.run import Contents
from acceptance.environment.records import parse_record, record_hash

# Libraries, those that a repair adds under names with a hash, and the stamp of setuptools-scm.
_BUILT = re.compile(r"\.(so(\.[\d.]+)?|a|o|pyd|dll|dylib|pyc|cubin|fatbin)$|^[^/]+\.libs/|/_version\.py$")
# These describe the build, and not what is installed.
_OF_THE_BUILD = re.compile(r"[^/]+\.dist-info/(RECORD.*|WHEEL|sboms/.*)")


def contents_from(hashes: Mapping[str, str], limits: Publish) -> Contents:
    """`hashes` holds each member's, by its path."""
    members = {path: digest for path, digest in hashes.items() if not _OF_THE_BUILD.fullmatch(path)}
    built = {
        path: digest for path, digest in members.items() if _BUILT.search(path) or limits.is_generated(path)
    }
    names = {path: "compiled" for path in built if ".libs/" not in path}
    sources = {path: digest for path, digest in members.items() if path not in built}
    return Contents(sources=digest_of(sources | names), compiled=digest_of(built))


def _of_wheel(path: Path) -> dict[str, str]:
    with zipfile.ZipFile(path) as archive:
        (name,) = (name for name in archive.namelist() if re.fullmatch(r"[^/]+\.dist-info/RECORD", name))
        return {
            member: digest for member, digest in parse_record(archive.read(name).decode()).items() if digest
        }


def _of_sdist(path: Path) -> dict[str, str]:
    with tarfile.open(path, "r:gz") as archive:
        files = ((member, archive.extractfile(member)) for member in archive if member.isfile())
        return {member.name: record_hash(file) for member, file in files if file}


def contents_of(path: Path, limits: Publish | None = None) -> Contents | None:
    """None for a file that is no whole archive. A wheel's RECORD is believed: sealing checks it."""
    try:
        hashes = _of_wheel(path) if path.suffix == ".whl" else _of_sdist(path)
        return contents_from(hashes, limits or Publish())
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, tarfile.TarError, zlib.error):
        return None
