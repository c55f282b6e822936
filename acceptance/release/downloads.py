"""Downloads a file of an index, and tells it from what a proxy or a broken connection sends in its place."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import requests

from acceptance import network
from acceptance.contracts.run import Candidate
from acceptance.environment.contents import contents_of
from acceptance.storage import sha256_of


@dataclass(frozen=True)
class Download:
    session: requests.Session
    url: str
    auth: tuple[str, str] | None
    listed_sha256: str | None

    def _ask(self) -> requests.Response:
        headers = {"Accept-Encoding": "identity"}
        reply = self.session.get(
            self.url, auth=self.auth, stream=True, timeout=network.SECONDS, headers=headers
        )
        reply.raise_for_status()
        # Some servers call a .tar.gz gzip-encoded, and decoding it would change its bytes.
        reply.raw.headers.discard("Content-Encoding")
        return reply

    def _why_not_the_file(self, path: Path, expected: Candidate) -> str | None:
        with path.open("rb") as file:
            start = file.read(1024)
        size = path.stat().st_size
        is_archive = start.startswith((b"PK", b"\x1f\x8b"))
        if not start or (is_archive and size < expected.size and contents_of(path) is None):
            return f"the download broke off after {size:,} of {expected.size:,} bytes"
        if not is_archive and (self.listed_sha256 == expected.sha256 or start.lstrip()[:1] in b"<{"):
            return "the download is a page, such as one to log in, and not the file"
        return None

    def digest(self, expected: Candidate) -> str:
        """Raises RequestException unless it is the whole of what the index has under that name."""
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            path = Path(folder, expected.filename)
            network.save(network.in_time(self._ask), path, expected.size)
            digest = sha256_of(path)
            if digest != expected.sha256 and (reason := self._why_not_the_file(path, expected)):
                raise requests.RequestException(reason)
        return digest
