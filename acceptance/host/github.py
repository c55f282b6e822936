"""Asks GitHub about a runner's repository or organisation, with the token that registers runners."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import requests

from acceptance import github_api
from acceptance.errors import RunnerError, UsageError
from acceptance.redaction import Redactor

_PERMISSION = (
    "The token needs write access to the repository's administration, or the organisation's runners."
)
_FIXES = {
    401: "Replace the token: it is wrong or has expired.",
    403: _PERMISSION,
    404: f"Check the URL. {_PERMISSION}",
}


def default_api_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.hostname == "github.com" or str(parts.hostname).endswith(".ghe.com"):
        return f"https://api.{parts.hostname}"
    return f"{parts.scheme}://{parts.netloc}/api/v3"


def read_token(path: Path) -> str:
    try:
        token = path.read_text(encoding="utf-8-sig").strip()
    except (OSError, UnicodeDecodeError) as error:
        raise UsageError(f"The token file {path} cannot be read: {error}.", "Check the path.") from None
    if not (token.isascii() and len(token.split()) == 1):
        raise UsageError(f"{path} does not hold a token.", "Put the token in it, and nothing else.")
    return token


@dataclass(frozen=True)
class GitHub:
    url: str
    api_url: str
    token_file: Path
    redact: Redactor

    @property
    def scope(self) -> str:
        """`repos/OWNER/NAME` or `orgs/NAME`."""
        name = urlsplit(self.url).path.strip("/")
        return f"repos/{name}" if "/" in name else f"orgs/{name}"

    def _send(self, method: str, url: str, accepted: tuple[int, ...], body: Any = None) -> requests.Response:
        token = read_token(self.token_file)
        self.redact.learn(token, "TOKEN")
        try:
            reply = github_api.call(method, url, token, body)
        except requests.RequestException as error:
            raise RunnerError(f"GitHub could not be reached: {error}.", "Check the network.") from None
        if reply.status_code not in accepted:
            said = " ".join(reply.text.split())[:300]
            raise RunnerError(
                f"GitHub answered {reply.status_code} for {urlsplit(url).path}: {said}",
                _FIXES.get(reply.status_code, "Try again later."),
            )
        return reply

    def call(self, method: str, path: str, accepted: tuple[int, ...], body: Any = None) -> requests.Response:
        return self._send(method, f"{self.api_url}/{path}", accepted, body)

    def listed(self, path: str, items: Callable[[Any], list[Any]]) -> list[Any]:
        """Of every page."""
        found: list[Any] = []
        url: str | None = f"{self.api_url}/{path}"
        while url:
            reply = self._send("GET", url, (200,))
            found += items(reply.json())
            url = reply.links.get("next", {}).get("url")
        return found
