"""What the probe must be told of what a case expects."""

from dataclasses import asdict
from typing import Any

from acceptance.contracts.expected import Expected, Supervision, Unknown


def asked_of_the_probe(expected: Expected) -> dict[str, Any]:
    supervision = expected.supervision or Supervision()
    stated = {name: getattr(expected, name) for name in ("smoothing", "noise", "router", "limit")}
    preference = expected.preference
    is_whole = preference and not (preference.partial and expected.objective)
    return {
        "preference": asdict(preference) if preference and is_whole else None,
        "trains_weights": bool(expected.weights),
        "trains": expected.weights.patterns if expected.weights else [],
        **{name: None if isinstance(value, Unknown) else value for name, value in stated.items()},
        "task": expected.task or "custom",
        "objective": expected.objective or "custom",
        "saves_peft": bool(expected.saves_peft),
        "supervise": supervision.name,
        "template": supervision.template,
        "adamw": expected.adam,
        "evaluates": bool(expected.evaluates),
    }
