"""How an environment resolved last time. It is a guess to start on, and never taken on trust."""

import json
from collections.abc import Sequence
from pathlib import Path

from acceptance.contracts.base import digest_of
from acceptance.contracts.run import LockedPackage
from acceptance.environment.archives import Sealed
from acceptance.environment.installer import Locked
from acceptance.environment.metadata_wheels import as_locked
from acceptance.storage import write_atomically


class LastResolution:
    def __init__(self, cache: Path, wheels: Sequence[Sealed], settings: object) -> None:
        self._wheels = wheels
        key = digest_of([settings, [(wheel.candidate.name, wheel.candidate.requires) for wheel in wheels]])
        self._path = cache / "resolutions" / f"{key}.json"

    def remember(self, dependencies: Sequence[Locked]) -> None:
        if not any(" @ " in entry.pin for entry in dependencies):  # A URL could hold a credential.
            write_atomically(self._path, json.dumps([(e.package.model_dump(), e.pin) for e in dependencies]))

    def recall(self) -> list[Locked] | None:
        """With today's candidates in it."""
        try:
            entries = [
                Locked(LockedPackage(**package), None, pin)
                for package, pin in json.loads(self._path.read_bytes())
            ]
        except (OSError, ValueError, TypeError):
            return None
        return sorted([*entries, *map(as_locked, self._wheels)], key=lambda entry: entry.package.name)
