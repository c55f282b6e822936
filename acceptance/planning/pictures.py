"""A row's images. Within planning each is a data URL, so that a row's digest covers its pixels."""

import base64
import hashlib
import io
from pathlib import Path
from typing import Any

from acceptance.planning.row_forms import Row

_MOST_BYTES = 32 * 2**20


def as_url(content: bytes) -> str:
    """Raises ValueError."""
    from PIL import Image

    try:
        with Image.open(io.BytesIO(content)) as image:
            image.load()
            kind = str(image.format).lower()
    except (OSError, SyntaxError, Image.DecompressionBombError):
        raise ValueError("it is not a whole image of a known format") from None
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _content(given: Any, folder: Path) -> bytes:
    if isinstance(given, dict):  # As the datasets library stores it.
        return (
            given["bytes"] if isinstance(given.get("bytes"), bytes) else _content(given.get("path"), folder)
        )
    if not isinstance(given, str):
        raise ValueError("it is neither a path nor an image's bytes")
    if given.startswith("data:"):
        return base64.b64decode(given.partition(",")[2])
    if given.startswith(("http://", "https://")):
        raise ValueError("jobs have no network, so save it as a file")
    path = folder / given.removeprefix("file://")
    if not path.is_file():
        raise ValueError(f"there is no file {path}")
    if path.stat().st_size > _MOST_BYTES:
        raise ValueError(f"it is above the limit of {_MOST_BYTES >> 20} MiB")
    return path.read_bytes()


def with_images_read(row: Row, folder: Path) -> Row:
    """Paths are relative to `folder`. Raises ValueError."""
    urls = []
    for number, given in enumerate(row.get("images") or (), 1):
        try:
            urls.append(as_url(_content(given, folder)))
        except (ValueError, OSError) as error:
            raise ValueError(f"image {number} cannot be read: {error}") from None
    return row | {"images": urls} if urls else row


def with_images_written(row: Row, folder: Path) -> Row:
    """Returns the row as a job gets it, with the full path of each image."""
    paths = []
    for url in row.get("images") or ():
        kind = url.removeprefix("data:image/").partition(";")[0]
        path = folder / f"{hashlib.sha256(url.encode()).hexdigest()[:16]}.{kind}"
        folder.mkdir(exist_ok=True)
        if not path.exists():
            path.write_bytes(_content(url, folder))
        paths.append(str(path))
    return row | {"images": paths} if paths else row
