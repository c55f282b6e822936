"""All that is known about each trainer, in a module of its name. Nothing else reads a trainer's arguments."""

from dataclasses import replace
from importlib import import_module
from typing import Any

from acceptance.contracts.expected import Expected, unless
from acceptance.contracts.plan import CasePlan, Settings
from acceptance.recipes._recipe import Recipe, Stated


def recipe_named(name: str) -> Recipe:
    recipe: Recipe = import_module(f"{__name__}.{name}").RECIPE
    return recipe


def stated(case: Any) -> Stated:
    """Of a CasePlan, or of Settings alone."""
    if isinstance(case, CasePlan):
        return Stated(case.settings, dict(case.args), dict(case.lora), case.model)
    recipe = recipe_named(case.recipe)
    return Stated(case, recipe.arguments(case), recipe.lora(case), None)


def expect(case: CasePlan | Settings) -> Expected:
    given = stated(case)
    settings, no_baseline = given.settings, case.no_baseline if isinstance(case, CasePlan) else None
    own = recipe_named(settings.recipe).expect(given)
    quantised = own.quantised_on_loading or (given.model and given.model.quantised)
    sliced = "Under sequence parallelism, ranks cannot each run rows of their own."
    return replace(
        own,
        unquantised=unless(quantised, "The base model is quantised."),
        mergeable=unless(own.kt, "An adapter trained under KT cannot be merged."),
        several_ranks=unless(settings.ranks == 1, "The case has one rank."),
        whole_sequences=unless(settings.sequence_parallel > 1, sliced),
        has_baseline=unless(no_baseline, no_baseline or ""),
    )
