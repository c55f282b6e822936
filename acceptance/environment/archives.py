"""Reads wheels and sdists without installing them."""

import csv
import lzma
import re
import tarfile
import zipfile
import zlib
from collections.abc import Collection
from dataclasses import dataclass, field
from email.parser import BytesParser
from pathlib import Path, PurePosixPath

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.tags import parse_tag
from packaging.utils import (
    canonicalize_name,
    canonicalize_version,
    parse_sdist_filename,
    parse_wheel_filename,
)

from acceptance.contracts.run import Candidate
from acceptance.environment.metadata_rules import metadata_refusals
from acceptance.environment.records import parse_record, record_hash
from acceptance.errors import UsageError
from acceptance.redaction import without_credentials
from acceptance.storage import sha256_of

MAX_UNPACKED_BYTES = 8 * 2**30
MAX_FILES = 200_000
_MAX_METADATA_BYTES = 64 * 2**20
_LISTED = 10
_BROKEN = (
    zipfile.BadZipFile,
    tarfile.TarError,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    RuntimeError,
    ValueError,
)
_NATIVE = re.compile(r"\.so(\.|$)")
# Folders that are shipped by accident, and that need a developer's tools to import.
_NOT_LIBRARIES = {"benchmarks", "build", "conftest", "docs", "examples", "scripts", "setup", "test", "tests"}


@dataclass
class Sealed:
    """A candidate, and the private copy whose hash it carries."""

    candidate: Candidate
    path: Path
    files: dict[str, str] = field(default_factory=dict)
    """What a wheel puts in site-packages, or an sdist holds: each path's hash, as RECORD spells it."""


def name_and_version(filename: str) -> tuple[str, str]:
    try:
        parsed = (
            parse_wheel_filename(filename) if filename.endswith(".whl") else parse_sdist_filename(filename)
        )
    except ValueError:
        raise UsageError(
            f"{filename} is not named like a wheel or an sdist.",
            "Keep the name that the build gave it, like name-1.0-py3-none-any.whl.",
        ) from None
    return parsed[0], str(parsed[1])


def _enforce_limits(filename: str, size: int, files: int) -> None:
    if size > MAX_UNPACKED_BYTES or files > MAX_FILES:
        limits = f"{MAX_UNPACKED_BYTES >> 30} GiB or {MAX_FILES:,} files"
        raise UsageError(f"{filename} unpacks to more than the limit of {limits}.", "Split it or trim it.")


def _read_metadata(candidate: Candidate, text: bytes, source: str, licences: Collection[str]) -> None:
    metadata = BytesParser().parsebytes(text)
    candidate.refusals = without_credentials(metadata_refusals(text, licences)[:_LISTED])
    name, version = str(metadata.get("Name", "")), str(metadata.get("Version", ""))
    if (canonicalize_name(name), canonicalize_version(version)) != (
        candidate.name,
        canonicalize_version(candidate.version),
    ):
        candidate.problems.append(f"{source} says {name} {version}, and the file's name says otherwise")
    candidate.extras = [canonicalize_name(str(extra)) for extra in metadata.get_all("Provides-Extra", [])]
    try:
        candidate.requires = [
            without_credentials(str(Requirement(str(line)))) for line in metadata.get_all("Requires-Dist", [])
        ]
        candidate.requires_python = str(SpecifierSet(str(metadata.get("Requires-Python", "")))) or None
    except (InvalidRequirement, InvalidSpecifier) as error:
        candidate.problems.append(f"{source} has an invalid requirement: {str(error).splitlines()[0]}")


def _top_level_modules(paths: list[str], declared: list[str]) -> list[str]:
    python = {m[1] for path in paths if (m := re.fullmatch(r"(\w+)(/__init__)?\.py", path))}
    native = {m[1] for path in paths if (m := re.fullmatch(r"(\w+)(\.[\w-]+)?\.so", path))}
    folders = {m[1] for path in paths if (m := re.match(r"(\w+)/.*\.py$", path))}
    python, folders = python - _NOT_LIBRARIES, folders - _NOT_LIBRARIES
    # Several extension modules side by side are usually variants, of which the package picks one.
    lone = native if len(native) == 1 else set()
    return sorted((python | folders | lone) & set(declared) or python or folders or lone)


def _verify_record(archive: zipfile.ZipFile, info: str, candidate: Candidate) -> dict[str, str]:
    record = parse_record(archive.read(f"{info}/RECORD").decode())
    members = [member.filename for member in archive.infolist() if not member.is_dir()]
    unhashed = {f"{info}/RECORD{suffix}" for suffix in ("", ".jws", ".p7s")}
    problems = candidate.problems
    if len(set(members)) < len(members):
        problems.append("the archive holds two files of one name")
    absent = sorted(path for path in record.keys() - set(members) if not path.endswith("/"))
    problems += [f"RECORD lists {path}, which the archive lacks" for path in absent]
    for path in members:
        algorithm = record.get(path, "").partition("=")[0]
        if path.startswith("/") or ".." in PurePosixPath(path).parts:
            problems.append(f"{path} points outside the archive")
        elif path not in unhashed and algorithm not in ("sha256", "sha384", "sha512"):
            problems.append(f"RECORD has no SHA-256 for {path}")
        elif path not in unhashed:
            with archive.open(path) as file:
                if record_hash(file, algorithm) != record[path]:
                    problems.append(f"{path} does not match its hash in RECORD")
    return {path: record[path] for path in members if record.get(path)}


def _licences(paths: Collection[str], info: str) -> set[str]:
    return {path.removeprefix(f"{info}/licenses/") for path in paths if path.startswith(f"{info}/licenses/")}


def _read_wheel(archive: zipfile.ZipFile, sealed: Sealed) -> None:
    candidate = sealed.candidate
    sizes = {member.filename: member.file_size for member in archive.infolist()}
    _enforce_limits(candidate.filename, sum(member.file_size for member in archive.infolist()), len(sizes))
    folders = {top for path in sizes if (top := path.partition("/")[0]).endswith(".dist-info")}
    if len(folders) != 1:
        candidate.problems.append(f"it has {len(folders)} .dist-info folders instead of one")
        return
    info = folders.pop()
    for name in ("METADATA", "WHEEL", "RECORD"):
        if not 0 < sizes.get(f"{info}/{name}", 0) < _MAX_METADATA_BYTES:
            candidate.problems.append(f"{info}/{name} is missing, empty or too large")
            return
    if canonicalize_name(info.removesuffix(".dist-info").rpartition("-")[0]) != candidate.name:
        candidate.problems.append(f"{info} belongs to another project")
    _read_metadata(candidate, archive.read(f"{info}/METADATA"), "METADATA", _licences(sizes, info))
    lines = BytesParser().parsebytes(archive.read(f"{info}/WHEEL")).get_all("Tag", [])
    named = {(tag.interpreter, tag.abi) for tag in parse_wheel_filename(candidate.filename)[3]}
    # Platforms are not compared: renaming linux_x86_64 to manylinux is common, and installs correctly.
    if lines and named.isdisjoint(
        (t.interpreter, t.abi) for line in lines for t in parse_tag(str(line).strip())
    ):
        candidate.problems.append("WHEEL is tagged for another Python than the file's name")
    data = info.removesuffix(".dist-info") + ".data/"
    for path, digest in _verify_record(archive, info, candidate).items():
        installed = re.sub(rf"^{re.escape(data)}(purelib|platlib)/", "", path)
        if not installed.startswith((data, f"{info}/")):
            sealed.files[installed] = digest
            candidate.python_bytes += sizes[path] if path.endswith(".py") else 0
    declared = f"{info}/top_level.txt"
    candidate.modules = _top_level_modules(
        list(sealed.files), archive.read(declared).decode().split() if declared in sizes else []
    )

    # A payload that the wheel only carries for another package is not its own code.
    own = (path for path in sealed.files if "/" not in path or path.partition("/")[0] in candidate.modules)
    candidate.native_files = sum(
        bool(_NATIVE.search(path)) for path in (own if candidate.modules else sealed.files)
    )


def _read_sdist(sealed: Sealed) -> None:
    candidate, size, metadata = sealed.candidate, 0, None
    with tarfile.open(sealed.path, "r:gz") as archive:
        for count, member in enumerate(archive, 1):
            size += member.size
            _enforce_limits(candidate.filename, size, count)
            if not (member.isfile() and (file := archive.extractfile(member))):
                continue
            path = member.name.removeprefix("./").partition("/")[2]
            if path == "PKG-INFO":
                metadata = file.read(_MAX_METADATA_BYTES)
            else:
                sealed.files[path] = record_hash(file)
    if metadata is None:
        candidate.problems.append("it has no PKG-INFO")
    else:
        _read_metadata(candidate, metadata, "PKG-INFO", sealed.files)


def read_archive(path: Path) -> Sealed:
    name, version = name_and_version(path.name)
    candidate = Candidate(
        filename=path.name,
        sha256=sha256_of(path),
        size=path.stat().st_size,
        kind="wheel" if path.suffix == ".whl" else "sdist",
        name=name,
        version=version,
    )
    sealed = Sealed(candidate, path)
    try:
        if candidate.kind == "sdist":
            _read_sdist(sealed)
        else:
            with zipfile.ZipFile(path) as archive:
                _read_wheel(archive, sealed)
    except (*_BROKEN, csv.Error, OSError) as error:
        candidate.problems.append(
            f"the archive is truncated or damaged ({error}); build or download it again"
        )
    if len(candidate.problems) > _LISTED:
        candidate.problems[_LISTED:] = [f"and {len(candidate.problems) - _LISTED} more"]
    return sealed


def refusals_of(path: Path) -> list[str]:
    """Of a file that has been found whole. A wheel's other members are not read."""
    if path.suffix != ".whl":
        return read_archive(path).candidate.refusals
    with zipfile.ZipFile(path) as archive:
        name = next(name for name in archive.namelist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", name))
        found = metadata_refusals(archive.read(name), _licences(archive.namelist(), name.partition("/")[0]))
    return list(without_credentials(found[:_LISTED]))
