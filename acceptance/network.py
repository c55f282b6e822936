"""HTTP requests, all with the same retries and a limit on their whole time."""

import os
import threading
from collections.abc import Callable
from concurrent import futures
from typing import TypeVar

import requests
from requests.adapters import HTTPAdapter, Retry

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

Answer = TypeVar("Answer")


def session() -> requests.Session:
    client = requests.Session()
    client.verify = os.environ.get("SSL_CERT_FILE") or True
    for scheme in ("http://", "https://"):
        client.mount(scheme, HTTPAdapter(max_retries=_RETRY))
    return client


def in_time(ask: Callable[[], Answer], size: int = 0) -> Answer:
    """Raises requests.Timeout if the whole answer, of about `size` bytes, does not come in time.

    The timeout of requests is for one read, so a server that sends a byte now and then never meets it.
    """
    seconds = SECONDS + size / _SLOWEST_BYTES_PER_SECOND
    answer: futures.Future[Answer] = futures.Future()

    def work() -> None:
        try:
            answer.set_result(ask())
        except Exception as error:
            answer.set_exception(error)

    # An executor's threads are joined at exit, which would wait for the server all the same.
    threading.Thread(target=work, daemon=True).start()
    if not futures.wait([answer], seconds).done:
        raise requests.Timeout(f"no whole answer came within {seconds:.0f} s")
    return answer.result()
