"""Chooses the versions that one environment gets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from acceptance.contracts.config import Environment, Recipe
from acceptance.environment.archives import Sealed
from acceptance.environment.installer import Installer, InstallError, Locked
from acceptance.environment.last_resolution import LastResolution
from acceptance.environment.metadata_wheels import MetadataWheels
from acceptance.environment.requirements import config_lines, recipe_needs
from acceptance.errors import RunnerError


def pins_of(locked: list[Locked]) -> list[str]:
    return [entry.pin.partition(" ")[0] for entry in locked if " @ " not in entry.pin]


@dataclass(frozen=True)
class Resolver:
    environment: Environment
    installer: Installer
    wheels: list[Sealed]
    extras: dict[str, set[str]]
    recipes: list[Recipe]
    pins: Sequence[str] = ()
    soft: bool = False
    """Whether the pins give way where they do not fit."""
    bounds: Sequence[str] = ()
    preferred: Mapping[str, str] = field(default_factory=dict)
    """Versions that are taken wherever they will do."""
    images: bool = False
    """Whether some case has any."""

    @property
    def last(self) -> LastResolution:
        extras = {name: sorted(own) for name, own in self.extras.items()}
        settings = [
            self.environment.model_dump(mode="json"),
            self.installer.python,
            sorted(set(self.recipes)),
            extras,
            self.images,
        ]
        return LastResolution(self.installer.root, self.wheels, settings)

    def resolve(self, additions: Sequence[str]) -> list[Locked]:
        candidates = MetadataWheels(self.wheels, self.installer)
        lines = [*candidates.lines(self.extras), *config_lines(self.environment, self.wheels), *additions]
        return candidates.with_candidates(self._resolve(lines))

    def as_user(self) -> list[Locked]:
        """With none of the config's pins."""
        candidates = MetadataWheels(self.wheels, self.installer)
        return candidates.with_candidates(self.installer.resolve(list(candidates.lines(self.extras))))

    def _resolve(self, lines: list[str]) -> list[Locked]:
        replaced = list(self.environment.replaces)
        if not self.pins:
            return self.installer.resolve(lines, replaced, constraints=self.bounds, preferred=self.preferred)
        try:
            return self.installer.resolve(lines, replaced, constraints=self.pins)
        except InstallError as error:
            # If this fails too, the lock is not to blame.
            locked = self.installer.resolve(
                lines, replaced, preferred=dict(pin.split("==") for pin in self.pins)
            )
            if self.soft:
                return locked
            cure = "Make the lock on a machine like this one, or run without it."
            raise RunnerError(f"The shared lock does not fit this machine: {error}", cure) from None

    def for_recipes(self) -> tuple[list[Locked], list[str], list[str]]:
        """The set; what was added for the recipes; and what they need that a fork in the set may bring."""
        locked = self.resolve([])
        names = [entry.package.name for entry in locked]
        lacking = [
            need
            for need in recipe_needs(self.recipes, self.environment, self.wheels, images=self.images)
            if need not in names
        ]
        # llamafactory-kt installs the module llamafactory.
        doubtful = [need for need in lacking if any(need in name.split("-") for name in names)]
        added = [need for need in lacking if need not in doubtful]
        return self.resolve(added) if added else locked, added, doubtful

    def versions(self) -> list[str]:
        """Those that an install would choose now."""
        return pins_of(self.for_recipes()[0])
