"""LLaMA-Factory's names for preference losses and for what is trained. They can mean nothing else."""

from dataclasses import replace
from typing import Any

from acceptance.contracts.config import Objective
from acceptance.contracts.expected import UNSTATED, Expected, Unknown, Weights
from acceptance.probe.preference import LOSSES, Preference
from acceptance.recipes._recipe import Arguments, Stated

OF_PREFERENCE = ("pref_loss", "pref_beta", "pref_ftx", "dpo_label_smoothing", "simpo_gamma")
OF_WEIGHTS = (
    "finetuning_type",
    "freeze_trainable_layers",
    "freeze_trainable_modules",
    "freeze_extra_modules",
)
_OTHER_TERMS = (
    "pref_bco_weight",
    "ld_alpha",
    "ref_model",
    "ref_model_adapters",
    "ref_model_quantization_bit",
)


def names_in(value: Any) -> Any:
    return [name.strip() for name in value.split(",")] if isinstance(value, str) else value


def objective_of(args: Arguments) -> Objective | None:
    if args.get("stage") == "kto":
        return "kto"
    if args.get("stage") != "dpo":
        return "reward" if args.get("stage") == "rm" else None
    return (
        "orpo" if args.get("pref_loss") == "orpo" else "simpo" if args.get("pref_loss") == "simpo" else "dpo"
    )


def preference_of(stated: Stated, objective: str) -> Preference:
    args = {"pref_beta": 0.1, "simpo_gamma": 0.5, "pref_loss": "sigmoid"} | stated.args
    own, loss = replace(stated, args=args), str(args["pref_loss"]) if objective == "dpo" else objective
    other = [name for name in _OTHER_TERMS if args.get(name)] * (objective != "reward")
    other += ["pref_loss"] * (objective == "dpo" and loss not in LOSSES)
    return Preference(
        loss="sigmoid" if "pref_loss" in other else loss,
        beta=own.number("pref_beta"),
        label_smoothing=own.number("dpo_label_smoothing"),
        simpo_gamma=own.number("simpo_gamma"),
        sft_weight=(loss == "orpo") + own.number("pref_ftx") * (objective != "reward"),
        unknown=next(iter(other), ""),
    )


def on_pairs(known: Expected, objective: Objective | Unknown, preference: Preference) -> Expected:
    other = Unknown(f"With its '{preference.unknown}', the preference loss is not one that is recomputed.")
    return replace(
        known,
        task="pairs",
        objective=other if preference.unknown else objective,
        preference=preference,
        unknown_setting=preference.unknown,
        supervision=known.supervision and replace(known.supervision, prompts=False, last_answer_only=True),
    )


def weights_of(trains: str | list[str] | None, args: Arguments) -> Weights | Unknown:
    if args.get("finetuning_type") == "freeze":
        parts, layers = (
            names_in(args.get("freeze_trainable_modules", "all")),
            args.get("freeze_trainable_layers"),
        )
        extra = names_in(args.get("freeze_extra_modules")) or []
        return Weights([f"*{name}*" for name in extra], layers or 2, [] if "all" in parts else parts)
    if isinstance(trains, list):
        return Weights(trains)
    return Weights() if trains == "all" or args.get("finetuning_type") == "full" else UNSTATED
