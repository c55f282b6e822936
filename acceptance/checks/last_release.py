"""What the last release's side of a case can serve for."""

import re

from packaging.version import Version

from acceptance.checks.case_facts import CaseFacts
from acceptance.checks.findings import NotRunError
from acceptance.checks.launches import launch_problem
from acceptance.checks.outcomes import outcome
from acceptance.contracts.comparing import versions_of
from acceptance.contracts.verdict import CheckResult, Stage

# The checks whose failure shows at each stage, or at any after it.
_SHOWN_FROM: dict[Stage, tuple[str, ...]] = {
    "start": ("setup.effective", "base.loaded"),
    "batches": ("ranks.complete", "steps.completed", "data.labels", "data.sharding", "data.coverage"),
    "loss": ("loss.replay", "model.layers", "model.causal"),
    "gradient": ("grad.finite", "grad.coverage", "grad.layers", "grad.replay", "grad.slope", "ranks.in-sync"),
    "update": ("adapter.moved", "base.frozen"),
    "saved": ("adapter.saved",),
}
_NUMBER = re.compile(r"\b\d[\d.,]*(e[-+]?\d+)?|/[\w./-]+")
_ALIKE_WITHIN = 2


def why_unfit(release: CaseFacts) -> str | None:
    """What it is recorded to have done wrong, so that nothing can be compared with it."""
    record = release.run.environments.get(release.plan.environment)
    if record and (installation := record.installation):
        damage = [*record.before.differing, *record.before.overlays] if record.before else []
        if installation.error or damage:
            return f"does not install here ({installation.error or damage[0]})"
        if any(result.error for result in installation.imports or ()):
            return "does not import"
    if not release.started:
        raise NotRunError(release.trouble or "The last release was not run.")
    if (problem := launch_problem(release.phase())) and problem.status != "failed":
        raise NotRunError(problem.message)
    if problem:
        return f"cannot train this case ({problem.message.rstrip('.')})"
    return None if release.ranks()[0].steps else "makes no step in this case"


def mended_check(release: CaseFacts, case: CaseFacts, stage: Stage) -> str | None:
    """One that the release fails and the candidate passes, and that explains a parting at this stage."""
    stages = list(_SHOWN_FROM)
    for name in (name for shown in stages[: stages.index(stage) + 1] for name in _SHOWN_FROM[shown]):
        if not case.applies(name):
            continue
        if (outcome(name, release).status, outcome(name, case).status) == ("failed", "passed"):
            return name
    return None


def has_versions(release: CaseFacts, pins: list[str]) -> bool:
    wheels = release.run.wheels_of(release.plan.environment)
    installed = {wheel.name: Version(wheel.version) for wheel in wheels}
    return versions_of(pins).items() <= installed.items()


def fail_alike(ours: CheckResult, theirs: CheckResult) -> bool:
    """The same words, whatever their numbers and paths, and a measurement of about the same size."""
    if theirs.status != "failed" or _NUMBER.sub("", ours.message) != _NUMBER.sub("", theirs.message):
        return False
    if isinstance(ours.observed, float) and isinstance(theirs.observed, float):
        low, high = sorted((abs(ours.observed), abs(theirs.observed)))
        return not high > _ALIKE_WITHIN * low
    return True
