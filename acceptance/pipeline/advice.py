"""What a run can tell its user beyond the verdict."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

from acceptance.checks.wheels import sdist_mismatch, unpublishable
from acceptance.contracts.config import Environment
from acceptance.contracts.run import RunRecord
from acceptance.environment.archives import Sealed
from acceptance.environment.candidates import choose_wheels
from acceptance.errors import UsageError
from acceptance.planning.config_file import ConfigFile


def gate_warnings(
    config: ConfigFile, sealed: list[Sealed], known: Iterable[Environment] = ()
) -> Iterator[str]:
    """What the gate will refuse however well the training goes. It considers every case of the config."""
    files, limits, installed = [entry.candidate for entry in sealed], config.config.publish, []
    yield from (f"wheel.publishable: {problem}" for problem in unpublishable(files, limits))
    pythons = {environment.inherit: environment.python for environment in known if environment.inherit}
    for name, case in config.select().items():
        python = pythons.get(case.environment.inherit or "", case.environment.python)
        environment = case.environment.model_copy(update={"python": python})
        with suppress(UsageError):  # A case that was not chosen may be for another machine.
            installed += [wheel.candidate for wheel in choose_wheels(name, environment, sealed)]
    for file in files:
        if file.kind == "sdist" and (mismatch := sdist_mismatch(file, installed, limits)):
            yield f"gate.dist: {mismatch}"
        elif file.kind == "wheel" and file not in installed and not limits.allows_untested(file.filename):
            yield (
                f"gate.dist: on this machine no case installs {file.filename}, "
                "and publish.untested does not list it"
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
