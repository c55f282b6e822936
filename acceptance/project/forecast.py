"""What will be judged of a case that comes from a trainer's own config, as far as its settings tell."""

from collections.abc import Iterator

from acceptance.checks.catalog import DECLARED
from acceptance.planning.cases import PlannedCase
from acceptance.recipes import expect

_CHECKS = {
    "the model": "model.layers",
    "the loss": "loss.replay",
    "the gradient": "grad.replay",
    "the update": "adapter.moved",
    "the data": "data.labels",
    "the rollouts": "data.rollouts",
    "the images": "data.images",
    "saving": "adapter.saved",
    "resuming": "resume.state",
}


def forecast(planned: PlannedCase) -> Iterator[str]:
    if not planned.case.args_from:
        return
    settings = planned.settings
    expected = expect(planned.plan("", ""))
    deepest = settings.model_copy(update={"depth": "full"})
    judged, left = [], []
    for part, name in _CHECKS.items():
        check = DECLARED[name]
        if not check.is_asked_for(deepest) or (name == "data.labels" and settings.trains_on_rollouts):
            continue
        if check.applies_to(settings, expected):
            judged.append(part)
        else:
            reason = check.why_not(expected) or f"It needs 'depth: {check.depth}'."
            left.append(f" Not {part}. {reason}")
    yield f"cases.{planned.name}: will judge {', '.join(judged)}.{''.join(left)}"
