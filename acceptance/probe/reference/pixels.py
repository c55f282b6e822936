"""The pixels that the commonest image processors are to make, by formulas of our own."""

import math
from typing import Any

import torch

_WHOLE = ("CLIP", "Siglip", "Gemma3", "Llava")
_IN_PATCHES = ("Qwen2VL",)
_OTHER_STEPS = ("do_pad", "do_pan_and_scan")


def _edges(size: Any) -> dict[str, int]:
    return {key: value for key, value in dict(size).items() if value}


def _to_whole_patches(image: Any, settings: Any) -> tuple[int, int]:
    width, height = image.size
    unit = settings.patch_size * settings.merge_size
    size = _edges(settings.size)
    least = getattr(settings, "min_pixels", None) or size["shortest_edge"]
    most = getattr(settings, "max_pixels", None) or size["longest_edge"]
    sides = [round(side / unit) * unit for side in (width, height)]
    if math.prod(sides) > most:
        factor = math.sqrt(width * height / most)
        sides = [max(math.floor(side / factor / unit), 1) * unit for side in (width, height)]
    elif math.prod(sides) < least:
        factor = math.sqrt(least / (width * height))
        sides = [math.ceil(side * factor / unit) * unit for side in (width, height)]
    return sides[0], sides[1]


def _to_fixed_size(image: Any, settings: Any) -> tuple[int, int]:
    width, height = image.size
    size = _edges(settings.size)
    if "shortest_edge" not in size:
        return size["width"], size["height"]
    shorter = min(width, height)
    return int(size["shortest_edge"] * width / shorter), int(size["shortest_edge"] * height / shorter)


def _normalised(image: Any, size: tuple[int, int], settings: Any) -> torch.Tensor:
    """Returns (C, H, W)."""
    if settings.do_resize:
        image = image.resize(size, int(settings.resample))
    values = torch.frombuffer(bytearray(image.tobytes()), dtype=torch.uint8)
    pixels = values.view(image.height, image.width, 3).permute(2, 0, 1).float()
    if getattr(settings, "do_center_crop", False):
        crop = _edges(settings.crop_size)
        top, left = (image.height - crop["height"]) // 2, (image.width - crop["width"]) // 2
        pixels = pixels[:, top : top + crop["height"], left : left + crop["width"]]
    if settings.do_rescale:
        pixels = pixels * settings.rescale_factor
    if settings.do_normalize:
        mean, spread = (torch.tensor(one).view(-1, 1, 1) for one in (settings.image_mean, settings.image_std))
        pixels = (pixels - mean) / spread
    return pixels


def _patches(pixels: torch.Tensor, settings: Any) -> torch.Tensor:
    """Those that are to be merged stand together, and each has the image once for each of its frames."""
    patch, merge = settings.patch_size, settings.merge_size
    channels, height, width = pixels.shape
    blocks = pixels.reshape(
        channels, height // patch // merge, merge, patch, width // patch // merge, merge, patch
    )
    by_patch = blocks.permute(1, 4, 2, 5, 0, 3, 6).reshape(-1, channels, 1, patch, patch)
    return by_patch.expand(-1, -1, settings.temporal_patch_size, -1, -1).flatten(1)


def pixels_of(images: list[Any], settings: Any) -> torch.Tensor | None:
    """`settings` is the image processor, of which only the attributes are read. None is for no formula."""
    kind = type(settings).__name__.partition("ImageProcessor")[0]
    if any(getattr(settings, step, False) for step in _OTHER_STEPS):
        return None
    if kind in _WHOLE:
        return torch.stack([_normalised(one, _to_fixed_size(one, settings), settings) for one in images])
    if kind in _IN_PATCHES:
        whole = (_normalised(one, _to_whole_patches(one, settings), settings) for one in images)
        return torch.cat([_patches(pixels, settings) for pixels in whole])
    return None
