"""The arguments that a case's recipe hands to its trainer."""

from typing import Any

from acceptance.contracts.config import Case
from acceptance.recipes import recipe_named


def trainer_arguments(name: str, case: Case) -> dict[str, Any]:
    recipe_named(case.recipe).validate(name, case)
    return recipe_named(case.recipe).arguments(case)


def lora_arguments(case: Case) -> dict[str, Any]:
    return recipe_named(case.recipe).lora(case)
