"""What a run can tell its user beyond the verdict."""

from collections.abc import Iterable, Iterator

from acceptance.checks.shipping import sdist_mismatch, tag_mismatch, why_unbuilt
from acceptance.checks.wheels import unpublishable
from acceptance.contracts.config import Environment, Publish
from acceptance.contracts.run import Candidate, RunRecord
from acceptance.environment.archives import Sealed
from acceptance.environment.candidates import installed_by
from acceptance.environment.sources import sibling_mismatch
from acceptance.planning.config_file import ConfigFile


def _file_problem(
    file: Sealed, sealed: list[Sealed], installed: list[Candidate], limits: Publish
) -> str | None:
    candidate = file.candidate
    is_listed = limits.allows_untested(candidate.filename)
    if candidate.kind == "sdist":
        if candidate.build_error:
            return why_unbuilt(candidate)
        return sdist_mismatch(candidate, installed, limits)
    if candidate in installed or candidate.built_from:
        return None
    if not is_listed:
        return f"on this machine no case installs {candidate.filename}, and publish.untested does not list it"
    return sibling_mismatch(file, [other for other in sealed if other.candidate in installed], limits)


def gate_warnings(
    config: ConfigFile, sealed: list[Sealed], known: Iterable[Environment], tag: str | None
) -> Iterator[str]:
    """What the gate will refuse however well the training goes. It considers every case of the config."""
    files = [entry.candidate for entry in sealed]
    limits = config.config.publish
    yield from (f"wheel.publishable: {problem}" for problem in unpublishable(files, limits))
    pythons = {environment.inherit: environment.python for environment in known if environment.inherit}
    environments = {}
    for name, case in config.select().items():
        python = pythons.get(case.environment.inherit or "", case.environment.python)
        environments[name] = case.environment.model_copy(update={"python": python})
    installed = installed_by(environments, sealed)
    problems = [_file_problem(file, sealed, installed, limits) for file in sealed]
    yield from (
        f"gate.dist: {problem}" for problem in (*problems, tag_mismatch(tag, files, limits)) if problem
    )


def _lock(run: RunRecord, case: str) -> dict[str, tuple[str, str | None]]:
    environments = (run.environments.get(plan.environment) for plan in run.cases if plan.name == case)
    installation = next((entry.installation for entry in environments if entry), None)
    return (
        {package.name: (package.version, package.sha256) for package in installation.lock}
        if installation
        else {}
    )


def _change(name: str, before: tuple[str, str | None] | None, now: tuple[str, str | None] | None) -> str:
    if before and now:
        return (
            f"{name} {now[0]} has other bytes"
            if before[0] == now[0]
            else f"{name} {before[0]} is now {now[0]}"
        )
    return f"{name} {now[0]} is new" if now else f"{name} is gone"


def differences_from(earlier: list[RunRecord], run: RunRecord) -> Iterator[str]:
    """For each case: how its packages differ from those of the latest earlier run of it."""
    for plan in run.cases if earlier else ():
        now = _lock(run, plan.name)
        before = next(filter(None, (_lock(other, plan.name) for other in reversed(earlier))), None)
        if not before:
            yield f"The earlier evidence has no install of case {plan.name} to compare with."
        elif now:
            names = [name for name in sorted(before | now) if before.get(name) != now.get(name)]
            changes = "; ".join(_change(name, before.get(name), now.get(name)) for name in names)
            how = f"differently from the earlier run: {changes}" if names else "exactly as in the earlier run"
            yield f"Case {plan.name} resolved {how}."
