"""Asks the index whether it would take these files."""

import os
from collections.abc import Iterator
from datetime import datetime, timedelta, timezone

import requests
from packaging.utils import canonicalize_version
from pypi_simple import (
    PYPI_SIMPLE_ENDPOINT,
    DistributionPackage,
    NoSuchProjectError,
    PyPISimple,
    UnsupportedContentTypeError,
    UnsupportedRepoVersionError,
)

from acceptance.contracts.config import Publish
from acceptance.contracts.run import Candidate
from acceptance.errors import RunnerError

_TIMEOUT_SECONDS = 30
_UNUSABLE = (requests.RequestException, UnsupportedContentTypeError, UnsupportedRepoVersionError, ValueError)


def _conflicts(
    files: list[Candidate], published: list[DistributionPackage], limits: Publish
) -> Iterator[str]:
    by_name = {package.filename: package for package in published}
    new = [file for file in files if file.filename not in by_name]
    for file in files:
        if (
            file.filename in by_name
            and by_name[file.filename].digests.get("sha256", file.sha256) != file.sha256
        ):
            yield f"{file.filename} is already on the index with other bytes, so the version must be raised"
    for file in new if limits.max_release_age_days else ():
        version = canonicalize_version(file.version)
        times = [
            p.upload_time
            for p in published
            if p.upload_time and canonicalize_version(p.version or "") == version
        ]
        if times and datetime.now(timezone.utc) - min(times) > timedelta(
            days=limits.max_release_age_days or 0
        ):
            yield (
                f"{file.filename} is new to a release that is more than "
                f"{limits.max_release_age_days:g} days old"
            )
    if (
        new
        and sum(package.size or 0 for package in published) + sum(f.size for f in new)
        > limits.max_project_size
    ):
        yield f"{new[0].name} would grow beyond max-project-size"


def index_refusals(files: list[Candidate], limits: Publish, url: str | None) -> list[str]:
    problems: list[str] = []
    with PyPISimple(url or PYPI_SIMPLE_ENDPOINT) as client:
        client.s.verify = os.environ.get("SSL_CERT_FILE") or True
        for project in sorted({file.name for file in files}):
            try:
                published = client.get_project_page(project, timeout=_TIMEOUT_SECONDS).packages
            except NoSuchProjectError:
                continue
            except _UNUSABLE as error:
                raise RunnerError(
                    f"The index could not be asked about {project}: {error}.",
                    "Check --index-url and its credentials, or pass --offline.",
                ) from None
            problems += _conflicts([file for file in files if file.name == project], published, limits)
    return problems
