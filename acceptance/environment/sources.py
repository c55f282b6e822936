"""Compares an sdist with a wheel, without building anything."""

import re
from collections import Counter
from collections.abc import Mapping

_LISTED = 1000
_NOT_SHIPPED = re.compile(r"conftest\.py|setup\.py|tests?\.py|test_.*\.py|.*_test\.py")


def _root(sdist: Mapping[str, str], wheel: Mapping[str, str], top: str) -> str | None:
    """The folder of the sdist, such as "src/", that holds most files of the wheel's package `top`."""
    votes: Counter[str] = Counter()
    for path, digest in sdist.items():
        for match in re.finditer(rf"(?:^|(?<=/)){re.escape(top)}(?=/|$)", path):
            if (inner := path[match.start() :]) in wheel:
                votes[path[: match.start()]] += 2 if wheel[inner] == digest else 1
    return min(votes, key=lambda root: (-votes[root], len(root)), default=None)


def differences(sdist: Mapping[str, str], wheel: Mapping[str, str]) -> list[str]:
    """Files that both hold with other bytes, and Python modules that only one of them has."""
    found, contents = set(), set(sdist.values())
    for top in {path.partition("/")[0] for path in wheel}:
        own = {path: digest for path, digest in wheel.items() if path.partition("/")[0] == top}
        root = _root(sdist, own, top)
        for path, digest in own.items():
            twin = None if root is None else sdist.get(root + path)
            # A build may move a file, or a whole package, from anywhere.
            if twin != digest if twin else path.endswith(".py") and digest not in contents:
                found.add(path)
        packages = {path.rpartition("/")[0] for path in own if path.endswith(".py") and "/" in path}
        for path in (path[len(root) :] for path in sdist if root is not None and path.startswith(root)):
            package, _, name = path.rpartition("/")
            if (
                package in packages
                and name.endswith(".py")
                and path not in own
                and not _NOT_SHIPPED.fullmatch(name)
            ):
                found.add(path)
    paths = sorted(found)
    return paths if len(paths) <= _LISTED else [*paths[:_LISTED], f"and {len(paths) - _LISTED} more"]
