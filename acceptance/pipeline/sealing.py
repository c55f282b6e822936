"""From --wheel or --from-index to sealed candidates."""

from collections.abc import Callable
from pathlib import Path

from packaging.requirements import Requirement

from acceptance.cache import cache_folder
from acceptance.contracts.config import Environment, Publish
from acceptance.environment.archives import Sealed, read_archive
from acceptance.environment.candidates import python_of, seal, wanted_extras
from acceptance.environment.from_index import fetch_pins
from acceptance.environment.installer import Installer, InstallError
from acceptance.environment.sources import built_differences, unbuilt_differences
from acceptance.errors import AcceptanceError
from acceptance.scheduling.signals import checkpoint


class Sealer:
    def __init__(
        self, folder: Path, installer: Callable[[Environment], Installer], limits: Publish | None = None
    ) -> None:
        self._folder, self._installer, self._limits = folder, installer, limits
        self._sealed: dict[str, Sealed] = {}

    @property
    def sealed(self) -> list[Sealed]:
        return list(self._sealed.values())

    def add(self, path: Path) -> Sealed:
        if path.name not in self._sealed:
            self._sealed[path.name] = seal(path, self._folder, self._limits)
        return self._sealed[path.name]

    def add_pins(self, pins: dict[str, Requirement], environments: list[Environment]) -> None:
        for environment in environments:
            wanted = wanted_extras(environment) or pins
            if chosen := [pin for name, pin in pins.items() if name in wanted]:
                for path in fetch_pins(self._installer(environment), chosen, cache_folder()):
                    self.add(path)

    def _built_for_comparison(self, sdist: Sealed, environment: Environment, seconds: float) -> Sealed | None:
        """The host may lack a compiler, so a failure leaves the sdist untested, and rejects nothing."""
        try:
            built = read_archive(self._installer(environment).build_wheel(sdist.path, seconds))
        except InstallError as error:
            sdist.candidate.build_error = f"it does not build here: {error}"
        except AcceptanceError as error:
            checkpoint()
            sdist.candidate.build_error = error.problem
        else:
            if not built.candidate.problems:
                return built
            sdist.candidate.build_error = f"it builds a broken wheel: {built.candidate.problems[0]}"
        return None

    def compare_sdists(
        self, environments: list[Environment], limits: Publish, on_stage: Callable[[str], None]
    ) -> None:
        """Builds each sdist that has wheels beside it, unless the config lists it as untested."""
        whole = [entry for entry in self.sealed if not entry.candidate.problems]
        for sdist in (entry for entry in whole if entry.candidate.kind == "sdist"):
            candidate = sdist.candidate
            wheels = [e for e in whole if e.candidate.kind == "wheel" and e.candidate.name == candidate.name]
            users = [
                one for one in environments if candidate.name in (wanted_extras(one) or [candidate.name])
            ]
            built = None
            if wheels and users and not limits.allows_untested(candidate.filename):
                on_stage(f"building {candidate.filename}")
                built = self._built_for_comparison(sdist, users[0], limits.sdist_timeout)
            candidate.was_built = built is not None
            for wheel in wheels:
                found = built_differences(sdist, built, wheel) if built else unbuilt_differences(sdist, wheel)
                candidate.differences[wheel.candidate.filename] = found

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
