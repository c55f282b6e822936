"""Sorts the files of a release into tested and untested ones, and holds --dist against them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from acceptance.checks.findings import finding
from acceptance.checks.shipping import sdist_mismatch, tag_mismatch, why_unbuilt
from acceptance.contracts.config import Case, Publish
from acceptance.contracts.run import Candidate, RunRecord
from acceptance.contracts.verdict import CheckResult
from acceptance.environment.archives import Sealed, read_archive
from acceptance.environment.candidates import installed_by
from acceptance.environment.sources import sibling_mismatch, without_generated
from acceptance.release.dist import Dist

_FIRST_FORMAT_THAT_BUILDS = 4


@dataclass(frozen=True)
class Shipment:
    dist: Dist
    sealed: list[Candidate]
    """All that any run was given."""
    tested: list[Candidate]
    """The wheels that the deciding cases installed, and the sdists that were compared with them."""
    untested: list[Candidate]
    """The others in --dist that the config lets through."""
    for_other_cases: list[Candidate]
    """In a rehearsal: those that only the cases which it leaves out would install."""
    notes: list[str]

    @property
    def released(self) -> list[Candidate]:
        return [*filter(self.dist.holds, self.tested), *self.untested, *self.for_other_cases]


def _merged(sdist: Candidate, sealed: list[Candidate]) -> Candidate:
    """Each leg of a matrix may have sealed it beside another wheel, and only some may have built it."""
    copies = sorted((file for file in sealed if file.sha256 == sdist.sha256), key=lambda file: file.was_built)
    differences = {wheel: paths for copy in copies for wheel, paths in copy.differences.items()}
    return copies[-1].model_copy(update={"differences": differences})


def _from_earlier_releases(runs: list[RunRecord]) -> set[str]:
    """The digests of the sdists that were sealed only by releases that did not build them."""
    formats: dict[str, int] = {}
    for run in runs:
        for file in (file for file in run.candidates if file.kind == "sdist"):
            formats[file.sha256] = max(run.format, formats.get(file.sha256, 0))
    return {digest for digest, number in formats.items() if number < _FIRST_FORMAT_THAT_BUILDS}


def _as_compared_today(sdist: Candidate, dist: Dist) -> Candidate:
    """Those releases listed every file that differs, and left the excusing to the gate."""
    if not dist.holds(sdist):
        return sdist
    held = read_archive(dist.path_of(sdist)).files
    differences = {wheel: without_generated(paths, held) for wheel, paths in sdist.differences.items()}
    return sdist.model_copy(update={"differences": differences})


def _tested(
    dist: Dist, installed: list[Candidate], runs: list[RunRecord], notes: list[str]
) -> list[Candidate]:
    sealed = [file for run in runs for file in run.candidates]
    current = {file.filename for file in installed if dist.holds(file)}
    built_from = {file.built_from for file in installed}
    earlier = _from_earlier_releases(runs)
    tested = []
    for file in {(file.filename, file.sha256): file for file in installed}.values():
        if file.kind == "wheel" or file.problems:
            tested.append(file)
        elif not dist.holds(file) and file.filename in current:
            continue
        elif (sdist := _merged(file, sealed)).was_built or file.filename in built_from:
            tested.append(sdist)
        elif file.sha256 in earlier:
            tested.append(_as_compared_today(sdist, dist))
            notes.append(f"An earlier release compared the sources of {file.filename}, and did not build it.")
    return tested


def shipment_of(
    dist: Dist,
    installed: list[Candidate],
    runs: list[RunRecord],
    limits: Publish,
    left_out: Mapping[str, Case],
) -> Shipment:
    sealed = [file for run in runs for file in run.candidates]
    notes: list[str] = []
    tested = _tested(dist, installed, runs, notes)
    names = {file.filename for file in tested}
    rest = {
        file.filename: _merged(file, sealed)
        for file in sealed
        if file.filename not in names and dist.holds(file)
    }
    at_hand = [Sealed(file, Path()) for file in sealed if dist.holds(file)]
    expected = installed_by({name: case.environment for name, case in left_out.items()}, at_hand)
    projects = {wheel.name for wheel in expected} - {file.name for file in tested}
    untested, for_other_cases = [], []
    for file in rest.values():
        if limits.allows_untested(file.filename):
            untested.append(file)
        elif any(file.filename == wheel.filename for wheel in expected) or (
            file.was_built and file.name in projects
        ):
            for_other_cases.append(file)
            notes.append(f"Only a case that this rehearsal leaves out would test {file.filename}.")
    return Shipment(dist, sealed, tested, untested, for_other_cases, notes)


def _why_unknown(name: str, digest: str, shipment: Shipment) -> str:
    for file in (*shipment.tested, *shipment.untested):
        if file.filename == name:
            return f"{name} has changed: its SHA-256 is {digest}, and {file.sha256} was tested"
    for file in shipment.sealed:
        if (file.filename, file.sha256) != (name, digest):
            continue
        if file.kind == "sdist" and any(file.name == other.name for other in shipment.tested):
            return why_unbuilt(file)
        return (
            f"{name} was sealed, but no case installed it: add a case that it fits, "
            "or list it under publish.untested"
        )
    return f"{name} is extra: no run was given these bytes"


def _problems(shipment: Shipment, limits: Publish, tag: str | None) -> Iterator[str | None]:
    dist, tested = shipment.dist, shipment.tested
    known = {(file.filename, file.sha256) for file in shipment.released}
    yield from (
        _why_unknown(name, digest, shipment) for name, digest in dist.files if (name, digest) not in known
    )
    missing = {file.filename for file in tested if not file.built_from} - {name for name, _ in dist.files}
    yield from (f"{name} was tested, and is missing" for name in sorted(missing))
    for file in (
        file for file in (*tested, *shipment.untested) if file.kind == "sdist" and not file.problems
    ):
        yield sdist_mismatch(file, tested, limits)
    installed = [Sealed(file, dist.path_of(file)) for file in tested if dist.holds(file)]
    for file in (file for file in shipment.untested if file.kind == "wheel"):
        yield sibling_mismatch(Sealed(file, dist.path_of(file)), installed, limits)
    yield tag_mismatch(tag, shipment.released, limits)


def judge_dist(shipment: Shipment, limits: Publish, tag: str | None) -> CheckResult:
    dist = shipment.dist
    if not dist.files:
        return finding("failed", f"{dist.folder} is empty.", observed=0, limit="at least one file")
    if problems := [problem for problem in _problems(shipment, limits, tag) if problem]:
        return finding("failed", "; ".join(problems) + ".", observed=len(problems), limit=0)
    untested = ", ".join(file.filename for file in shipment.untested)
    aside = f" Let through untested: {untested}." if untested else ""
    count = sum(map(dist.holds, shipment.tested))
    return finding("passed", f"{count} file(s) in {dist.folder} are the tested ones, byte for byte.{aside}")
