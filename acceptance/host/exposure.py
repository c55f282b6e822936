"""Whether an outsider's pull request could run on this host before someone has approved it."""

from typing import Any

from acceptance.errors import RunnerError, UsageError
from acceptance.host.github import GitHub

# The other two policies trust anyone who has had one change merged, or whose account is not new.
_SAFE_POLICY = "all_external_contributors"
_APPROVAL = (
    "Under Settings, Actions, General, Approval for running fork pull request workflows from contributors, "
    f"choose 'Require approval for all external contributors' (approval_policy: {_SAFE_POLICY})."
)
_OF_A_GROUP = "Or, in the runner group's settings, disallow public repositories, or select its workflows."


def _get(github: GitHub, path: str) -> Any:
    return github.call("GET", path, (200,)).json()


def _ensure_approval(github: GitHub, scope: str, other_cure: str = "") -> None:
    name = scope.partition("/")[2]
    try:
        policy = _get(github, f"{scope}/actions/permissions/fork-pr-contributor-approval")["approval_policy"]
    except RunnerError as error:
        raise RunnerError(
            f"It is not known whether outsiders' pull requests to {name} need approval. {error.problem}",
            f"Give the token read access to the administration of {name}. {other_cure}",
        ) from None
    if policy != _SAFE_POLICY:
        raise UsageError(
            f"An outsider's pull request to {name} could run on this host unapproved: it is public, and its "
            f"approval policy is {policy}.",
            f"{_APPROVAL} {other_cure}",
        )


def _is_open(repository: Any) -> bool:
    return not repository["private"] and not repository.get("archived")


def _ensure_group_is_safe(github: GitHub, number: int) -> None:
    path = f"{github.scope}/actions/runner-groups/{number}"
    group = _get(github, path)
    if not group["allows_public_repositories"] or group.get("restricted_to_workflows"):
        return
    if group["visibility"] == "selected":
        repositories = github.listed(f"{path}/repositories?per_page=100", lambda page: page["repositories"])
    elif group["visibility"] == "all":
        _ensure_approval(github, github.scope, _OF_A_GROUP)  # What a new repository starts with.
        repositories = github.listed(f"{github.scope}/repos?type=public&per_page=100", list)
    else:
        return
    for repository in filter(_is_open, repositories):
        _ensure_approval(github, f"repos/{repository['full_name']}", _OF_A_GROUP)


def ensure_not_exposed(github: GitHub, group: int) -> None:
    try:
        if github.scope.startswith("orgs/"):
            _ensure_group_is_safe(github, group)
        elif not _get(github, github.scope)["private"]:
            _ensure_approval(github, github.scope)
    except (ValueError, LookupError, TypeError, RecursionError):
        problem = "The answer about who may run code on this host is not GitHub's."
        raise RunnerError(problem, "Check --api-url.") from None
