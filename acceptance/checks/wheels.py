"""Checks of the candidate files themselves."""

from collections import Counter
from collections.abc import Iterable, Iterator

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename
from packaging.version import Version

from acceptance.checks.findings import finding
from acceptance.contracts.config import Publish
from acceptance.contracts.run import Candidate
from acceptance.contracts.verdict import CheckResult

_METAPACKAGE_PYTHON_BYTES = 4096


def is_metapackage(
    wheel: Candidate, candidates: Iterable[Candidate] = (), declared: Iterable[str] = ()
) -> bool:
    """Whether it is there to install others. A wheel that has lost its code still has its dependencies.

    So it has at most a stub, and either pins a package that is released with it, or the config names it.
    """
    if wheel.native_files or wheel.python_bytes >= _METAPACKAGE_PYTHON_BYTES or not wheel.requires:
        return False
    if wheel.name in {canonicalize_name(name) for name in declared}:
        return True
    versions = {other.name: other.version for other in candidates}
    for requirement in map(Requirement, wheel.requires):
        name = canonicalize_name(requirement.name)
        pins = {f"=={version}" for version in (wheel.version, versions.get(name)) if version}
        if name != wheel.name and str(requirement.specifier) in pins:
            return True
    return False


def wheel_valid(candidates: list[Candidate]) -> CheckResult:
    if problems := [f"{c.filename}: {'; '.join(c.problems)}" for c in candidates if c.problems]:
        return finding("failed", ". ".join(problems) + ".", observed=len(problems), limit=0)
    if not candidates:
        return finding("not-run", "No candidate was sealed.")
    return finding("passed", f"{len(candidates)} file(s) agree with their names, metadata and hashes.")


def _refusals(file: Candidate, limits: Publish) -> Iterator[str]:
    if file.size > limits.max_file_size:
        yield f"has {file.size:,} bytes, above max-file-size of {int(limits.max_file_size):,}"
    if Version(file.version).local and not limits.allow_local_versions:
        yield f"has the local version {file.version}"
    if not limits.allow_direct_urls:
        yield from (f"depends on {r.name} by URL" for r in map(Requirement, file.requires) if r.url)
    yield from () if limits.allow_any_metadata else file.refusals
    normal = file.name.replace("-", "_")
    if not file.filename.startswith(f"{normal}-"):
        yield f"does not start with the normalised name {normal}"
    if file.kind == "wheel" and not limits.allow_linux_tags:
        platforms = sorted({tag.platform for tag in parse_wheel_filename(file.filename)[3]})
        yield from (
            f"has the tag {p}, not a manylinux one"
            for p in platforms
            if p.startswith("linux_") and "armv" not in p
        )


def unpublishable(candidates: list[Candidate], limits: Publish) -> list[str]:
    files = [candidate for candidate in candidates if not candidate.built_from]
    problems = [f"{file.filename} {refusal}" for file in files for refusal in _refusals(file, limits)]
    sizes: Counter[str] = Counter()
    for file in files:
        sizes[file.name] += file.size
    return problems + [
        f"{name} is above max-project-size" for name, size in sizes.items() if size > limits.max_project_size
    ]


def wheel_publishable(problems: list[str], *, enforced: bool, asked: bool = False) -> CheckResult:
    if not problems and asked:
        return finding("passed", "Nothing was found that the index would refuse.")
    if not problems:
        return finding(
            "passed", "The files' names, sizes and metadata are in order. The index was not asked."
        )
    if enforced:
        return finding(
            "failed", f"The index would refuse it: {'; '.join(problems)}.", observed=len(problems), limit=0
        )
    return finding(
        "not-applicable", f"Only the gate enforces this, and it will refuse: {'; '.join(problems)}."
    )
