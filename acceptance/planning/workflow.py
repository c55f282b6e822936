"""The GitHub job that this process is part of, if any."""

import os

from acceptance.contracts.run import Origin


def current_origin() -> Origin | None:
    repository, commit = os.environ.get("GITHUB_REPOSITORY"), os.environ.get("GITHUB_SHA")
    if not (repository and commit):
        return None
    server, run = os.environ.get("GITHUB_SERVER_URL"), os.environ.get("GITHUB_RUN_ID")
    url = f"{server}/{repository}/actions/runs/{run}" if server and run else None
    return Origin(repository=repository, commit=commit, url=url)


def current_tag() -> str | None:
    reference = os.environ.get("GITHUB_REF", "")
    return reference.removeprefix("refs/tags/") if reference.startswith("refs/tags/") else None
