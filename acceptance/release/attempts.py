"""Finds rejections in earlier attempts of this workflow run.

"Re-run all jobs" deletes their artifacts. Their annotations stay, so a rejected run leaves one.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field

from acceptance.reporting.github import REJECTION_MARK


@dataclass(frozen=True)
class Rejection:
    attempt: int
    run_id: str
    digests: frozenset[str]
    """Of each wheel's sources or, where those are not known, of its bytes."""


@dataclass(frozen=True)
class EarlierAttempts:
    rejections: list[Rejection] = field(default_factory=list)
    unknown: str | None = None
    """Why there may be more."""


def _of_attempt(repository: str, attempt: int, token: str) -> Iterator[Rejection]:
    from acceptance.github_api import pages

    jobs = f"{repository}/actions/runs/{os.environ['GITHUB_RUN_ID']}/attempts/{attempt}/jobs?per_page=100"
    started = [job for page in pages(jobs, token) for job in page["jobs"] if job["conclusion"] != "skipped"]
    for job in started:
        annotations = f"{job['check_run_url']}/annotations?per_page=100"
        for note in (note for page in pages(annotations, token) for note in page):
            if note["title"] == REJECTION_MARK:
                run_id, *digests = note["message"].split()
                yield Rejection(attempt, run_id, frozenset(digests))


def earlier_attempts(token: str | None) -> EarlierAttempts:
    attempt = int(os.environ.get("GITHUB_RUN_ATTEMPT") or 1)
    if attempt == 1:
        return EarlierAttempts()
    repository = f"{os.environ.get('GITHUB_API_URL')}/repos/{os.environ.get('GITHUB_REPOSITORY')}"
    rejections: list[Rejection] = []
    try:
        for earlier in range(1, attempt):
            rejections += _of_attempt(repository, earlier, token or "")
    except (OSError, LookupError, TypeError, ValueError, RecursionError) as error:
        return EarlierAttempts(
            rejections,
            f"GitHub could not be asked whether an earlier attempt rejected these files: {error}. "
            "Give the job the permissions 'actions: read' and 'checks: read', and run it again.",
        )
    return EarlierAttempts(rejections)
