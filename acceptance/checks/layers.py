"""Does each sampled layer compute what the reference layer does, in both directions?"""

import math
from collections.abc import Callable
from typing import NamedTuple

from acceptance.checks.case_facts import CaseFacts
from acceptance.checks.declaration import check
from acceptance.checks.findings import NotRunError, exceeds, finding, listing, severity
from acceptance.checks.launches import launch_problem
from acceptance.checks.methods import asks_for_quantisation, asks_for_unread_quantisation, is_asked_kind
from acceptance.checks.reads import Read
from acceptance.checks.tolerances import MOST_NOISE, MOST_QUANTISED_NOISE, NOISE_FACTOR
from acceptance.contracts.plan import LAYERS
from acceptance.contracts.rank import Deviation, Layers, Part
from acceptance.contracts.verdict import CheckResult

_READS = ("layers_recorded", Read("layers", LAYERS))
_APPLIES = "given_model whole_sequences layers_as_stored"
_SOURCES = {"formulas": "the family's formulas", "model code": "the model's own code"}


class Compared(NamedTuple):
    part: str
    deviation: Deviation
    limit: float


def layers_of(case: CaseFacts) -> Layers:
    case.each("layers_recorded", lambda facts: facts.layers_recorded or None)
    if problem := launch_problem(case.phase(LAYERS)):  # Nothing of the trainer runs there.
        raise NotRunError(f"In the {LAYERS} launch: {problem.message}")
    layers = case.each("layers", lambda facts: facts.layers, LAYERS)[0]
    if layers.trainer_modules:
        raise NotRunError(f"The reference process imported {', '.join(layers.trainer_modules)}.")
    if not layers.parts or not all(part.reason or part.forward for part in layers.parts):
        raise NotRunError("The evidence has a layer with neither results nor a reason. Run again.")
    return layers


def _forward(deviation: Deviation) -> str:
    if deviation.what == "link":
        return f"the hidden state changes between {deviation.module}"
    if deviation.what == "weight":
        return f"the quantised weight of {deviation.module} differs from the file's"
    return f"the output{f' of {deviation.module}' if deviation.module else ''} differs from the reference's"


def _backward(deviation: Deviation) -> str:
    if deviation.what == "link":
        return f"the gradient changes between {deviation.module}"
    if deviation.what == "tensor":
        return f"the gradient of {deviation.module} differs from the reference's"
    return f"the gradient that {deviation.module or 'its own code'} passes back differs from the reference's"


def _is_a_layer(part: Part) -> bool:
    return part.name[-1].isdigit()


def _ruled_out(case: CaseFacts, part: Part) -> str | None:
    """Why the case or the model's files leave a part without a reference. What the wheel did is no reason."""
    expected, setup, model = case.expected, case.setups[0], case.plan.model
    if model and (reason := model.no_reference.get("layers" if _is_a_layer(part) else "ends")):
        return f"the model rules it out: {reason}"
    if expected.preference and expected.preference.loss == "reward" and not _is_a_layer(part):
        return "a reward model's head is not in the model's files"
    if is_asked_kind(expected, setup):
        return f"there is no formula for an adapter of the kind {setup.adapter_kind}"
    if asks_for_unread_quantisation(expected):
        return "the case quantises the model in a form that is not read"
    # setup.effective holds the wheel to a start that the case or its script asks for.
    started = setup.placement is not None and setup.placement.started
    if started and (setup.initialisation in ("loftq", None) or asks_for_quantisation(expected)):
        return "the adapter's initialisation is written into quantised weights"
    return None


def _left_out(reasons: dict[str, str]) -> str:
    names: dict[str, list[str]] = {}
    for name, reason in reasons.items():
        names.setdefault(reason, []).append(name)
    return "".join(f" Not rebuilt: {', '.join(parts)}, because {reason}." for reason, parts in names.items())


def _wrong(case: CaseFacts, wrong: list[Compared], describe: Callable[[Deviation], str]) -> CheckResult:
    # A wrong state spoils the tensors' gradients too, and is nearer to the cause.
    worst = max(wrong, key=lambda one: (one.deviation.what != "tensor", severity(one.deviation.error)))
    deviation = worst.deviation
    others = list(dict.fromkeys(one.part for one in wrong if one.part != worst.part))
    also = f" Also wrong: {', '.join(others)}." if others else ""
    message = f"In {worst.part}, {describe(deviation)} by {deviation.error:.1%}.{also}"
    ranks = range(case.plan.settings.ranks) if deviation.rank is None else [deviation.rank]
    return finding("failed", message, observed=deviation.error, limit=worst.limit, ranks=ranks)


def _ensure_measured(case: CaseFacts, layers: Layers, compared: list[Compared], floor: float) -> None:
    """Each part is either ruled out, or compared with a reference whose own noise is small."""
    lacking = {part.name: part.reason for part in layers.parts if part.reason and not _ruled_out(case, part)}
    if lacking:
        raise NotRunError(f"{_left_out(lacking).strip()} Waive the check if that is meant.")
    rebuilt = {one.part for one in compared}
    if empty := [p.name for p in layers.parts if _is_a_layer(p) and not p.reason and p.name not in rebuilt]:
        raise NotRunError(f"The evidence has no result for {', '.join(empty)}. Run again.")
    most_noise = MOST_QUANTISED_NOISE if asks_for_quantisation(case.expected) else MOST_NOISE
    for one in compared:
        noise, error = one.deviation.noise, one.deviation.error
        if math.isnan(noise) or exceeds(error, floor + NOISE_FACTOR * min(noise, most_noise)):
            raise NotRunError(
                f"In {one.part}, rounding to {layers.dtype} alone moves the reference by {noise:.0%}, so a "
                f"difference of {error:.0%} shows nothing. Train in a higher precision."
            )


def _judge(
    case: CaseFacts, name: str, pick: Callable[[Part], list[Deviation]], describe: Callable[[Deviation], str]
) -> CheckResult:
    layers = layers_of(case)
    if layers.disorder:
        return finding("failed", f"In a pass through the model, {layers.disorder}.", ranks=case.ranks())
    floor = case.tolerance(name, layers.dtype)
    compared = [
        Compared(part.name, deviation, floor + NOISE_FACTOR * deviation.noise)
        for part in layers.parts
        for deviation in pick(part)
    ]
    bounded = [one for one in compared if math.isfinite(one.limit)]
    if wrong := [one for one in bounded if exceeds(one.deviation.error, one.limit)]:
        return _wrong(case, wrong, describe)
    _ensure_measured(case, layers, compared, floor)
    left_out = _left_out(
        {p.name: reason for p in layers.parts if p.reason and (reason := _ruled_out(case, p))}
    )
    rebuilt = [part for part in layers.parts if _is_a_layer(part) and not part.reason]
    if not rebuilt and not left_out:
        raise NotRunError("The evidence has no layer. Run again.")
    if not rebuilt:
        return finding("not-applicable", left_out.strip())
    nearest = max(bounded or compared, key=lambda one: one.deviation.error / (one.limit or 1))
    aside = f" Left at their start: {listing(layers.uncovered)}." if layers.uncovered.count else ""
    if adrift := [part.name for part in layers.parts if part.adrift]:
        aside += f" In {', '.join(adrift)}, only the typical token was judged, and no expert's tensors."
    share = f" ({len(rebuilt)} of {layers.depth} layers)" if layers.depth else ""
    parts = ", ".join(dict.fromkeys(one.part for one in compared))
    message = f"By {_SOURCES[layers.source]}, these are right: {parts}{share}.{left_out}{aside}"
    return finding("passed", message, observed=nearest.deviation.error, limit=nearest.limit)


@check("model.layers", "smoke", *_READS, tolerance=(1e-3, 1e-2, 2e-2), applies=_APPLIES, waivable=True)
def model_layers(case: CaseFacts) -> CheckResult:
    return _judge(case, "model.layers", lambda part: part.forward, _forward)


@check("grad.layers", "smoke", *_READS, tolerance=(1e-3, 1e-2, 3e-2), applies=_APPLIES, waivable=True)
def grad_layers(case: CaseFacts) -> CheckResult:
    return _judge(case, "grad.layers", lambda part: part.backward, _backward)
