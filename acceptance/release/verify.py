"""`verify`: does the index serve the tested bytes?"""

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
from acceptance.release.index import Index

_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 60.0


def released_files(runs: list[Evidence]) -> tuple[list[Candidate], set[str]]:
    """What a gate could have let through, and the names of those among them that it would not miss.

    Of two builds of a file, the later one to pass counts. One that did not pass counts only if there is no
    other, since the gate may have had a waiver that the run did not.
    """
    files: dict[str, Candidate] = {}
    required = set()
    for evidence in sorted(runs, key=lambda evidence: judge_run(evidence).status == "passed"):
        run = evidence.run
        wheels = [wheel for key in run.environments for wheel in run.wheels_of(key)]
        for file in run.candidates if run.source == "files" else ():
            tested = file in wheels or (file.kind == "sdist" and any(w.name == file.name for w in wheels))
            if not file.built_from and wheels:
                files[file.filename] = file
                required |= {file.filename} if tested else set()
    if not required:
        raise UsageError(
            "The evidence has no file that a case installed.", "Give the evidence that the gate accepted."
        )
    return list(files.values()), required


def _wrong(file: Candidate, digest: str, how: str) -> CheckResult:
    message = f"The index {how} other bytes for {file.filename} than were tested. Yank it."
    return finding("failed", message, observed=digest, limit=file.sha256)


def _look(index: Index, file: Candidate, pages: list[dict[str, DistributionPackage]]) -> CheckResult:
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
    if (digest := index.download_digest(listed[0])) != file.sha256:
        return _wrong(file, digest, "serves")
    return finding("passed", f"The index serves {file.filename} as it was tested.")


def _strays(files: list[Candidate], page: dict[str, DistributionPackage]) -> set[str]:
    versions = {canonicalize_version(file.version) for file in files}
    same = {name for name, package in page.items() if canonicalize_version(package.version or "") in versions}
    return same - {file.filename for file in files}


def verify(runs: list[Evidence], index: Index, wait: float, on_wait: Callable[[str], None]) -> Verdict:
    files, required = released_files(runs)
    results: dict[str, CheckResult] = {}
    strays, deadline, pause = set(), monotonic() + wait, _FIRST_PAUSE
    while True:
        pending = [f for f in files if f.filename not in results or results[f.filename].status == "not-run"]
        for project in sorted({file.name for file in pending}):
            own = [file for file in pending if file.name == project]
            try:
                # A CDN caches the two forms apart, and installers differ in which they ask for.
                pages = [index.files(project, html=html) for html in (False, True)]
                strays |= _strays([file for file in files if file.name == project], pages[0])
                results |= {file.filename: _look(index, file, pages) for file in own}
                for name in {file.filename for file in own} - required - pages[0].keys():
                    results[name] = finding(
                        "not-applicable", f"{name} was not tested, and is not on the index."
                    )
            except RunnerError as error:
                results |= {file.filename: finding("not-run", str(error)) for file in own}
        status = status_of(results.values())
        if status != "inconclusive" or (left := deadline - monotonic()) <= 0:
            break
        on_wait(
            "waiting for the index: " + next(r.message for r in results.values() if r.status == "not-run")
        )
        sleep(min(pause, left))
        pause = min(2 * pause, _LONGEST_PAUSE)
    return Verdict(
        format=1,
        status=status,
        run_ids=[evidence.run.run_id for evidence in runs],
        candidates=[
            SealedFile(filename=file.filename, sha256=file.sha256)
            for file in files
            if results[file.filename].status != "not-applicable"
        ],
        notes=[f"The release also has {name}, which is not in the evidence." for name in sorted(strays)],
        checks=[named("index.serves", result) for result in results.values()],
        cases=[],
    )
