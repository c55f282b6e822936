"""HTTP requests, all with the same retries and a limit on their whole time."""

import os
from collections.abc import Callable
from pathlib import Path

import requests
from requests.adapters import HTTPAdapter, Retry

from acceptance.time_limit import Answer, within

SECONDS = 30.0
"""For a page or an answer of an API, retries included."""

_SLOWEST_BYTES_PER_SECOND = 50_000
_RETRY = Retry(
    total=3,
    backoff_factor=0.5,
    status_forcelist=(429, 500, 502, 503, 504),
    allowed_methods=None,
    respect_retry_after_header=False,
    raise_on_status=False,
)


def session() -> requests.Session:
    client = requests.Session()
    client.verify = os.environ.get("SSL_CERT_FILE") or True
    for scheme in ("http://", "https://"):
        client.mount(scheme, HTTPAdapter(max_retries=_RETRY))
    return client


def in_time(ask: Callable[[], Answer]) -> Answer:
    """The timeout of requests is for one read, so a server that sends a byte now and then never meets it."""
    try:
        return within(SECONDS, ask)
    except TimeoutError:
        raise requests.Timeout(f"no whole answer came within {SECONDS:.0f} s") from None


def save(reply: requests.Response, target: Path, size: int) -> None:
    """Gives up once the download has all but stalled, or goes on far past its `size`."""
    received = counted = 0

    def write() -> None:
        nonlocal received
        with reply, target.open("wb") as file:
            for chunk in reply.iter_content(2**16):
                received += file.write(chunk)

    def advanced() -> bool:
        nonlocal counted
        before, counted = counted, min(received, size)
        return counted - before >= SECONDS * _SLOWEST_BYTES_PER_SECOND

    try:
        within(SECONDS, write, advanced)
    except TimeoutError:
        raise requests.Timeout(f"the download stalled after {received:,} bytes") from None
