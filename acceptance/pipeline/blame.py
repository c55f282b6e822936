"""`blame`: finds the dependency whose change makes a case fail."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from acceptance.contracts.verdict import Verdict
from acceptance.environment.installer import InstallError
from acceptance.environment.provenance import site_packages
from acceptance.environment.resolver import Resolver
from acceptance.errors import RunnerError, UsageError
from acceptance.pipeline.bisecting import Versions, bisect, moved
from acceptance.pipeline.locking import lock_of, parse_lock, shared_pins
from acceptance.pipeline.request import Request
from acceptance.planning.yaml_file import MAX_BYTES, read_text
from acceptance.reporting import wording
from acceptance.storage import read_evidence, read_runs


@dataclass(frozen=True)
class Finding:
    culprits: list[str]
    """None, if no dependency is at fault."""
    message: str


@dataclass(frozen=True)
class _Try:
    versions: Versions
    output: Path
    cause: wording.Cause | None


def _versions(pins: Collection[str]) -> Versions:
    return dict(pin.split("==") for pin in pins)


def read_lock(request: Request, case: str, source: Path, option: str) -> Versions:
    """Of a file that `plan --lock` wrote, or of the latest install of the case in a folder of evidence."""
    if source.is_file():
        lock = parse_lock(read_text(source, "lock", MAX_BYTES))
        pins = shared_pins(lock, case, request.config.config.cases[case].environment)
    else:
        runs = (evidence.run for evidence in reversed(read_runs([source], option)))
        pins = next(filter(None, (run.pins_of(case) for run in runs)), [])
    if not pins:
        raise UsageError(
            f"{option} {source} has no versions for case {case}.", "Name a run that installed it."
        )
    return _versions(pins)


def _mix(resolver: Resolver, one: Versions, other: Versions, names: Collection[str]) -> Versions | None:
    bounds = [f"{name}=={other[name]}" for name in names]
    for name in (one.keys() & other.keys()) - set(names):
        low, high = sorted(Version(Version(lock[name]).public) for lock in (one, other))
        bounds.append(f"{name}>={low},<={high}")
    try:
        return _versions(replace(resolver, pins=(), bounds=bounds, preferred={**other, **one}).versions())
    except InstallError:
        return None


def _leaders(names: list[str], evidence: Path) -> list[str]:
    """Of packages that move together, those that require the others."""
    prefixes = (one.prefix for one in read_evidence(evidence).run.environments.values() if one.prefix)
    installed = distributions(path=[str(site_packages(Path(one))) for one in prefixes if Path(one).is_dir()])
    lines = (line for one in installed if canonicalize_name(one.name) in names for line in one.requires or ())
    needs = (need for need in map(Requirement, lines) if "extra" not in str(need.marker))
    return sorted(set(names) - {canonicalize_name(need.name) for need in needs}) or names


class Blame:
    def __init__(
        self, request: Request, case: str, resolver: Resolver, run: Callable[[Request, str], Verdict]
    ) -> None:
        self._request, self._case, self._resolver, self._run = request, case, resolver, run
        self._tries: list[_Try] = []

    def _try(self, versions: Versions, what: str) -> _Try:
        if earlier := next((one for one in self._tries if one.versions == versions), None):
            return earlier
        output, chosen = self._request.output / self._case / f"try-{len(self._tries) + 1}", (self._case,)
        lock = lock_of(self._request.config.with_adapters(chosen).values(), versions)
        verdict = self._run(replace(self._request, cases=chosen, lock=lock, output=output), what)
        if verdict.status == "inconclusive":
            why = next(wording.open_questions(verdict), "")
            raise RunnerError(f"A try was inconclusive. {why}", f"Its evidence is in {output}.")
        self._tries.append(_Try(versions, output, wording.cause(verdict)))
        return self._tries[-1]

    def _installable(self, wanted: Versions, other: Versions) -> Versions:
        """A candidate may need more than the release that a lock was made for."""
        return _versions(replace(self._resolver, preferred={**other, **wanted}).versions())

    def find(self, passed: Versions, failed: Versions) -> Finding:
        try:
            good, bad = self._installable(passed, failed), self._installable(failed, passed)
        except InstallError as error:
            return Finding([], f"The candidate cannot be installed with any versions: {error}")
        forced = {name: good[name] for name in moved(passed, good)}
        if not moved(good, bad):
            pinned = (
                f" The candidate or the config rules out the earlier {', '.join(forced)}." if forced else ""
            )
            return Finding([], f"No dependency that is free to move differs between the two.{pinned}")
        if cause := self._try(good, "the earlier versions").cause:
            hint = f"It rules out the earlier {', '.join(forced)}" if forced else "Look at its own changes"
            return Finding([], f"The candidate fails {cause.check.id} with the earlier versions too. {hint}.")

        def attempt(versions: Versions) -> _Try:
            return self._try(versions, f"the later {', '.join(moved(good, versions))}")

        last, first = bisect(good, bad, partial(_mix, self._resolver), lambda one: bool(attempt(one).cause))
        if not (found := attempt(first)).cause:
            return Finding(
                [], "It passes with the later versions too, so the failure did not come from them."
            )
        names = moved(last, first)
        culprits = _leaders(names, found.output)
        earlier = {**last, **good}
        changes = {name: f"{name} {earlier[name]} -> {first[name]}" for name in names}
        between = ", ".join(f"{name} {last[name]}" for name in culprits if last[name] != earlier[name])
        along = ", ".join(change for name, change in changes.items() if name not in culprits)
        return Finding(
            culprits,
            f"{' and '.join(changes[name] for name in culprits)} makes it fail {found.cause.check.id}. "
            + (f"It still passes with {between}. " if between else "")
            + (f"That change brings these along, which could not be tried apart: {along}. " if along else "")
            + f"{found.cause.check.message} The evidence is in {found.output}.",
        )
