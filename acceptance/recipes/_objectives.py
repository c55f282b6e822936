"""What follows from GRPO, RLOO, KTO, and a loss that the case supplies itself."""

import re
from dataclasses import replace

from acceptance.contracts.config import Case, Objective
from acceptance.contracts.expected import Expected, Unknown, unless
from acceptance.contracts.plan import Settings
from acceptance.errors import UsageError
from acceptance.probe.objectives import ON_ROLLOUTS
from acceptance.probe.recipes.objective_arguments import (
    OF_LOSS,
    OF_OBJECTIVES,
    OF_SAMPLER,
    sampler_from,
    unknown_setting,
)
from acceptance.recipes._recipe import Stated

FOR_ROLLOUTS = {"per_device_train_batch_size": 4, "num_generations": 4, "max_completion_length": 96}
"""A tiny model ends some of its completions within that length, so their lengths are uneven."""
STEPS = 6
OF_FACTORY_KTO = {
    "pref_beta": "beta",
    "kto_chosen_weight": "desirable_weight",
    "kto_rejected_weight": "undesirable_weight",
    "pref_ftx": "sft_weight",
}
"""LLaMA-Factory's names, each with the probe's."""
_AVERAGES = ("token-mean", "rank-mean", "batch-mean")
_NO_ANSWERS = Unknown("The model is trained on its own completions, which data.rollouts judges.")


def _validate_rollouts(place: str, case: Case) -> None:
    if not case.script:
        raise UsageError(f"{place}.objective: this recipe has no {case.objective} loss.", "Use a script.")
    for key in ("supervise", "sequence_parallel"):
        if key in case.model_fields_set and getattr(case, key) not in (None, 1):
            problem = f"{place}.{key.replace('_', '-')}: it cannot be used with {case.objective}."
            raise UsageError(problem, "Remove the key.")
    for name in ("num_generations", "max_completion_length", "num_iterations", "steps_per_generation"):
        least = 2 if name == "num_generations" else 1
        value = case.args.get(name)
        if value is not None and (type(value) is not int or value < least):
            problem = f"{place}.args.{name}: {value!r} is not a count."
            raise UsageError(problem, f"Write a whole number of at least {least}.")
    weights = case.args.get("reward_weights")
    if weights is not None and not (isinstance(weights, list) and len(weights) == max(len(case.reward), 1)):
        raise UsageError(
            f"{place}.args.reward_weights: it needs one number for each function under 'reward'.",
            "List both in the script's order.",
        )


def validate(place: str, case: Case, objective: Objective | None) -> None:
    if case.reward and objective not in (*ON_ROLLOUTS, "custom"):
        problem = f"{place}.reward: the case does not train on rollouts."
        raise UsageError(problem, "Set 'objective' to grpo or rloo.")
    if case.reference_loss and objective not in (None, "custom", *_AVERAGES):
        problem = f"{place}: 'reference-loss' takes the place of the built-in {objective} loss."
        raise UsageError(problem, "Remove one of the two.")
    if objective not in OF_LOSS:
        return
    if case.head not in (None, "causal"):
        problem = f"{place}.head: {objective} is recomputed for causal models alone."
        raise UsageError(problem, "Remove 'head', or set 'objective: custom'.")
    for key in ("overfit", "holdout"):
        if getattr(case, key):
            problem = f"{place}.{key}: it measures cross-entropy, which {objective} need not lower."
            raise UsageError(problem, "Remove the key.")
    if objective in ON_ROLLOUTS:
        _validate_rollouts(place, case)
    elif case.supervise not in (None, "last-answer"):
        raise UsageError(f"{place}.supervise: under KTO, only the last answer counts.", "Remove the key.")


def _with_loss(known: Expected, objective: Objective, stated: Stated) -> Expected:
    settings = {name: value for name, value in stated.args.items() if name in OF_OBJECTIVES}
    if objective == "kto":
        settings |= {own: stated.args[name] for name, own in OF_FACTORY_KTO.items() if name in stated.args}
    unknown = unknown_setting(objective, stated.reported | settings)
    other = Unknown(f"With its '{unknown}', the {objective} loss is not one that is recomputed.")
    return replace(
        known,
        task=objective,
        objective=other if unknown else objective,
        loss_settings=settings,
        unknown_setting=unknown,
        may_evaluate=Unknown(f"An evaluation under {objective} has no formula."),
    )


def on_labelled_answers(known: Expected, stated: Stated) -> Expected:
    supervision = known.supervision and replace(known.supervision, prompts=False, last_answer_only=True)
    return replace(_with_loss(known, "kto", stated), supervision=supervision)


def on_rollouts(known: Expected, objective: Objective, stated: Stated) -> Expected:
    """`stated` has the case's own arguments alone."""
    sampler = sampler_from(stated.args)
    accumulation = stated.number("gradient_accumulation_steps") or 2
    batches = (sampler.batches_per_round or accumulation) * (sampler.iterations or 1)
    has_long_rounds = accumulation % batches or stated.any_of("generation_batch_size")
    return replace(
        _with_loss(known, objective, stated),
        supervision=_NO_ANSWERS,
        prompt_template="template" in stated.settings.offers,
        learnable=Unknown("Each round has other completions, so the loss need not fall."),
        resumes_data=known.resumes_data
        and unless(has_long_rounds, "A round of sampling spans steps, and a checkpoint holds no rollouts."),
    )


def checked_by_the_loss(expected: Expected) -> dict[str, str]:
    if not isinstance(expected.task, str) or expected.task not in OF_LOSS:
        return {}
    held = dict.fromkeys((*OF_LOSS[expected.task], "sft_weight"), "grad.replay")
    if expected.task == "kto":
        return held | dict.fromkeys(OF_FACTORY_KTO, "grad.replay")
    return held | dict.fromkeys(OF_SAMPLER, "data.rollouts") | {"temperature": "grad.replay"}


def with_reference_loss(settings: Settings, known: Expected) -> Expected:
    """Unless the case says how a step's micro-batches are averaged, any usual way is right."""
    if not settings.reference_loss:
        return known
    is_stated = settings.objective in _AVERAGES
    others = ("rank-mean", "batch-mean", "batch-mean over full windows")
    return replace(
        known,
        task="reference_loss",
        objective=settings.objective if settings.objective and is_stated else "token-mean",
        other_averages=known.other_averages if is_stated or known.head != "causal" else others,
        objective_is_a_guess=False,
        label_smoothing=0.0,
        learnable=Unknown("The case's own loss need not fall."),
        may_evaluate=Unknown("An evaluation need not use the case's own loss."),
    )


def set_by_the_script(case: Case, text: str) -> set[str]:
    """Returns the defaults for rollouts that a script assigns, and does not look up among its arguments."""
    names = ["num_generations", "max_completion_length"] + ["max_steps"] * (case.depth != "smoke")
    return {
        name
        for name in names
        if name not in case.args
        if re.search(rf"\b{name}\s*=", text) and not re.search(rf"""["'.]{name}\b""", text)
    }
