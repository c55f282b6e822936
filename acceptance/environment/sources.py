"""Compares a tested wheel with the other files of its release."""

import re
import zipfile
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

from acceptance.checks.shipping import listing
from acceptance.contracts.config import Publish
from acceptance.contracts.run import Candidate
from acceptance.environment.archives import Sealed
from acceptance.planning.equivalence import normal_requirement

_LISTED = 1000
_OFTEN_GENERATED = re.compile(r"(.*/)?(_?version|__version__|\w*_pb2|\w*_pb2_grpc)\.py")
_PLACE_IN_WHEEL = re.compile(r"^[^/]+\.data/(purelib|platlib)/|^[^/]+\.dist-info/(?=entry_points\.txt)")
# A build makes other kinds of file, such as libraries and headers.
_WRITTEN_BY_HAND = (".py", ".jinja", ".json", ".toml", ".yaml", ".yml")
_NOT_SHIPPED = re.compile(
    r"/(conftest|setup|tests?|test_\w*|\w*_test)\.py$|/(tests?|testing|benchmarks?|examples?|docs?)/"
)


def _root(sdist: Mapping[str, str], wheel: Mapping[str, str], top: str) -> str | None:
    """The folder of the sdist, such as "src/", that holds most files of the wheel's package `top`."""
    votes: Counter[str] = Counter()
    for path, digest in sdist.items():
        for match in re.finditer(rf"(?:^|(?<=/)){re.escape(top)}(?=/|$)", path):
            if (inner := path[match.start() :]) in wheel:
                votes[path[: match.start()]] += 2 if wheel[inner] == digest else 1
    return min(votes, key=lambda root: (-votes[root], len(root)), default=None)


def differences(sdist: Mapping[str, str], wheel: Mapping[str, str]) -> list[str]:
    """Files that both hold with other bytes, sources that the sdist lacks, and modules that it adds."""
    found, contents = set(), set(sdist.values())
    for top in {path.partition("/")[0] for path in wheel}:
        own = {path: digest for path, digest in wheel.items() if path.partition("/")[0] == top}
        root = _root(sdist, own, top)
        for path, digest in own.items():
            source = None if root is None else sdist.get(root + path)
            # A build may move a file, or a whole package, from anywhere.
            if source != digest if source else path.endswith(_WRITTEN_BY_HAND) and digest not in contents:
                found.add(path)
        packages = {path.rpartition("/")[0] for path in own if path.endswith(".py") and "/" in path}
        theirs = {
            path[len(root) :] for path in sdist if root is not None and path.startswith(f"{root}{top}/")
        }
        for path in sorted(theirs - own.keys(), key=lambda path: (path.count("/"), "__init__" not in path)):
            package, _, name = path.rpartition("/")
            if name == "__init__.py" and package.rpartition("/")[0] in packages:
                packages.add(package)
            if package in packages and name.endswith(".py") and not _NOT_SHIPPED.search(path):
                found.add(path)
    return sorted(found)


def _shortened(paths: list[str]) -> list[str]:
    return paths if len(paths) <= _LISTED else [*paths[:_LISTED], f"and {len(paths) - _LISTED} more"]


def without_generated(paths: list[str], sdist: Mapping[str, str]) -> list[str]:
    """A version file that the sdist lacks can only be written by its build."""

    def is_held(path: str) -> bool:
        return any(f"/{held}".endswith(f"/{path}") for held in sdist)

    return [path for path in paths if not _OFTEN_GENERATED.fullmatch(path) or is_held(path)]


def _members(archive: zipfile.ZipFile, suffixes: tuple[str, ...]) -> dict[str, zipfile.ZipInfo]:
    places = {_PLACE_IN_WHEEL.sub("", member.filename): member for member in archive.infolist()}
    return {
        place: member
        for place, member in places.items()
        if place.endswith(suffixes) and not re.match(r"[^/]+\.(dist-info|data)/", place)
    }


def _differing(first: Path, second: Path, suffixes: tuple[str, ...]) -> list[str]:
    """The files that only one of two wheels has, or that differ in more than a checkout's line ends."""
    with zipfile.ZipFile(first) as left, zipfile.ZipFile(second) as right:
        of_left, of_right = _members(left, suffixes), _members(right, suffixes)
        found = of_left.keys() ^ of_right.keys()
        for place in of_left.keys() & of_right.keys():
            if left.read(of_left[place]).splitlines() != right.read(of_right[place]).splitlines():
                found.add(place)
    return sorted(found)


def _requirements(file: Candidate) -> set[str]:
    return set(map(normal_requirement, file.requires))


def _metadata_differences(built: Candidate, wheel: Candidate) -> Iterator[str]:
    if built.version != wheel.version:
        yield f"METADATA (version {built.version})"
    if built.requires_python != wheel.requires_python:
        yield f"METADATA (Python {built.requires_python or 'of any version'})"
    yield from (f"METADATA (requires {line})" for line in sorted(_requirements(built) ^ _requirements(wheel)))
    yield from (f"METADATA (extra {name})" for name in sorted(set(built.extras) ^ set(wheel.extras)))


def _only_in_pkg_info(sdist: Candidate, wheel: Candidate) -> list[str]:
    """Installers resolve by PKG-INFO where they can. It may leave out what only a build can tell."""
    return [f"METADATA (requires {line})" for line in sorted(_requirements(sdist) - _requirements(wheel))]


def unbuilt_differences(sdist: Sealed, wheel: Sealed) -> list[str]:
    paths = without_generated(differences(sdist.files, wheel.files), sdist.files)
    return _shortened([*_only_in_pkg_info(sdist.candidate, wheel.candidate), *paths])


def built_differences(sdist: Sealed, built: Sealed, wheel: Sealed) -> list[str]:
    """`built` is the wheel that the sdist gave."""
    in_sdist = set(sdist.files.values())

    def is_generated(path: str) -> bool:
        """Other Python files that a build writes are code, and must be the same whoever builds them."""
        is_written = path in built.files and built.files[path] not in in_sdist
        return is_written and (bool(_OFTEN_GENERATED.fullmatch(path)) or not path.endswith(".py"))

    paths = _differing(built.path, wheel.path, (*_WRITTEN_BY_HAND, "entry_points.txt"))
    metadata = [
        *_metadata_differences(built.candidate, wheel.candidate),
        *_only_in_pkg_info(sdist.candidate, wheel.candidate),
    ]
    return _shortened([*dict.fromkeys(metadata), *(path for path in paths if not is_generated(path))])


def sibling_mismatch(untested: Sealed, tested: list[Sealed], limits: Publish) -> str | None:
    """Why a wheel for another platform is not the Python code of any tested wheel of its project."""
    mismatches = []
    for sibling in tested:
        files = (untested.candidate, sibling.candidate)
        if files[0].name != files[1].name or any(file.problems or file.kind != "wheel" for file in files):
            continue
        paths = [
            path
            for path in _differing(untested.path, sibling.path, (".py",))
            if not limits.is_generated(path)
        ]
        if not paths:
            return None
        mismatches.append(
            f"{files[0].filename} differs from the tested {files[1].filename} in {listing(paths)}: "
            "build both from one checkout, or list them under publish.generated"
        )
    return next(iter(mismatches), None)
