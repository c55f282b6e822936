"""What only the recipes and the checks can tell about a case."""

from collections.abc import Iterator

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from acceptance.checks.catalog import ADJUSTABLE, DECLARED, WAIVABLE, within_depth
from acceptance.contracts.catalog import CHANGES_EXERCISED, RUN_CHECKS
from acceptance.contracts.comparing import versions_of
from acceptance.contracts.config import RECIPES, Case, Environment
from acceptance.contracts.fields import unknown_name
from acceptance.recipes import recipe_named


def _problem(error: ErrorDetails) -> str:
    if error["type"] == "value_error":
        return str(error["ctx"]["error"])
    if error["type"] == "missing":
        return "this key is required. Add it."
    if error["type"] in ("model_type", "dict_type"):
        return "a mapping of keys to values is expected here."
    shown = "" if isinstance(error["input"], dict | list) else f", not {error['input']!r}"
    return f"{error['msg']}{shown}."


def describe_all(invalid: ValidationError) -> list[str]:
    """A value that fits no member of a union has an error for each member, and the first is enough."""
    described: dict[tuple[str, str], str] = {}
    for error in invalid.errors():
        place = ".".join(str(part) for part in error["loc"] if "[" not in str(part))
        own = _problem(error) if error["type"] == "value_error" else ""
        described.setdefault((place, own), f"{place}: {_problem(error)}" if place else _problem(error))
    return list(described.values())


def _recipe_problems(case: Case) -> Iterator[str]:
    if (own := recipe_named(case.recipe)).lacking and not getattr(case, own.keys[0]):
        yield own.lacking
    stated = {key for key in case.model_fields_set if getattr(case, key) not in (None, {})}
    for name in (name for name in reversed(RECIPES) if name != case.recipe):
        for key in sorted(stated & set(recipe_named(name).keys) - set(own.keys)):
            stated.remove(key)
            yield f"{key!r} belongs to the {name} recipe. Add 'recipe: {name}', or remove it."


def _policy_problems(case: Case) -> Iterator[str]:
    every = [*DECLARED, *RUN_CHECKS]
    required = [name for name in case.require if name.partition(":")[0] != CHANGES_EXERCISED]
    for name in (name for name in (*required, *case.tolerances, *case.waive) if name not in every):
        yield unknown_name("check", name, [*every, *[CHANGES_EXERCISED] * (name in required)])
    for module in case.modules_to_exercise:
        if module and not all(part.isidentifier() for part in module.split(".")):
            yield f"{module!r} is no module's name. Write it like {CHANGES_EXERCISED}:trl.trainer."
    for name in (name for name in case.tolerances if name in every and name not in ADJUSTABLE):
        yield f"{name} has no tolerance. These do: {', '.join(ADJUSTABLE)}."
    for name in (name for name in case.waive if name in every):
        if name not in WAIVABLE:
            early = ", ".join(name for name in WAIVABLE if within_depth(name, "smoke"))
            yield f"{name} cannot be waived; only standard and full checks can, and {early}."
        if name in case.require:
            yield f"{name} is both required and waived. Remove one of the two."


def _requirement_problems(case: Case) -> Iterator[str]:
    for name in (name for name in case.require if name in (*DECLARED, *RUN_CHECKS) and name != "env.as-user"):
        if name in RUN_CHECKS:
            yield f"{name} judges every run as a whole. Remove it from 'require'."
        elif DECLARED[name].for_rollouts and not case.trains_on_rollouts:
            yield f"{name} is required, but it needs 'objective: grpo' or rloo."
        elif not (DECLARED[name].opt_in or within_depth(name, case.depth)):
            yield f"{name} is required, but it needs 'depth: {DECLARED[name].depth}'."
        elif (DECLARED[name].opt_in == "serve") != bool(case.serve):
            yield f"{name} is required, but a case of the {case.recipe} recipe never gets it."


def _comparison_problems(case: Case) -> Iterator[str]:
    if "same.case" in case.require and not case.twins:
        yield "same.case is required, and 'same-as' names no case. Name one."
    if case.forbids_releases and ("same.release" in case.require or case.changed):
        yield "'same-as: none' compares with no release. Remove it, or what the case says of one."
    timed = versions_of(case.baseline.releases if case.baseline else ())
    if timed and len(case.twins) < len(case.same_as or ()) and timed != versions_of(case.pins):
        yield "'same-as' and baseline.releases name different releases. Name the same, or use two cases."


def problems(case: Case) -> Iterator[str]:
    yield from _recipe_problems(case)
    yield from _policy_problems(case)
    yield from _requirement_problems(case)
    yield from _comparison_problems(case)


def environment_problems(environment: Environment) -> Iterator[str]:
    for mount in environment.mounts:
        if mount.endswith(":ro") and not environment.container:
            yield f"mounts: only a container keeps a job from writing to {mount}. Add one, or remove ':ro'."
