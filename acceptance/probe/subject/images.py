"""A model's processor, as transformers makes it: which tokens stand for an image, and what its pixels are."""

import itertools
import json
import math
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..marks import IMAGE
from .batch import Batch, Call

PIXELS = "pixel_values"
GRIDS = "image_grid_thw"
_TEXT = "zqxj"
_SAMPLE_SIZES = ((64, 96), (96, 64))


class Processed(NamedTuple):
    by_token: dict[str, list[int]]
    """The ids, and whatever else has a value for each token."""
    features: dict[str, torch.Tensor]
    """The pixels, and whatever else describes the images."""

    @property
    def ids(self) -> list[int]:
        return self.by_token.get("input_ids", [])


def has_processor(folder: str) -> bool:
    return any(Path(folder).glob("*processor_config.json")) and bool(find_spec("PIL"))


def without_video(kind: type) -> type:
    """A video processor needs torchvision, which images do not."""
    if find_spec("torchvision"):
        return kind

    class ForImages(kind):  # type: ignore[misc]
        @classmethod
        def get_attributes(cls) -> list[str]:
            every = kind.get_attributes()  # type: ignore[attr-defined]
            return [name for name in every if name != "video_processor"]

    ForImages.__name__ = kind.__name__
    return ForImages


def load_processor(folder: str, args: dict[str, Any]) -> Any:
    import transformers

    try:
        remote = bool(args.get("trust_remote_code"))
        return transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=remote)
    except (ImportError, TypeError, ValueError):
        if find_spec("torchvision"):
            raise
    settings = (json.loads(path.read_bytes()) for path in sorted(Path(folder).glob("*processor_config.json")))
    kind = next(one["processor_class"] for one in settings if "processor_class" in one)
    return without_video(getattr(transformers, kind)).from_pretrained(folder)  # type: ignore[attr-defined]


def token_for_image(processor: Any) -> str:
    """Returns the token that it expands. Gemma 3's looks for the one that opens an image."""
    return str(processor.boi_token if hasattr(processor, "full_image_sequence") else processor.image_token)


def as_parts(message: dict[str, Any]) -> dict[str, Any]:
    """Returns a message as the chat templates of image-text models take it."""
    parts: list[dict[str, str]] = []
    for number, text in enumerate(message["content"].split(IMAGE)):
        parts += [{"type": "image"}] * bool(number) + [{"type": "text", "text": text}] * bool(text)
    return message | {"content": parts}


def open_image(path: str, area: Sequence[int] | None = None) -> Any:
    """With the least and the greatest `area`, it is scaled to lie between them."""
    from PIL import Image

    with Image.open(path) as file:
        image = file.copy()
    if area:
        present = image.width * image.height
        factor = math.sqrt(min(max(present, area[0]), area[1]) / present)
        image = image.resize((int(image.width * factor), int(image.height * factor)))
    return image.convert("RGB")


def noise_image(size: tuple[int, int], seed: int = 0) -> Any:
    from PIL import Image

    values = torch.randint(256, (4 * 4 * 3,), generator=torch.Generator().manual_seed(seed))
    return Image.frombytes("RGB", (4, 4), bytes(values.tolist())).resize(size)


class Images:
    def __init__(self, processor: Any) -> None:
        self.processor = processor
        self._tokenizer = processor.tokenizer
        self._added = set(self._tokenizer.added_tokens_decoder)
        self.markers: set[int] = set()
        """The special tokens that images have brought so far."""
        self.fillers: set[tuple[int, ...]] = set()
        """The text that has stood between two of those, such as the numbers of an image's tiles."""
        one = self.of_images([noise_image(_SAMPLE_SIZES[0])])
        of_one = one.ids
        self.names_by_token = list(one.by_token)
        self._feature_names = set(one.features)
        self.token: int = Counter(token for token in of_one if token in self.markers).most_common(1)[0][0]
        """The one whose places the image's features take."""
        places = [int(token == self.token) for token in of_one]
        self._types = [name for name, values in one.by_token.items() if "type" in name and values == places]

    @cached_property
    def mark(self) -> str:
        """What the processor is to find in the text for each image: what its template writes for one."""
        if not getattr(self.processor, "chat_template", None):
            return token_for_image(self.processor)
        bare, marked = (
            self.processor.apply_chat_template([as_parts({"role": "user", "content": text})], tokenize=False)
            for text in (_TEXT, IMAGE + _TEXT)
        )
        usual, found = (
            self._tokenizer(text, add_special_tokens=False)["input_ids"] for text in (bare, marked)
        )
        more = Counter(found) - Counter(usual)
        return str(
            self._tokenizer.decode([token for token in found if token in more and self._is_marker(token)])
        )

    def _is_marker(self, token: int) -> bool:
        return token in self._added and bool(self._tokenizer.decode(token).strip())

    def process(self, text: str, images: list[Any]) -> Processed:
        """`text` has IMAGE in the place of each."""
        given = {"images": [images]} if images else {}
        text = text.replace(IMAGE, self.mark) if images else text
        output = self.processor(text=[text], **given, add_special_tokens=False, return_tensors="pt")
        tensors = {key: value for key, value in output.items() if torch.is_tensor(value)}
        shape = tensors["input_ids"].shape
        by_token = {
            key for key, value in tensors.items() if value.shape == shape and not key.startswith("image")
        }
        return Processed(
            {key: tensors[key][0].tolist() for key in by_token},
            {key: value for key, value in tensors.items() if key not in by_token},
        )

    def of_images(self, images: list[Any]) -> Processed:
        processed = self.process(IMAGE * len(images), images)
        self.markers.update(filter(self._is_marker, set(processed.ids)))
        runs = itertools.groupby(processed.ids, self.markers.__contains__)
        self.fillers.update(tuple(run) for is_marker, run in runs if not is_marker)
        return processed

    def as_text(self, ids: list[int]) -> dict[str, list[int]]:
        """Returns the values for each token of text without images."""
        own = {"input_ids": ids, "attention_mask": [1] * len(ids)}
        return {key: [0] * len(ids) for key in self.names_by_token} | own

    def features(self, images_of_rows: list[list[Any]]) -> dict[str, torch.Tensor]:
        """Returns those of a whole batch, in which each row has some images."""
        texts = [self.mark * len(images) for images in images_of_rows]
        output = self.processor(text=texts, images=images_of_rows, padding=True, return_tensors="pt")
        return {key: value for key, value in output.items() if key in self._feature_names}

    def places(self, batch: Batch) -> torch.Tensor:
        """Returns (B, T): the image tokens that are not hidden."""
        return (batch.ids == self.token) & batch.attended

    def grids(self, batch: Batch) -> list[tuple[int, int]]:
        """Returns each image's height and width in tokens, where the batch states them."""
        given = batch.call.kwargs.get(GRIDS)
        merge = getattr(self.processor.image_processor, "merge_size", 1)
        return (
            []
            if given is None
            else [(height // merge, width // merge) for _, height, width in given.tolist()]
        )

    def misses_types(self, batch: Batch) -> bool:
        """A model may tell by them which tokens see each other, or which have a grid's positions."""
        places = self.places(batch)
        for name in self._types:
            types = batch.call.kwargs.get(name)
            if types is None and name == "token_type_ids":
                types = torch.zeros_like(batch.ids)
            if types is not None and not ((types == 1) & batch.attended).equal(places):
                return True
        return False

    def sample(self, rows: int = 2, seeds: Sequence[int] = (0, 1)) -> Batch:
        """Returns a batch in which each row has an image of another size, with text on both sides."""
        images = [[noise_image(size, seed)] for size, seed in zip(_SAMPLE_SIZES[:rows], seeds, strict=False)]
        texts = [f"{'Look here: ' * (row + 1)}{self.mark} What is it?" for row in range(rows)]
        output = self.processor(
            text=texts, images=images, padding=True, padding_side="right", return_tensors="pt"
        )
        kwargs = {key: value for key, value in output.items() if torch.is_tensor(value)}
        return Batch(Call((), kwargs | {"use_cache": False}), kwargs["input_ids"], kwargs["attention_mask"])
