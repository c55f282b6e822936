"""`verify`: does the index serve the released bytes, and no others?"""

from collections.abc import Callable
from time import monotonic, sleep

from packaging.utils import canonicalize_version
from pypi_simple import DistributionPackage

from acceptance.checks.findings import finding
from acceptance.checks.judge import judge_run
from acceptance.checks.outcomes import named
from acceptance.contracts.evidence import Evidence
from acceptance.contracts.run import Candidate
from acceptance.contracts.verdict import CheckResult, SealedFile, Verdict, status_of
from acceptance.errors import RunnerError, UsageError
from acceptance.release.dist import Dist
from acceptance.release.index import Index

_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 60.0

Page = dict[str, DistributionPackage]


def released_files(runs: list[Evidence], dist: Dist | None) -> list[Candidate]:
    """What a gate could have let through, tested or not.

    Of two builds of a file, the later one to pass counts. One that did not pass counts only if there is no
    other, since the gate may have had a waiver that the run did not.
    """
    files: dict[str, Candidate] = {}
    for evidence in sorted(runs, key=lambda evidence: judge_run(evidence).status == "passed"):
        run = evidence.run
        if run.source != "files" or not any(run.wheels_of(key) for key in run.environments):
            continue
        for file in run.candidates:
            if dist.holds(file) if dist else not file.built_from:
                files[file.filename] = file
    if not files:
        among = f" among those in {dist.folder}" if dist else ""
        raise UsageError(
            f"The evidence has no file that a case installed{among}.",
            "Give the evidence that the gate accepted.",
        )
    return list(files.values())


def _wrong(file: Candidate, digest: str, how: str) -> CheckResult:
    message = f"The index {how} other bytes for {file.filename} than were tested. Yank it."
    return finding("failed", message, observed=digest, limit=file.sha256)


def _look(index: Index, file: Candidate, pages: list[Page]) -> CheckResult:
    listed = [page[file.filename] for page in pages if file.filename in page]
    for package in listed:
        if (digest := package.digests.get("sha256", file.sha256).lower()) != file.sha256:
            return _wrong(file, digest, "lists")
        if package.is_yanked:
            return finding(
                "failed", f"{file.filename} is yanked: {package.yanked_reason or 'no reason is given'}."
            )
    if len(listed) < len(pages):
        return finding("not-run", f"The index does not list {file.filename}. Was it uploaded?")
    if (digest := index.download_digest(listed[0], file)) != file.sha256:
        return _wrong(file, digest, "serves")
    return finding("passed", f"The index serves {file.filename} as it was tested.")


def _strays(files: list[Candidate], pages: list[Page]) -> dict[str, CheckResult]:
    versions = {canonicalize_version(file.version) for file in files}
    names = {
        name
        for page in pages
        for name, package in page.items()
        if canonicalize_version(package.version or "") in versions and not package.is_yanked
    }
    return {
        name: finding("failed", f"The release also has {name}, which the gate never saw. Delete or yank it.")
        for name in sorted(names - {file.filename for file in files})
    }


def _poll(index: Index, files: list[Candidate], results: dict[str, CheckResult]) -> None:
    """Looks once for each file that is still open."""

    def is_open(file: Candidate) -> bool:
        return file.filename not in results or results[file.filename].status == "not-run"

    try:
        for project in sorted({file.name for file in files if is_open(file)}):
            own = [file for file in files if file.name == project]
            # A CDN caches the two forms apart, and installers differ in which they ask for.
            pages = [index.files(project, html=html) for html in (False, True)]
            results |= _strays(own, pages)
            for file in filter(is_open, own):
                results[file.filename] = _look(index, file, pages)
    except RunnerError as error:
        results |= {file.filename: finding("not-run", str(error)) for file in files if is_open(file)}


def verify(
    runs: list[Evidence], dist: Dist | None, index: Index, wait: float, on_wait: Callable[[str], None]
) -> Verdict:
    files = released_files(runs, dist)
    results: dict[str, CheckResult] = {}
    deadline = monotonic() + wait
    pause = _FIRST_PAUSE
    while True:
        _poll(index, files, results)
        status = status_of(results.values())
        left = deadline - monotonic()
        if status != "inconclusive" or left <= 0:
            break
        reason = next(result.message for result in results.values() if result.status == "not-run")
        on_wait(f"waiting for the index: {reason}")
        sleep(min(pause, left))
        pause = min(2 * pause, _LONGEST_PAUSE)
    return Verdict(
        format=1,
        status=status,
        run_ids=[evidence.run.run_id for evidence in runs],
        candidates=[SealedFile(filename=file.filename, sha256=file.sha256) for file in files],
        checks=[named("index.serves", result) for result in results.values()],
        cases=[],
    )
