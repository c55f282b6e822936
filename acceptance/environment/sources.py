"""Compares an sdist with a wheel, without building anything."""

import re
from collections import Counter
from collections.abc import Mapping

_LISTED = 1000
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
    paths = sorted(found)
    return paths if len(paths) <= _LISTED else [*paths[:_LISTED], f"and {len(paths) - _LISTED} more"]
