"""Checks of what was installed, and of whether it was used."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from acceptance.checks.case_facts import CaseFacts
from acceptance.checks.findings import NotRunError, finding
from acceptance.checks.wheels import is_metapackage
from acceptance.contracts.rank import Usage
from acceptance.contracts.run import Candidate, EnvironmentRecord, ImportResult, Installation
from acceptance.contracts.verdict import CheckResult


@dataclass(frozen=True)
class Installed:
    """A case, seen for the sake of its environment."""

    case: CaseFacts

    @property
    def record(self) -> EnvironmentRecord:
        record = self.case.run.environments.get(self.case.plan.environment)
        if record is None:
            raise self.lacking("Nothing was installed.")
        return record

    def lacking(self, what: str) -> NotRunError:
        return NotRunError(self.case.trouble or what)

    @property
    def installation(self) -> Installation:
        if self.record.installation is None:
            raise self.lacking("Nothing was installed.")
        return self.record.installation

    @property
    def usages(self) -> list[Usage]:
        ranks = self.case.present().values() if self.case.started else ()
        return [facts.usage for facts in ranks if facts.usage]

    @property
    def finished(self) -> bool:
        ranks = self.case.present().values() if self.case.started else ()
        ended = [facts for facts in ranks if facts.usage and facts.state in ("trained", "finished")]
        return len(ended) == self.case.world_size(self.case.plan.settings.main_phase)


def env_resolves(installed: Installed) -> CheckResult:
    installation = installed.installation
    if installation.error:
        return finding("failed", f"The candidates cannot be installed: {installation.error}")
    locked = {package.name: package for package in installation.lock}
    for upstream, fork in installed.case.plan.settings.environment.replaces.items():
        if canonicalize_name(upstream) in locked or canonicalize_name(Requirement(fork).name) not in locked:
            return finding("failed", f"{fork} did not take the place of {upstream}.")
    for wheel in installed.case.run.wheels_of(installed.case.plan.environment):
        if wheel.name not in locked or locked[wheel.name].sha256 != wheel.sha256:
            return finding("failed", f"The resolved set does not hold the sealed {wheel.filename}.")
    return finding("passed", f"{len(locked)} packages were resolved and installed.", observed=len(locked))


def _origins(installed: Installed) -> Iterator[tuple[str, str]]:
    yield from (
        (result.module, result.origin) for result in installed.installation.imports or () if result.origin
    )
    yield from (origin for usage in installed.usages for origin in usage.origins.items())


def env_provenance(installed: Installed) -> CheckResult:
    record = installed.record
    after = record.after or installed.case.plan.audit
    for when, audit in (("after the install", record.before), ("after the jobs", after)):
        if audit is None:
            raise installed.lacking("The run ended before it." if record.before else "Nothing was installed.")
        if audit.overlays:
            message = (
                f"Another distribution overlays a candidate: {'; '.join(audit.overlays)}. For a fork, "
                "set 'replaces'."
            )
            return finding("failed", message, observed=len(audit.overlays), limit=0)
        if audit.differing:
            return finding("failed", f"Files differ from the wheel {when}: {', '.join(audit.differing)}.")
    wheels = installed.case.run.wheels_of(installed.case.plan.environment)
    own = {module for wheel in wheels for module in wheel.modules}
    for module, origin in _origins(installed):
        if module.partition(".")[0] in own and not origin.startswith(f"{record.prefix}/"):
            return finding(
                "failed", f"{module} was imported from {origin}, outside the environment.", observed=origin
            )
    files = record.before.files if record.before else 0
    return finding(
        "passed", f"{files} installed files match their wheels, before and after the jobs.", observed=files
    )


def _judge_imports(results: list[ImportResult], passed: str, failed: str) -> CheckResult:
    broken = [result for result in results if result.error]
    if broken:
        others = f" Also broken: {', '.join(result.module for result in broken[1:])}." if broken[1:] else ""
        message = f"{failed} {broken[0].module} fails: {broken[0].error}.{others}"
        return finding(
            "failed",
            message,
            observed=len(broken),
            limit=0,
            log=broken[0].log_tail,
            log_of=f"the import of {broken[0].module}",
        )
    return finding("passed", f"{passed}: {', '.join(result.module for result in results) or 'no module'}.")


def env_imports(installed: Installed) -> CheckResult:
    if (results := installed.installation.imports) is None:
        raise installed.lacking("Nothing was installed.")
    return _judge_imports(results, "These import", "Importing")


def env_as_user(installed: Installed) -> CheckResult:
    installation = installed.record.as_user
    if installation and installation.error:
        return finding(
            "failed", f"Without the config's pins, the candidates cannot be installed: {installation.error}"
        )
    if installation is None or installation.imports is None:
        raise installed.lacking("The pinned install came first, and failed.")
    return _judge_imports(
        installation.imports, "These import with no pins", "Without the config's pins, importing"
    )


ENVIRONMENT_CHECKS: dict[str, Callable[[Installed], CheckResult]] = {
    "env.resolves": env_resolves,
    "env.provenance": env_provenance,
    "env.imports": env_imports,
    "env.as-user": env_as_user,
}


def unexercised(installed: Installed) -> list[str]:
    """The entries of the case's `exercises` that ran on no rank."""
    wanted = installed.case.plan.settings.exercises if installed.finished else []
    return [entry for entry in wanted if not any(entry in usage.exercised for usage in installed.usages)]


def _first_calls(cases: list[Installed]) -> dict[str, str]:
    """Returns a function that ran, by the file name of each wheel whose code did."""
    ran = {}
    for installed in cases:
        for wheel in installed.case.run.wheels_of(installed.case.plan.environment):
            if calls := [usage.ran[wheel.name] for usage in installed.usages if wheel.name in usage.ran]:
                ran[wheel.filename] = calls[0]
    return ran


def candidate_exercised(
    cases: list[Installed], candidates: list[Candidate], metapackages: list[str], *, partial: bool
) -> CheckResult:
    for installed in cases:
        if idle := unexercised(installed):
            message = f"In case {installed.case.plan.name}, {', '.join(idle)} never ran."
            return finding("failed", message, observed=len(idle), limit=0)
    ran = _first_calls(cases)
    placed = {wheel.filename for one in cases for wheel in one.case.run.wheels_of(one.case.plan.environment)}
    wheels = [wheel for wheel in candidates if wheel.kind == "wheel"]
    projects = {wheel.name for wheel in wheels if wheel.filename in placed}
    # A project's wheels for other Pythons or platforms are for other runs; the gate sees them all.
    with_code = [wheel for wheel in wheels if not is_metapackage(wheel, wheels, metapackages)]
    due = [w for w in with_code if (w.filename in placed or w.name not in projects)]
    idle = [wheel.filename for wheel in due if wheel.filename not in ran]
    if not cases or not all(installed.finished for installed in cases):
        troubles = (installed.case.trouble for installed in cases)
        return finding("not-run", next(filter(None, troubles), "Not every job finished."))
    if idle and not partial:
        message = f"No job ran any code of {', '.join(idle)}. Being installed or imported does not count."
        if any(wheel.filename in idle and not (wheel.python_bytes or wheel.native_files) for wheel in due):
            message += " It holds no code. If that is meant, list its name under publish.metapackages."
        return finding("failed", message, observed=len(due) - len(idle), limit=len(due))
    if idle:
        return finding("not-applicable", f"Other cases may use {', '.join(idle)}; the gate will check that.")
    if not due:
        return finding("not-applicable", "Every candidate is a metapackage.")
    return finding("passed", "Jobs ran " + ", ".join(f"{call} of {name}" for name, call in ran.items()) + ".")
