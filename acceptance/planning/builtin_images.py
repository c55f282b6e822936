"""The built-in rows' images. Each differs from all others, and from itself mirrored or recoloured."""

import io
from functools import cache
from random import Random

from acceptance.planning.pictures import as_url
from acceptance.planning.row_forms import Row
from acceptance.probe.marks import IMAGE

_SIZES = ((96, 64), (64, 64), (64, 128), (130, 70), (80, 112))
_CELLS = 20


@cache
def _image(number: int) -> str:
    """Colours that run into each other, and are fine enough for a loss of detail to show."""
    from PIL import Image

    colours = Image.frombytes("RGB", (_CELLS, _CELLS), Random(number).randbytes(3 * _CELLS**2))
    image = colours.resize(_SIZES[number % len(_SIZES)], Image.Resampling.BILINEAR)
    image.save(file := io.BytesIO(), "PNG", compress_level=0)
    return as_url(file.getvalue())


def _with_images(index: int, row: Row) -> Row:
    """In turn: an image before the text, none, one before it and two within, and one after it."""
    messages = [dict(message) for message in row["messages"]]
    asked = [message for message in messages if message["role"] == "user"]
    if index % 4 in (0, 2):
        asked[0]["content"] = IMAGE + asked[0]["content"]
    if index % 4 == 2:
        asked[-1]["content"] += f" See {IMAGE}{IMAGE} too."
    if index % 4 == 3:
        asked[0]["content"] += IMAGE
    count = sum(message["content"].count(IMAGE) for message in asked)
    images = [_image(3 * index + number) for number in range(count)]
    return row | {"messages": messages} | ({"images": images} if images else {})


def with_images(rows: list[Row]) -> list[Row]:
    return [_with_images(index, row) for index, row in enumerate(rows)]
