"""Reasons why files must not be released, however well the training went."""

import re
from contextlib import suppress

from packaging.version import InvalidVersion, Version

from acceptance.contracts.config import Publish
from acceptance.contracts.run import Candidate

_VERSION_IN_TAG = re.compile(r"(?:^|[-_/@v])(\d+(?:\.\d+)+)(.*)|^v(\d+)$")


def listing(paths: list[str]) -> str:
    return f"{len(paths)} file(s), like {', '.join(paths[:3])}"


def why_unbuilt(sdist: Candidate) -> str:
    reason = sdist.build_error or "the run did not build it"
    cure = "mend that and run again, or list it under publish.untested"
    return f"{sdist.filename} is untested ({reason}): {cure}"


def sdist_mismatch(sdist: Candidate, wheels: list[Candidate], limits: Publish) -> str | None:
    """Why installing the sdist would not give the code of the project's tested wheels."""
    for wheel in (w for w in wheels if w.kind == "wheel" and w.name == sdist.name and not w.built_from):
        if wheel.filename not in sdist.differences:
            return f"{sdist.filename} was not sealed together with {wheel.filename}"
        if paths := [path for path in sdist.differences[wheel.filename] if not limits.is_generated(path)]:
            return (
                f"{sdist.filename} differs from {wheel.filename} in {listing(paths)}: "
                "build both from one checkout, or list them under publish.generated"
            )
    return None


def _names_version(numbers: str, suffix: str, version: Version) -> bool:
    """A suffix such as rc1 is part of the version, and one such as -cuda is not."""
    with suppress(InvalidVersion):
        return Version(Version(numbers + suffix).public) == Version(version.public)
    return Version(numbers) == Version(version.base_version)


def tag_mismatch(tag: str | None, files: list[Candidate], limits: Publish) -> str | None:
    match = _VERSION_IN_TAG.search(tag or "")
    if not (match and files) or limits.allow_any_tag:
        return None
    versions = sorted({file.version for file in files})
    if any(_names_version(match[1] or match[3], match[2] or "", Version(version)) for version in versions):
        return None
    return (
        f"the tag is {tag}, and the files are of version {', '.join(versions)}: "
        "set the version before you tag, or set publish.allow-any-tag if your tags name no version"
    )
