"""Whether an edit changes training, and what would stop one that no check does."""

from collections.abc import Iterator
from contextlib import suppress

from acceptance.checks.case_facts import CaseFacts
from acceptance.checks.extents import judged_of
from acceptance.checks.findings import NotRunError
from acceptance.checks.pairing import Pair, described
from acceptance.checks.parting import compare, other_tensors
from acceptance.checks.sameness import why_no_release
from acceptance.checks.traces import trace_of
from acceptance.contracts.mutants import Effect
from acceptance.contracts.plan import REPEAT
from acceptance.contracts.verdict import Stage

_PARTS: dict[Stage, tuple[str, ...]] = {
    "start": (),
    "batches": ("data",),
    "loss": ("loss", "model"),
    "gradient": ("gradient",),
    "update": ("update",),
    "saved": ("saving",),
}


def effect_on(unedited: CaseFacts, edited: CaseFacts, phase: str = REPEAT) -> Effect | None:
    """None if the two train alike, within rounding and within what two unedited runs differ by."""
    pair = Pair("same.release", unedited, unedited, "the unedited wheel")
    try:
        trace = trace_of(edited, phase)
    except NotRunError as error:
        return Effect(stage="gradient", description=str(error), distance=1)
    gap = other_tensors(trace, pair.theirs)
    with suppress(ArithmeticError, LookupError, ValueError):
        gap = compare(trace, pair.theirs, pair.limits, trace_of(unedited, REPEAT)).parting
        if gap is None:
            return None
    if gap is None:
        return Effect(stage="gradient", description="The two runs cannot be compared.", distance=1)
    return Effect(stage=gap.stage, description=f"Training parts {described(gap)}.", distance=gap.distance)


def would_catch(effect: Effect, unedited: CaseFacts) -> Iterator[str]:
    judged = judged_of(unedited)
    for part in _PARTS[effect.stage]:
        if (extent := getattr(judged, part)).reason:
            how = "is not judged" if extent.extent == "none" else "is judged in part"
            yield f"In case {unedited.plan.name}, '{part}' {how}. {extent.reason}"
    if unedited.plan.settings.script:
        yield "If a setting is ignored: state it under 'args'. A script is held only to what its case states."
    if why_no_release(unedited):
        yield "'same-as: last-release' in the case, which stops any change to training that is not stated."
    else:
        yield "The case's comparison with the last release, which mutate leaves out."
