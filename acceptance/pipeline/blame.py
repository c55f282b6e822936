"""`blame`: finds the dependency whose change makes a case fail."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import distributions
from pathlib import Path
from typing import cast

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from acceptance.contracts.verdict import Verdict
from acceptance.environment.installer import InstallError
from acceptance.environment.provenance import site_packages
from acceptance.environment.resolver import Resolver
from acceptance.errors import RunnerError, UsageError
from acceptance.pipeline.bisecting import Step, Versions, moved, needed_changes
from acceptance.pipeline.locking import lock_of, parse_lock, shared_pins
from acceptance.pipeline.request import Request
from acceptance.planning.yaml_file import MAX_BYTES, read_text
from acceptance.reporting import wording
from acceptance.storage import read_evidence, read_runs

_REPEATS = 2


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


class _UnsteadyError(Exception):
    """The same versions passed in one try and failed in another."""


class Blame:
    def __init__(
        self, request: Request, case: str, resolver: Resolver, run: Callable[[Request, str], Verdict]
    ) -> None:
        self._request, self._case, self._resolver, self._run = request, case, resolver, run
        self._tries: list[_Try] = []
        self._good: Versions = {}

    def _new_try(self, versions: Versions) -> _Try:
        output, chosen = self._request.output / self._case / f"try-{len(self._tries) + 1}", (self._case,)
        lock = lock_of(self._request.config.with_needed(chosen).values(), versions)
        later = moved(self._good, versions)
        what = f"the later {', '.join(later)}" if later else "the earlier versions"
        what += ", again" if self._tries_of(versions) else ""
        request = replace(
            self._request, cases=chosen, lock=lock, output=output, for_release=False, explains_failures=False
        )
        verdict = self._run(request, what)
        if verdict.status == "inconclusive":
            why = next(wording.open_questions(verdict), "")
            raise RunnerError(f"A try was inconclusive. {why}", f"Its evidence is in {output}.")
        self._tries.append(_Try(versions, output, wording.cause(verdict)))
        return self._tries[-1]

    def _tries_of(self, versions: Versions) -> list[_Try]:
        return [one for one in self._tries if one.versions == versions]

    def _try(self, versions: Versions) -> _Try:
        return next(iter(self._tries_of(versions)), None) or self._new_try(versions)

    def _fails(self, versions: Versions) -> bool:
        return self._try(versions).cause is not None

    def _repeat(self, versions: Versions) -> None:
        """A case that fails now and then would otherwise name whichever package was being tried."""
        while len(self._tries_of(versions)) < _REPEATS:
            self._new_try(versions)
        tries = self._tries_of(versions)
        if len({one.cause is None for one in tries}) > 1:
            raise _UnsteadyError(" and ".join(str(one.output) for one in tries))

    def _installable(self, wanted: Versions, other: Versions) -> Versions:
        """A candidate may need more than the release that a lock was made for."""
        return _versions(replace(self._resolver, preferred={**other, **wanted}).versions())

    def _message(self, steps: list[Step], failing: Versions) -> Finding:
        found, good = self._try(failing), self._good
        names = sorted({name for last, first in steps for name in moved(last, first)})
        groups = [_leaders(moved(last, first), found.output) for last, first in steps]
        culprits = sorted({name for group in groups for name in group})
        passing = {name: last[name] for last, first in steps for name in moved(last, first)}
        earlier = {**passing, **good}
        changes = {name: f"{name} {earlier[name]} -> {failing.get(name, 'none')}" for name in names}
        between = ", ".join(f"{name} {passing[name]}" for name in culprits if passing[name] != earlier[name])
        along = ", ".join(change for name, change in changes.items() if name not in culprits)
        check = cast(wording.Cause, found.cause).check
        verb = "make it fail" if steps[1:] else "makes it fail"
        sentences = [f"{' and '.join(changes[name] for name in culprits)} {verb} {check.id}."]
        if steps[1:]:
            sentences.append("It fails only with these together.")
        if between:
            sentences.append(f"It still passes with {between}.")
        if along:
            sentences.append(f"That change brings these along, which could not be tried apart: {along}.")
        return Finding(culprits, " ".join([*sentences, check.message, f"The evidence is in {found.output}."]))

    def _search(self, bad: Versions) -> Finding:
        steps, failing = needed_changes(self._good, bad, partial(_mix, self._resolver), self._fails)
        if not self._fails(failing):
            return Finding(
                [], "It passes with the later versions too, so the failure did not come from them."
            )
        for last, _ in steps:
            self._repeat(last)
        self._repeat(failing)
        return self._message(steps, failing)

    def find(self, passed: Versions, failed: Versions) -> Finding:
        try:
            good, bad = self._installable(passed, failed), self._installable(failed, passed)
        except InstallError as error:
            return Finding([], f"The candidate cannot be installed with any versions: {error}")
        self._good = good
        forced = ", ".join(moved(passed, good))
        if not moved(good, bad):
            pinned = f" The candidate or the config rules out the earlier {forced}." if forced else ""
            return Finding([], f"No dependency that is free to move differs between the two.{pinned}")
        try:
            if not (cause := self._try(good).cause):
                return self._search(bad)
            self._repeat(good)
        except _UnsteadyError as places:
            return Finding(
                [], f"The case both passed and failed with the same versions, so none is named. See {places}."
            )
        hint = f"It rules out the earlier {forced}" if forced else "Look at its own changes"
        return Finding([], f"The candidate fails {cause.check.id} with the earlier versions too. {hint}.")
