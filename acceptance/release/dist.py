"""The folder that is about to be uploaded, held against what was tested."""

from dataclasses import dataclass
from pathlib import Path

from acceptance.checks.findings import finding
from acceptance.checks.wheels import sdist_mismatch
from acceptance.contracts.config import Publish
from acceptance.contracts.run import Candidate
from acceptance.contracts.verdict import CheckResult
from acceptance.errors import UsageError
from acceptance.storage import sha256_of


@dataclass(frozen=True)
class Dist:
    folder: Path
    files: dict[tuple[str, str], Path]
    """By name and SHA-256."""

    def path_of(self, candidate: Candidate) -> Path:
        return self.files[candidate.filename, candidate.sha256]

    def holds(self, candidate: Candidate) -> bool:
        return (candidate.filename, candidate.sha256) in self.files


def read_dist(folder: Path) -> Dist:
    if not folder.is_dir():
        raise UsageError(f"--dist {folder} is not a folder.", "Name the folder that will be uploaded.")
    # uv leaves a .gitignore there, and the publish action an attestation beside each file.
    paths = [
        p
        for p in sorted(folder.rglob("*"))
        if p.is_file() and p.name != ".gitignore" and p.suffix != ".attestation"
    ]
    return Dist(folder, {(path.name, sha256_of(path)): path for path in paths})


def let_through(
    dist: Dist, tested: list[Candidate], sealed: list[Candidate], limits: Publish
) -> list[Candidate]:
    """The files that were sealed and not tested, and that the config allows all the same."""
    names = {file.filename for file in tested}
    allowed = (
        file for file in sealed if file.filename not in names and limits.allows_untested(file.filename)
    )
    return list({file.filename: file for file in allowed if dist.holds(file)}.values())


def judge_dist(
    dist: Dist, tested: list[Candidate], untested: list[Candidate], sealed: list[Candidate], limits: Publish
) -> CheckResult:
    """`tested` are the wheels that the judged cases installed, and the sdists sealed with them."""
    if not dist.files:
        return finding("failed", f"{dist.folder} is empty.", observed=0, limit="at least one file")
    known = {(candidate.filename, candidate.sha256) for candidate in (*tested, *untested)}
    problems = []
    for name, digest in (file for file in dist.files if file not in known):
        if expected := next((sha256 for filename, sha256 in known if filename == name), None):
            problems.append(f"{name} has changed: its SHA-256 is {digest}, and {expected} was tested")
        elif any((candidate.filename, candidate.sha256) == (name, digest) for candidate in sealed):
            problems.append(
                f"{name} was sealed, but no case installed it: add a case that it fits, "
                "or list it under publish.untested"
            )
        else:
            problems.append(f"{name} is extra: no run was given these bytes")
    names = {name for name, _ in dist.files}
    missing = sorted({c.filename for c in tested if not c.built_from and c.filename not in names})
    problems += [f"{name} was tested, and is missing" for name in missing]
    for sdist in (file for file in tested if file.kind == "sdist" and not file.problems):
        # Each leg of a matrix may have sealed it beside another wheel.
        copies = (file for file in sealed if file.sha256 == sdist.sha256)
        merged = {wheel: paths for copy in copies for wheel, paths in copy.differences.items()}
        problems += filter(
            None, [sdist_mismatch(sdist.model_copy(update={"differences": merged}), tested, limits)]
        )
    if problems:
        return finding("failed", "; ".join(problems) + ".", observed=len(problems), limit=0)
    aside = f" Let through untested: {', '.join(file.filename for file in untested)}." if untested else ""
    count = len(dist.files) - len(untested)
    return finding("passed", f"{count} file(s) in {dist.folder} are the tested ones, byte for byte.{aside}")
