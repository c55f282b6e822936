"""All that is known about each trainer, in a module of its name. Nothing else reads a trainer's arguments."""

from dataclasses import replace
from importlib import import_module
from typing import Any

from acceptance.contracts.base import EVIDENCE_FORMAT
from acceptance.contracts.expected import Expected, Unknown, unless
from acceptance.contracts.plan import CasePlan, Settings
from acceptance.recipes._deepspeed import under_deepspeed
from acceptance.recipes._hugging_face import CUSTOM, HOUSEKEEPING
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
        return replace(given, rows=case.data.rows, mentions=mentions)
    recipe = recipe_named(case.recipe)
    return Stated(case, recipe.arguments(case), recipe.lora(case), None)


def _holders(given: Stated, expected: Expected) -> dict[str, str | None]:
    settings = given.settings
    held = recipe_named(settings.recipe).holders(given, expected)
    args = [name for name in settings.args if not HOUSEKEEPING.fullmatch(name)]
    sections = {"args": args, "lora": settings.lora, "accelerate": settings.accelerate_settings}
    own = {"supervise": "data.labels", "rates": "setup.effective", "trains": "setup.effective"}
    return {key: check for key, check in own.items() if getattr(settings, key)} | {
        f"{section}.{key}": held.get(f"{section}.{key}") for section, keys in sections.items() for key in keys
    }


def _before_format_3(given: Stated, expected: Expected) -> Expected:
    """Its probe knew of plain cross-entropy alone, and of no rows that are set aside."""
    plain = given.settings.objective or not (expected.smoothing or expected.noise or expected.router)
    aside = unless(expected.held_out or expected.rows_used, "Some rows are set aside.")
    if expected.preference:
        unknown = Unknown("The release that made this evidence did not judge preference pairs.")
        expected = replace(expected, task=unknown, objective=unknown, supervision=unknown, preference=unknown)
    return replace(
        expected,
        objective=expected.objective if plain else CUSTOM,
        every_row=expected.every_row and aside,
        holders={},
    )


def _before_format_4(expected: Expected) -> Expected:
    """Its runs resumed a script only on its offer, and its probe did not read lead-ins off the template."""
    supervision = expected.supervision
    return replace(
        expected,
        checkpoints=expected.checkpoints and expected.offers_resume,
        supervision=supervision and replace(supervision, own_lead_in=supervision.own_template),
    )


def expect(
    case: CasePlan | Settings, evidence_format: int = EVIDENCE_FORMAT, told: Arguments | None = None
) -> Expected:
    given = replace(stated(case), told=told or {})
    settings, no_baseline = given.settings, case.no_baseline if isinstance(case, CasePlan) else None
    own = under_deepspeed(settings, recipe_named(settings.recipe).expect(given))
    quantised = own.quantised_on_loading or (given.model and given.model.quantised)
    sliced = "Under sequence parallelism, ranks cannot each run rows of their own."
    expected = replace(
        own,
        unquantised=unless(quantised, "The base model is quantised."),
        mergeable=own.mergeable
        and unless(own.kt, "An adapter trained under KT cannot be merged.")
        and unless(own.weights, "The model's own weights are trained, so there is nothing to merge."),
        single_answers=unless(own.preference, "Held-out pairs are judged by eval.replay."),
        several_ranks=unless(settings.ranks == 1, "The case has one rank."),
        whole_sequences=unless(settings.sequence_parallel > 1, sliced),
        has_baseline=unless(no_baseline, no_baseline or ""),
        holders=_holders(given, own),
    )
    if evidence_format < 4:
        expected = _before_format_4(expected)
    # The probe now tells by itself whether an adapter was taken out of the base.
    return (
        _before_format_3(given, expected) if evidence_format < 3 else replace(expected, base_as_stored=True)
    )
