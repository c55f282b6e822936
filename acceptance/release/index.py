"""A simple index, and whether it would take these files."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta, timezone
from urllib.parse import unquote, urlsplit

import requests
from packaging.utils import canonicalize_name, canonicalize_version
from pypi_simple import (
    ACCEPT_HTML_PREFERRED,
    ACCEPT_JSON_PREFERRED,
    PYPI_SIMPLE_ENDPOINT,
    DistributionPackage,
    ProjectPage,
    ProjectStatus,
    PyPISimple,
    UnsupportedContentTypeError,
    UnsupportedRepoVersionError,
)

from acceptance import network
from acceptance.contracts.config import Publish
from acceptance.contracts.run import Candidate
from acceptance.errors import RunnerError, UsageError
from acceptance.release.downloads import Download

_UNUSABLE = (
    *(requests.RequestException, UnsupportedContentTypeError, UnsupportedRepoVersionError),
    *(ValueError, RecursionError),
)
_OF_A_WEB_PAGE = re.compile(r"(?i)<(a|form|input|script)\b|http-equiv=.?refresh")


@contextmanager
def _asking(about: str) -> Iterator[None]:
    try:
        yield
    except _UNUSABLE as error:
        cause = "its answer is nested too deeply" if isinstance(error, RecursionError) else str(error)[:500]
        raise RunnerError(
            f"The index could not be asked about {about}: {cause}.", "Check --index-url and its credentials."
        ) from None


def _beyond_limits(
    new: list[Candidate], published: list[DistributionPackage], limits: Publish
) -> Iterator[str]:
    days = limits.max_release_age_days
    for file in new:
        version = canonicalize_version(file.version)
        times = [
            p.upload_time.replace(tzinfo=p.upload_time.tzinfo or timezone.utc)
            for p in published
            if p.upload_time and canonicalize_version(p.version or "") == version
        ]
        if days and times and datetime.now(timezone.utc) - min(times) > timedelta(days=days):
            yield f"{file.filename} is new to a release that is more than {days:g} days old"
    if new and sum(p.size or 0 for p in published) + sum(file.size for file in new) > limits.max_project_size:
        yield f"{new[0].name} would grow beyond max-project-size"


def _by_name(page: ProjectPage | None) -> dict[str, DistributionPackage]:
    return {package.filename: package for package in page.packages} if page else {}


def _is_an_indexs(page: ProjectPage, reply: requests.Response) -> bool:
    """Any HTML reads as a project's page, with no files on it. So does a page to log in."""
    if page.repository_version or any(package.version for package in page.packages):
        return True
    text = canonicalize_name(re.sub(r"<[^<>]*>", "", reply.text).strip())
    return not _OF_A_WEB_PAGE.search(reply.text) and (not text or canonicalize_name(page.project) in text)


class Index:
    def __init__(self, url: str | None) -> None:
        if url and not url.startswith(("https://", "http://")):
            raise UsageError(
                "--index-url does not start with https:// or http://.", "Write it like https://HOST/simple/."
            )
        self._url = urlsplit(url or PYPI_SIMPLE_ENDPOINT)
        self._session = network.session()
        self._session.headers["Cache-Control"] = "max-age=0"
        self._client = PyPISimple(url or PYPI_SIMPLE_ENDPOINT, session=self._session)
        self.new_projects: set[str] = set()

    def _page(self, project: str, *, html: bool = False) -> ProjectPage | None:
        url = self._client.get_project_url(project)
        headers = {"Accept": ACCEPT_HTML_PREFERRED if html else ACCEPT_JSON_PREFERRED}
        with _asking(project):
            reply = network.in_time(lambda: self._session.get(url, headers=headers, timeout=network.SECONDS))
            if reply.status_code == requests.codes.not_found:
                return None
            reply.raise_for_status()
            page = ProjectPage.from_response(reply, project)
            if not _is_an_indexs(page, reply):
                raise ValueError("it answers with a page that is not an index's, such as one to log in")
        return page

    def files(self, project: str, *, html: bool = False) -> dict[str, DistributionPackage]:
        return _by_name(self._page(project, html=html))

    def _ensure_it_is_one(self, project: str) -> None:
        """A wrong URL answers for a project as a right one does for a new project."""
        with _asking(project):
            root = network.in_time(
                lambda: self._session.get(self._client.endpoint, stream=True, timeout=network.SECONDS)
            )
        root.close()
        if root.status_code == requests.codes.not_found:
            raise RunnerError(
                f"The index has no page for {project}, and none at its root, so its URL may be wrong.",
                "It usually ends in /simple/. "
                "For a first upload to an index that has no root page, use --offline.",
            )

    def download_digest(self, package: DistributionPackage, expected: Candidate) -> str:
        own, theirs = self._url, urlsplit(package.url)
        at_home = (own.scheme, own.hostname, own.port) == (theirs.scheme, theirs.hostname, theirs.port)
        auth = (unquote(own.username), unquote(own.password or "")) if own.username and at_home else None
        listed = package.digests.get("sha256", "").lower() or None
        with _asking(package.filename):
            return Download(self._session, package.url, auth, listed).digest(expected)

    def refusals(self, files: list[Candidate], limits: Publish) -> tuple[list[str], set[str]]:
        """Why it would refuse them, and the names of those that it has already."""
        problems, uploaded = [], set()
        for project in sorted({file.name for file in files}):
            if (page := self._page(project)) is None:
                self._ensure_it_is_one(project)
                self.new_projects.add(project)
            published, own = _by_name(page), [file for file in files if file.name == project]
            for file in (file for file in own if file.filename in published):
                package = published[file.filename]
                if (
                    package.digests.get("sha256") or self.download_digest(package, file)
                ).lower() != file.sha256:
                    problems.append(
                        f"{file.filename} is already on the index with other bytes, "
                        "so the version must be raised"
                    )
                elif package.is_yanked:
                    problems.append(
                        f"{file.filename} is on the index and yanked, so the version must be raised"
                    )
                else:
                    uploaded.add(file.filename)
            new = [file for file in own if file.filename not in published]
            if new and page and page.status in (ProjectStatus.ARCHIVED, ProjectStatus.QUARANTINED):
                problems.append(f"{project} is {page.status} there, and takes no uploads")
            problems += _beyond_limits(new, list(published.values()), limits)
        return problems, uploaded
