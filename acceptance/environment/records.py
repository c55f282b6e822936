"""A wheel's RECORD."""

import base64
import csv
import hashlib
import io
from typing import IO


def record_hash(file: IO[bytes], algorithm: str = "sha256") -> str:
    digest = hashlib.new(algorithm)
    while block := file.read(2**20):
        digest.update(block)
    return f"{algorithm}={base64.urlsafe_b64encode(digest.digest()).rstrip(b'=').decode()}"


def parse_record(text: str) -> dict[str, str]:
    return {row[0]: row[1].rstrip("=") for row in csv.reader(io.StringIO(text)) if len(row) > 1}
