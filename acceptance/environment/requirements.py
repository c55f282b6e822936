"""What an environment is asked to hold."""

from collections.abc import Collection, Iterable, Mapping

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from acceptance.contracts.config import RECIPES, Environment, Recipe
from acceptance.environment.archives import Sealed
from acceptance.recipes import recipe_named

ENTRY_MODULES = {name: recipe_named(name).entry_modules for name in RECIPES}


def config_lines(environment: Environment, wheels: Iterable[Sealed]) -> list[str]:
    candidates = {wheel.candidate.name for wheel in wheels}
    forks = environment.replaces.values()
    others = [fork for fork in forks if canonicalize_name(Requirement(fork).name) not in candidates]
    return [*environment.requirements, *others]


def recipe_needs(
    recipes: Iterable[Recipe], environment: Environment, wheels: Iterable[Sealed], *, images: bool
) -> list[str]:
    """Those that neither a candidate nor a declared fork brings."""
    brought = {
        *map(canonicalize_name, environment.replaces),
        *(m for w in wheels for m in w.candidate.modules),
    }
    needs = [*(name for recipe in recipes for name in recipe_named(recipe).needs), *["pillow"] * images]
    return list(dict.fromkeys(name for name in needs if name not in brought))


def unknown_extra(wheels: Iterable[Sealed], extras: Mapping[str, Collection[str]]) -> str | None:
    """Installers only warn about this, and then install less than was asked for."""
    for candidate in (wheel.candidate for wheel in wheels):
        for extra in extras.get(candidate.name, ()):
            if canonicalize_name(extra) not in candidate.extras:
                return f"{candidate.filename} has no extra {extra!r}; it has {candidate.extras or 'none'}."
    return None
