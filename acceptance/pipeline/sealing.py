"""From --wheel or --from-index to sealed candidates."""

from collections.abc import Callable
from pathlib import Path

from packaging.requirements import Requirement

from acceptance.contracts.config import Environment
from acceptance.environment.archives import Sealed
from acceptance.environment.candidates import python_of, seal, wanted_extras
from acceptance.environment.from_index import fetch_pins
from acceptance.environment.installer import Installer, InstallError
from acceptance.environment.sources import differences
from acceptance.pipeline.workspace import cache_folder


class Sealer:
    def __init__(self, folder: Path, installer: Callable[[Environment], Installer]) -> None:
        self._folder, self._installer = folder, installer
        self._sealed: dict[str, Sealed] = {}

    @property
    def sealed(self) -> list[Sealed]:
        return list(self._sealed.values())

    def add(self, path: Path) -> Sealed:
        if path.name not in self._sealed:
            self._sealed[path.name] = seal(path, self._folder)
        return self._sealed[path.name]

    def add_pins(self, pins: dict[str, Requirement], environments: list[Environment]) -> None:
        for environment in environments:
            wanted = wanted_extras(environment) or pins
            if chosen := [pin for name, pin in pins.items() if name in wanted]:
                for path in fetch_pins(self._installer(environment), chosen, cache_folder()):
                    self.add(path)

    def compare_sdists(self) -> None:
        for sdist in (entry for entry in self.sealed if entry.candidate.kind == "sdist"):
            own = (
                e
                for e in self.sealed
                if e.candidate.kind == "wheel" and e.candidate.name == sdist.candidate.name
            )
            sdist.candidate.differences = {
                w.candidate.filename: differences(sdist.files, w.files) for w in own
            }

    def build_sdists(self, environments: list[Environment], on_stage: Callable[[str], None]) -> None:
        """An sdist with no wheel beside it is tested through the wheel that an installer would build."""
        given = (entry.candidate for entry in self.sealed if not entry.candidate.built_from)
        with_wheels = {file.name for file in given if file.kind == "wheel"}
        for sdist in self.sealed:
            candidate = sdist.candidate
            if candidate.name in with_wheels or candidate.built_from or candidate.problems:
                continue
            for environment in {python_of(environment): environment for environment in environments}.values():
                on_stage(f"building {candidate.filename}")
                installer = self._installer(environment)
                try:
                    wheel = installer.build_wheel(sdist.path)
                except InstallError as error:
                    candidate.problems.append(f"no wheel can be built from it: {error}")
                    break
                self.add(wheel).candidate.built_from = candidate.filename
