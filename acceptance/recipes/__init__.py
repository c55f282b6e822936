"""All that is known about each trainer, in a module of its name. Nothing else reads a trainer's arguments."""

from dataclasses import replace
from importlib import import_module
from typing import Any

from acceptance.contracts.expected import Expected, unless
from acceptance.contracts.plan import CasePlan, Settings
from acceptance.recipes._deepspeed import under_deepspeed
from acceptance.recipes._heads import with_head
from acceptance.recipes._hugging_face import HOUSEKEEPING
from acceptance.recipes._objectives import with_reference_loss
from acceptance.recipes._recipe import Arguments, Recipe, Stated


def recipe_named(name: str) -> Recipe:
    recipe: Recipe = import_module(f"{__name__}.{name}").RECIPE
    return recipe


def stated(case: Any) -> Stated:
    """Of a CasePlan, or of Settings alone."""
    if isinstance(case, CasePlan):
        required = tuple(case.policy.require)
        given = Stated(case.settings, dict(case.args), dict(case.lora), case.model, case.data.text, required)
        mentions = None if case.mentions is None else tuple(case.mentions)
        return replace(
            given,
            rows=case.data.rows,
            has_labels=case.data.labelled,
            has_own_dataset=case.data.own_dataset,
            mentions=mentions,
        )
    recipe = recipe_named(case.recipe)
    return Stated(case, recipe.arguments(case), recipe.lora(case), None)


def _checked_by(given: Stated, expected: Expected) -> dict[str, str | None]:
    settings = given.settings
    held = recipe_named(settings.recipe).checked_by(given, expected)
    args = [name for name in settings.args if not HOUSEKEEPING.fullmatch(name)]
    sections = {"args": args, "lora": settings.lora, "accelerate": settings.accelerate_settings}
    own = {
        "supervise": "data.labels",
        "rates": "setup.effective",
        "trains": "setup.effective",
        "head": "loss.replay",
        "reward": "grad.replay",
        "reference-loss": "loss.replay",
    }
    return {key: check for key, check in own.items() if getattr(settings, key.replace("-", "_"))} | {
        f"{section}.{key}": held.get(f"{section}.{key}") for section, keys in sections.items() for key in keys
    }


def expect(case: CasePlan | Settings, reported: Arguments | None = None) -> Expected:
    """`reported` are the arguments that a Trainer said it was given, once it has run."""
    given = replace(stated(case), reported=reported or {})
    settings = given.settings
    no_baseline = case.no_baseline if isinstance(case, CasePlan) else None
    has_no_twins = isinstance(case, CasePlan) and not case.policy.twins
    own = under_deepspeed(settings, recipe_named(settings.recipe).expect(given))
    unreached = [*given.model.unreached, *given.model.unreached_by_images] if given.model else []
    own = with_head(given, replace(own, unreached=unreached))
    own = with_reference_loss(settings, own)
    quantised = own.quantised_on_loading or (given.model and given.model.quantised)
    sliced = "Under sequence parallelism, ranks cannot each run rows of their own."
    return replace(
        own,
        unquantised=unless(quantised, "The base model is quantised."),
        mergeable=own.mergeable
        and unless(own.kt, "An adapter trained under KT cannot be merged.")
        and unless(own.weights, "The model's own weights are trained, so there is nothing to merge."),
        single_answers=unless(own.preference, "Held-out pairs are judged by eval.replay."),
        several_ranks=unless(settings.ranks == 1, "The case has one rank."),
        whole_sequences=unless(settings.sequence_parallel > 1, sliced),
        has_baseline=unless(no_baseline, no_baseline or ""),
        has_twins=unless(has_no_twins, "The case names no other under 'same-as'."),
        checked_by=_checked_by(given, own),
    )
