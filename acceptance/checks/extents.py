"""How far each part of a case's training was judged, and how to get the rest."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from acceptance.checks.case_facts import CaseFacts
from acceptance.checks.epochs import UNKNOWN
from acceptance.checks.findings import NotRunError
from acceptance.checks.layers import layers_of
from acceptance.checks.loosening import loosened
from acceptance.checks.outcomes import counts, outcome, was_judged
from acceptance.checks.rollouts import rollouts_of
from acceptance.checks.sameness import release_pair, twin_pair
from acceptance.checks.specification import DECLARED
from acceptance.contracts.expected import Supervision
from acceptance.contracts.verdict import Extent, Judged, Scope

Gaps = Callable[[CaseFacts], Iterator[str]]


def _model_gaps(case: CaseFacts) -> Iterator[str]:
    if not was_judged("model.layers", case):
        return
    layers = layers_of(case)
    if layers.source != "formulas":
        yield "The reference is the model's own code, so a fault in that code would pass."
    sampled = sum(part.name[-1].isdigit() for part in layers.parts)
    if sampled < (layers.depth or 0) and not was_judged("model.reference", case):
        yield f"{sampled} of {layers.depth} layers were compared. 'depth: full' compares the whole model."
    if left_out := [part.name for part in layers.parts if part.reason or part.adrift]:
        yield f"Not compared in full: {', '.join(left_out)}. See model.layers."
    if layers.uncovered.count:
        yield f"There is no formula for {layers.uncovered.count} of the trained tensors."


def _gradient_gaps(case: CaseFacts) -> Iterator[str]:
    if not was_judged("grad.replay", case) or was_judged("grad.slope", case):
        return
    external = max(setup.external_tensors for setup in case.setups.values())
    if external and not any(replay.external for replay in case.ranks()[0].replay or ()):
        yield f"{external} tensors outside autograd were left out."
    elif not was_judged("grad.layers", case):
        yield "A wrong backward inside the model would pass, since the replay shares it."


def _update_gaps(case: CaseFacts) -> Iterator[str]:
    first = case.ranks()[0]
    if not any(step.learning_rate for step in first.steps):
        yield "No step had a learning rate above 0. Use 'depth: standard'."
    elif not (first.coverage and first.coverage.updates):
        yield "Only that tensors moved. There is no formula for this optimizer."
    elif any(setup.external_tensors for setup in case.setups.values()):
        yield "Of the tensors outside autograd, only that they moved."
    elif first.coverage.without_formula:
        yield f"Of {first.coverage.without_formula} tensors, only that they moved. They have no formula."
    elif first.coverage.coarse:
        yield f"{first.coverage.coarse} tensors have 16 bits and no fp32 master, which hides small errors."
    elif first.setup and first.setup.weights and first.setup.weights.unsampled:
        yield f"Of {first.setup.weights.unsampled} unsampled tensors, only that they moved."
    elif len(first.steps) == 1:
        yield "One step shows nothing of the optimizer's state or the schedule. Use 'depth: standard'."


def _image_gaps(case: CaseFacts) -> Iterator[str]:
    if not case.plan.settings.has_images:
        if case.plan.model and case.plan.model.has_processor:
            yield "The model takes images, and the rows have none. Use 'data: builtin:images'."
    elif not was_judged("data.images", case):
        yield f"The images were not judged. {_why_lacking('data.images', case)}"
    else:
        images = case.each("images", lambda facts: facts.images).values()
        if not all(facts.has_formula for facts in images):
            yield "The reference for pixels is the model's own processor, so a fault in that would pass."
        if any(facts.unknown for facts in images):
            yield "The images of rows that could not be told from others were not compared."


def _data_gaps(case: CaseFacts) -> Iterator[str]:
    if not was_judged("data.labels", case):
        return
    yield from _image_gaps(case)
    if was_judged("data.coverage", case) and (case.with_reported.supervision or Supervision()).splits:
        return  # Each token was accounted for.
    rows = list(case.each("rows", lambda facts: facts.rows).values())
    if case.expected.classifies and not case.plan.data.labelled:
        yield "The script makes up its own classes. It can state 'head', and offer 'labels'."
    elif case.expected.head != "causal":
        yield "The special tokens around the text were not compared."
    elif not any(facts.reading and facts.reading.rendered for facts in rows):
        yield "The template's own tokens were not compared. A script can offer 'template'."
    elif case.expected.supervision and case.expected.supervision.own_lead_in:
        yield "Template text before an answer may be learnt unnoticed. A script can offer 'template'."
    if any(facts.truncated.count for facts in rows):
        yield "Rows were cut at a length that the case does not state. State max_length under 'args'."
    if any(UNKNOWN in batch for facts in rows for batch in facts.batches):
        yield "Some rows could not be told from others."


def _policy_gaps(case: CaseFacts) -> Iterator[str]:
    if not was_judged("grad.replay", case):
        return
    if rollouts_of(case)[0].lengths < 2:
        yield "All completions were equally long, so a wrong average would pass. Raise max_completion_length."
    margins = [replay.margins for replay in case.ranks()[0].replay or () if replay.margins]
    is_off_policy = len(rollouts_of(case)[0].round_starts) < len(case.ranks()[0].steps)
    if is_off_policy and not any(one.clipped for one in margins):
        yield "No ratio was clipped. Lower epsilon, or raise the learning rate."


def _rollout_gaps(case: CaseFacts) -> Iterator[str]:
    if not was_judged("data.rollouts", case):
        return
    first = rollouts_of(case)[0]
    if not first.saw_sampling:
        yield "The sampling was not seen, so completions were taken as they reached the model."
    elif first.sampling_error is None:
        yield "With dropout or a penalty, the sampler's probabilities were not compared with the policy's."
    if first.moved:
        yield (
            "Left padding moves this model's positions, and the trainer passes no position ids. Padded rows "
            "were not compared with the sampler's."
        )
    if not case.expected.given_data:
        yield "The script has prompts of its own."


def _rank_gaps(case: CaseFacts) -> Iterator[str]:
    if whole := case.setups[0].persistent_tensors:
        yield f"ZeRO-3 left {whole} small tensors whole. Lower stage3_param_persistence_threshold."


def _no_gaps(_case: CaseFacts) -> Iterator[str]:
    yield from ()


@dataclass(frozen=True)
class Aspect:
    needed: tuple[str, ...]
    """The checks that together judge it in full."""
    helping: tuple[str, ...] = ()
    """Those that judge a part of it, or that the case may rule out at no loss."""
    gaps: Gaps = _no_gaps
    """What those checks left out in this run."""


_ASPECTS = {
    "model": Aspect(("model.layers",), ("base.loaded", "model.causal", "model.reference"), _model_gaps),
    "loss": Aspect(("loss.replay",)),
    "gradient": Aspect(("grad.replay",), ("grad.layers", "grad.slope"), _gradient_gaps),
    "update": Aspect(("adapter.moved",), (), _update_gaps),
    "data": Aspect(("data.labels", "data.coverage"), (), _data_gaps),
    "saving": Aspect(("adapter.saved", "adapter.reload"), ("adapter.merge",)),
    "resume": Aspect(("resume.state", "resume.data", "resume.continuity")),
    "ranks": Aspect(("ranks.in-sync", "data.sharding", "grad.replay"), ("grad.layers",), _rank_gaps),
}
_ON_ROLLOUTS = _ASPECTS | {
    "loss": Aspect(("loss.replay",), (), _policy_gaps),
    "data": Aspect(("data.rollouts",), (), _rollout_gaps),
    "ranks": Aspect(("ranks.in-sync", "data.rollouts", "grad.replay"), ("grad.layers",), _rank_gaps),
}


def _why_lacking(name: str, case: CaseFacts) -> str:
    if not DECLARED[name].is_asked_for(case.plan.settings):
        needed = f"{name} needs 'depth: {DECLARED[name].depth}'."
        return " ".join(filter(None, [DECLARED[name].why_not(case.expected), needed]))
    if name in case.policy.waive:
        return f"{name} is waived."
    return outcome(name, case).message


def _extent(aspect: Aspect, case: CaseFacts, wider: list[str]) -> Extent:
    checks = (*aspect.needed, *aspect.helping)
    lacking = [name for name in aspect.needed if not counts(name, case)]
    reasons = [_why_lacking(name, case) for name in lacking[:1]]
    if not any(counts(name, case) for name in checks):
        return Extent(extent="none", reason=reasons[0])
    waived = (name for name in aspect.helping if name in case.policy.waive and case.applies(name))
    reasons += [f"{name} is waived." for name in waived if not counts(name, case)]
    reasons += [f"The tolerance of {name} is loosened." for name in checks if name in wider]
    with suppress(NotRunError):
        reasons += aspect.gaps(case)
    return Extent(extent="partial", reason=" ".join(reasons)) if reasons else Extent(extent="full")


def _compared_with(case: CaseFacts, part: str) -> list[str]:
    """The references whose training that part of the case's equals."""
    releases = [release_pair(case)] if outcome("same.release", case).status == "passed" else []
    names = case.twins if outcome("same.case", case).status == "passed" else ()
    twins = [twin_pair(case, name) for name in names]
    if part == "ranks":
        twins = [pair for pair in twins if pair.reference.plan.settings.ranks != case.plan.settings.ranks]
    return [pair.name for pair in (*releases, *twins) if part != "saving" or pair.has_compared_the_files]


def _with_comparisons(part: str, extent: Extent, case: CaseFacts) -> Extent:
    is_compared = part != "resume" and case.format.records("trace")
    if extent.extent == "full" or not is_compared or not (references := _compared_with(case, part)):
        return extent
    unchanged = f"Compared with {' and '.join(references)}, which shows it unchanged, not right."
    return Extent(extent="partial", reason=f"{unchanged} {extent.reason}")


def judged_of(case: CaseFacts) -> Judged:
    if case.plan.settings.serve:
        return Judged(**dict.fromkeys(_ASPECTS, Extent(extent="none", reason="The case serves a model.")))
    wider = loosened(case)
    aspects = _ON_ROLLOUTS if case.plan.settings.trains_on_rollouts else _ASPECTS
    extents = {name: _extent(aspect, case, wider) for name, aspect in aspects.items()}
    extents = {name: _with_comparisons(name, extent, case) for name, extent in extents.items()}
    if case.plan.settings.ranks == 1:
        extents["ranks"] = Extent(extent="none", reason="The case has one rank. Set 'ranks: 2'.")
    return Judged(**extents)


def scope_of(case: CaseFacts) -> Scope:
    settings = case.plan.settings
    first = case.present().get(0) if case.started else None
    setup = first.setup if first else None
    return Scope(
        model=settings.model,
        device=settings.device,
        dtype=setup.dtype if setup else None,
        ranks=settings.ranks,
        sharding=setup.sharding if setup else None,
        depth=settings.depth,
    )
