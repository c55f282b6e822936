"""Compares an environment's files with the candidates' wheels."""

from pathlib import Path

from packaging.utils import canonicalize_name

from acceptance.contracts.plan import FileAudit
from acceptance.environment.archives import Sealed
from acceptance.environment.records import parse_record, record_hash
from acceptance.scheduling.signals import raise_if_cancelled
from acceptance.storage import open_regular, read_regular

_LISTED = 10


def site_packages(prefix: Path) -> Path:
    return next(prefix.glob("lib/python*/site-packages"))


def _difference(path: Path, expected: str) -> str | None:
    raise_if_cancelled()
    try:
        with open_regular(path) as file:
            return None if record_hash(file, expected.partition("=")[0]) == expected else "changed"
    except OSError:
        return "missing"


def audit(prefix: Path, wheels: list[Sealed]) -> FileAudit:
    site = site_packages(prefix)
    differing = [
        f"{path} ({difference})"
        for wheel in wheels
        for path, expected in wheel.files.items()
        # Python rewrites bytecode whose source has another timestamp.
        if "__pycache__/" not in path and (difference := _difference(site / path, expected))
    ]
    overlays = []
    for record in sorted(site.glob("*.dist-info/RECORD")):
        other = canonicalize_name(record.parent.name.partition("-")[0])
        theirs = parse_record(read_regular(record).decode(errors="replace"))
        for wheel in (wheel for wheel in wheels if wheel.candidate.name != other):
            if clashes := [path for path, ours in wheel.files.items() if theirs.get(path, ours) != ours]:
                overlays.append(
                    f"{other} installs {len(clashes)} files of {wheel.candidate.name}, like {clashes[0]}"
                )
    if len(differing) > _LISTED:
        differing[_LISTED:] = [f"and {len(differing) - _LISTED} more"]
    return FileAudit(files=sum(len(wheel.files) for wheel in wheels), differing=differing, overlays=overlays)
