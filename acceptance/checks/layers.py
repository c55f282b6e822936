"""Does each sampled layer compute what the plain layer does, in both directions?"""

from collections.abc import Callable

from acceptance.checks.case_facts import CaseFacts
from acceptance.checks.declaration import check
from acceptance.checks.findings import NotRunError, exceeds, finding, listing, severity
from acceptance.checks.launches import launch_problem
from acceptance.checks.reads import Read
from acceptance.checks.tolerances import NOISE_FACTOR
from acceptance.contracts.plan import LAYERS
from acceptance.contracts.rank import Deviation, Layers, Part
from acceptance.contracts.verdict import CheckResult

_READS = ("layers_recorded", Read("layers", LAYERS))
_APPLIES = "given_model whole_sequences layers_as_stored"
_SOURCES = {"formulas": "the family's formulas", "model code": "the model's own code"}


def _facts(case: CaseFacts) -> Layers:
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
    return f"the output{f' of {deviation.module}' if deviation.module else ''} differs from the plain one"


def _backward(deviation: Deviation) -> str:
    if deviation.what == "link":
        return f"the gradient changes between {deviation.module}"
    if deviation.what == "tensor":
        return f"the gradient of {deviation.module} differs from the plain one"
    return f"the gradient that {deviation.module or 'its own code'} passes back differs from the plain one"


def _left_out(layers: Layers) -> str:
    names: dict[str, list[str]] = {}
    for part in layers.parts:
        if part.reason:
            names.setdefault(part.reason, []).append(part.name)
    return "".join(f" Not rebuilt: {', '.join(parts)}, because {reason}." for reason, parts in names.items())


def _judge(
    case: CaseFacts, name: str, pick: Callable[[Part], list[Deviation]], describe: Callable[[Deviation], str]
) -> CheckResult:
    layers = _facts(case)
    if layers.disorder:
        return finding("failed", f"In a pass through the model, {layers.disorder}.", ranks=case.ranks())
    floor = case.tolerance(name, layers.dtype)

    def limit(deviation: Deviation) -> float:
        return floor + NOISE_FACTOR * deviation.noise

    # Where the plain layer itself overflows in the dtype of training, it shows nothing.
    found = [(part, one) for part in layers.parts for one in pick(part) if limit(one) < float("inf")]
    wrong = [(part, one) for part, one in found if exceeds(one.error, limit(one))]
    if wrong:
        # A wrong state spoils the tensors' gradients too, and is nearer to the cause.
        part, worst = max(wrong, key=lambda entry: (entry[1].what != "tensor", severity(entry[1].error)))
        others = list(dict.fromkeys(other.name for other, _ in wrong if other is not part))
        also = f" Also wrong: {', '.join(others)}." if others else ""
        message = f"In {part.name}, {describe(worst)} by {worst.error:.1%}.{also}"
        ranks = range(case.plan.settings.ranks) if worst.rank is None else [worst.rank]
        return finding("failed", message, observed=worst.error, limit=limit(worst), ranks=ranks)
    compared = list(dict.fromkeys(part.name for part, _ in found))
    sampled = [part for part in layers.parts if part.name[-1].isdigit()]
    if not any(part.name in compared for part in sampled):
        if not (sampled or _left_out(layers)) or not all(part.reason for part in sampled):
            raise NotRunError("No layer gave a finite result to compare with.")
        return finding("not-applicable", _left_out(layers).strip())
    nearest = max((one for _, one in found), key=lambda one: one.error / (limit(one) or 1))
    aside = f" Left at their start: {listing(layers.uncovered)}." if layers.uncovered.count else ""
    if adrift := [part.name for part in layers.parts if part.adrift]:
        aside += f" In {', '.join(adrift)}, only the typical token was judged, and no expert's tensors."
    message = (
        f"By {_SOURCES[layers.source]}, these are right: {', '.join(compared)}.{_left_out(layers)}{aside}"
    )
    return finding("passed", message, observed=nearest.error, limit=limit(nearest))


@check(
    "model.layers", "smoke", *_READS, tolerance=(1e-3, 1e-2, 2e-2), applies=_APPLIES, waivable=True, since=2
)
def model_layers(case: CaseFacts) -> CheckResult:
    return _judge(case, "model.layers", lambda part: part.forward, _forward)


@check(
    "grad.layers", "smoke", *_READS, tolerance=(1e-3, 1e-2, 3e-2), applies=_APPLIES, waivable=True, since=2
)
def grad_layers(case: CaseFacts) -> CheckResult:
    return _judge(case, "grad.layers", lambda part: part.backward, _backward)
