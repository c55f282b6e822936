"""GitHub's REST API."""

from collections.abc import Iterator
from typing import Any

import requests

from acceptance import network

_HEADERS = {"Accept": "application/vnd.github+json", "X-GitHub-Api-Version": "2022-11-28"}


def call(method: str, url: str, token: str, body: Any = None) -> requests.Response:
    # As `auth`, or requests would prefer a .netrc in the user's home.
    def authorise(request: requests.PreparedRequest) -> requests.PreparedRequest:
        request.headers["Authorization"] = f"Bearer {token}"
        return request

    def ask() -> requests.Response:
        return network.session().request(
            method,
            url,
            json=body,
            auth=authorise,
            headers=_HEADERS,
            timeout=network.SECONDS,
            allow_redirects=method == "GET",
        )

    return network.in_time(ask)


def pages(url: str, token: str) -> Iterator[Any]:
    following: str | None = url
    while following:
        reply = call("GET", following, token)
        reply.raise_for_status()
        yield reply.json()
        following = reply.links.get("next", {}).get("url")
