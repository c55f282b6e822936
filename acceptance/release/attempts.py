"""Finds rejections in earlier attempts of this workflow run.

"Re-run all jobs" deletes their artifacts. Their annotations stay, so a rejected run leaves one.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import requests

from acceptance.errors import RunnerError
from acceptance.reporting.github import REJECTION_MARK

_TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class Rejection:
    attempt: int
    run_id: str
    digests: frozenset[str]
    """Of the wheels."""


def _pages(url: str | None, token: str) -> Iterator[Any]:
    headers = {"Accept": "application/vnd.github+json", "Authorization": f"Bearer {token}"}
    while url:
        reply = requests.get(url, headers=headers, timeout=_TIMEOUT_SECONDS)
        reply.raise_for_status()
        yield reply.json()
        url = reply.links.get("next", {}).get("url")


def _of_attempt(repository: str, attempt: int, token: str) -> Iterator[Rejection]:
    jobs = f"{repository}/actions/runs/{os.environ['GITHUB_RUN_ID']}/attempts/{attempt}/jobs?per_page=100"
    for job in (
        job for page in _pages(jobs, token) for job in page["jobs"] if job["conclusion"] != "skipped"
    ):
        for page in _pages(f"{job['check_run_url']}/annotations?per_page=100", token):
            for words in (note["message"].split() for note in page if note["title"] == REJECTION_MARK):
                yield Rejection(attempt, words[0], frozenset(words[1:]))


def earlier_rejections(token: str) -> list[Rejection]:
    attempt, api = int(os.environ.get("GITHUB_RUN_ATTEMPT") or 1), os.environ.get("GITHUB_API_URL")
    repository = f"{api}/repos/{os.environ.get('GITHUB_REPOSITORY')}"
    try:
        return [
            one
            for earlier in range(1, attempt if api else 1)
            for one in _of_attempt(repository, earlier, token)
        ]
    except (requests.RequestException, LookupError, TypeError) as error:
        raise RunnerError(
            f"GitHub could not be asked whether an earlier attempt rejected these files: {error}.",
            "Give the job the permissions 'actions: read' and 'checks: read'.",
        ) from None
