"""Lets uv resolve from the candidates' metadata alone.

uv unpacks each local wheel that it resolves into its cache, and keeps it there. So it is shown a wheel that
holds only the metadata, at a path that stays the same for as long as the metadata does.
"""

import hashlib
import re
import zipfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from acceptance.cache import use_entry
from acceptance.contracts.run import LockedPackage
from acceptance.environment.archives import Sealed
from acceptance.environment.installer import Installer, Locked

_OF_THE_METADATA = re.compile(r"[^/]+\.dist-info/(METADATA|WHEEL)")


def as_locked(wheel: Sealed) -> Locked:
    file = wheel.candidate
    package = LockedPackage(name=file.name, version=file.version, filename=file.filename, sha256=file.sha256)
    return Locked(package, None, f"{file.name} @ {wheel.path.as_uri()} --hash=sha256:{file.sha256}")


def _metadata_wheel(wheel: Sealed, installer: Installer) -> Path:
    with zipfile.ZipFile(wheel.path) as archive:
        names = sorted(filter(_OF_THE_METADATA.fullmatch, archive.namelist()))
        members = {name: archive.read(name) for name in names}
    entry = installer.root / "candidates" / hashlib.sha256(b"\0".join(members.values())).hexdigest()
    use_entry(entry, installer.folder)
    path = entry / wheel.path.name
    if not path.exists():
        draft = installer.folder / f"metadata-of-{wheel.path.name}"
        with zipfile.ZipFile(draft, "w") as archive:
            for name, content in members.items():
                archive.writestr(name, content)
            archive.writestr(f"{names[0].partition('/')[0]}/RECORD", "")
        entry.mkdir(parents=True, exist_ok=True)
        draft.replace(path)
    return path


class MetadataWheels:
    def __init__(self, wheels: Sequence[Sealed], installer: Installer) -> None:
        self._wheels = {_metadata_wheel(wheel, installer): wheel for wheel in wheels}

    def lines(self, extras: Mapping[str, Collection[str]]) -> Iterator[str]:
        """For a requirements file."""
        for path, wheel in self._wheels.items():
            own = ",".join(sorted(extras.get(wheel.candidate.name, ())))
            yield f"{wheel.candidate.name}{f'[{own}]' if own else ''} @ {path.as_uri()}"

    def with_candidates(self, locked: list[Locked]) -> list[Locked]:
        """Wherever the resolver chose one of these, the candidate takes its place."""

        def real(entry: Locked) -> Locked:
            for path, wheel in self._wheels.items():
                if entry.package.filename == path.name and f"/{path.parent.name}/" in entry.pin:
                    return as_locked(wheel)
            return entry

        return list(map(real, locked))
