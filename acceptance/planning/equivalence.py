"""Whether two spellings of a case train the same thing."""

from dataclasses import replace
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from acceptance.contracts.expected import Expected
from acceptance.contracts.plan import Settings
from acceptance.planning.cases import recorded
from acceptance.recipes import expect, recipe_named
from acceptance.recipes._methods import names_in

_SETS = ("exercises", "unused", "offers", "trains", "imports", "pass-env", "mounts", "undeclared")
_SETS_OF_PEFT = (
    *("target_modules", "exclude_modules", "modules_to_save", "target_parameters", "layers_to_transform"),
    "trainable_token_indices",
)
_SETS_OF_LLAMAFACTORY = (
    "lora_target",
    "additional_target",
    "freeze_trainable_modules",
    "freeze_extra_modules",
)
# Where one of these is left out, the recipe decides it.
_DERIVED = ("objective", "supervise", "trains", "sharding")


def normal_requirement(line: str) -> str:
    requirement = Requirement(line)
    requirement.name = canonicalize_name(requirement.name)
    requirement.extras = set(map(canonicalize_name, requirement.extras))
    return str(requirement)


def _with_sets_sorted(section: dict[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    lists = {key: section[key] for key in keys if isinstance(section.get(key), list)}
    return section | {key: sorted({str(item) for item in items}) for key, items in lists.items()}


def _environment(stated: dict[str, Any], python: str | None) -> dict[str, Any]:
    environment = _with_sets_sorted(stated, _SETS)
    for key in ("requirements", "install"):
        if stated[key] is not None:
            environment[key] = sorted({normal_requirement(line) for line in stated[key]})
    replaces = stated["replaces"].items()
    environment["replaces"] = {canonicalize_name(name): normal_requirement(fork) for name, fork in replaces}
    environment["python"] = stated["python"] or python
    return environment


def _expectation(settings: Settings) -> Expected:
    """Without the list of what the case states."""
    return replace(expect(settings), checked_by={})


def _normal_form(settings: Settings, python: str | None) -> dict[str, Any]:
    """`python` stands in where the case states none."""
    recipe = recipe_named(settings.recipe)
    form = _with_sets_sorted(settings.model_dump(mode="json", exclude={"has_images"}), _SETS)
    form["environment"] = _environment(form["environment"], python)
    form["lora"] = _with_sets_sorted(recipe.lora(settings), _SETS_OF_PEFT)
    # A script may ignore what it is handed, and is held to an argument only where its case states it.
    args = dict(settings.args) if settings.script else recipe.arguments(settings)
    args |= {key: names_in(args[key]) for key in _SETS_OF_LLAMAFACTORY if key in args}
    form["args"] = _with_sets_sorted(args, _SETS_OF_LLAMAFACTORY)
    for key in (key for key in _DERIVED if form[key] is not None):
        if _expectation(settings.model_copy(update={key: None})) == _expectation(settings):
            form[key] = None
    return form


def difference(ran: Settings, configured: Settings, ran_on_python: str | None = None) -> str | None:
    """In words, how the settings of some evidence differ from the config's."""
    ran = recorded(ran)
    if ran == configured:
        return None
    before, now = _normal_form(ran, ran_on_python), _normal_form(configured, ran_on_python)
    differences = []
    for key in (key for key in now if before[key] != now[key]):
        pairs = {key: (before[key], now[key])}
        if isinstance(before[key], dict) and isinstance(now[key], dict):
            pairs = {
                f"{key}.{name}": (before[key].get(name), now[key].get(name))
                for name in before[key] | now[key]
            }
        changes = [
            f"{name} was {old!r}, and is {new!r} in the config"
            for name, (old, new) in pairs.items()
            if old != new
        ]
        differences += changes or [f"a key of {key} is set to null in one and absent from the other"]
    return "; ".join(differences) or None
