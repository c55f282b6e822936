"""What the probe must be told of what a case expects."""

from dataclasses import asdict
from typing import Any

from acceptance.contracts.expected import Expected, Supervision, Unknown


def _stated(value: float | Unknown) -> float | None:
    return None if isinstance(value, Unknown) else value


def asked_of_the_probe(expected: Expected) -> dict[str, Any]:
    supervision = expected.supervision or Supervision()
    preference = expected.preference
    is_whole = preference and not (preference.partial and expected.objective)
    return {
        "preference": asdict(preference) if preference and is_whole else None,
        "loss_settings": expected.loss_settings,
        "given_data": bool(expected.given_data),
        "head": expected.head,
        "given_model": bool(expected.given_model),
        "unreached": expected.unreached,
        "trains_weights": bool(expected.weights),
        "trains": expected.weights.patterns if expected.weights else [],
        "label_smoothing": _stated(expected.label_smoothing),
        "neftune_alpha": _stated(expected.neftune_alpha),
        "auxiliary_loss_weight": _stated(expected.auxiliary_loss_weight),
        "max_length": _stated(expected.limit),
        "task": expected.task or "custom",
        "objectives": [expected.objective or "custom", *expected.other_averages],
        "saves_peft": bool(expected.saves_peft),
        "supervise": supervision.name,
        "splits": supervision.splits
        or (supervision.may_split and (expected.head, expected.task) == ("causal", "sft")),
        "overwrites_starts": supervision.overwrites_starts,
        "end_text": supervision.end_text,
        "image_pixels": expected.image_pixels,
        "template": "chat" if expected.prompt_template else supervision.template,
        "optimizer": "AdamW" if expected.adam else expected.optimizer.formula,
        "evaluates": bool(expected.evaluates),
    }
