"""Gives a tiny image-text model its processor, and the tokens that stand for an image."""

import inspect
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers

from ..subject.images import Images, token_for_image, without_video
from .shrinking import Config

VOCABULARY = 320
_PATCHES = 4
"""Along each side of an image that has a fixed size."""
_ROLES = {
    "image": (r"image_token_(id|index)", ("image_token", "context_image_token")),
    "video": (r"video_token_(id|index)", ("video_token",)),
    "start": (
        r"(vision_start|image_start|boi)_token_(id|index)",
        ("vision_start_token", "image_start_token", "boi_token", "start_image_token"),
    ),
    "end": (
        r"(vision_end|image_end|eoi)_token_(id|index)",
        ("vision_end_token", "image_end_token", "eoi_token", "end_image_token"),
    ),
}
"""For each: the config's keys, and the tokenizer's attributes."""
# Trainers' templates spell these out.
_SPELLINGS = {
    "qwen": ("<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"),
    "gemma": ("<image_soft_token>", "<video>", "<start_of_image>", "<end_of_image>"),
    "": ("<image>", "<video>", "<|begin_of_image|>", "<|end_of_image|>"),
}
_CONTENT = (
    "{% if message['content'] is string %}{{ message['content'] }}{% else %}"
    "{% for part in message['content'] %}"
    "{{ part['text'] if part['type'] == 'text' else MARK }}{% endfor %}{% endif %}{{ '<|im_end|>' }}"
)
_COUNTS = ("image_seq_length", "image_seq_len", "num_image_tokens")


def with_small_images(config: Config) -> Config:
    """Takes a config that has been shrunk."""
    vision = config.get("vision_config") or {}
    patch = vision.get("patch_size")
    if not isinstance(patch, int):
        return config
    side = _PATCHES * patch
    size = [side, side] if isinstance(vision.get("image_size"), list | tuple) else side
    own = {"mm_tokens_per_image": 4, "image_grid_pinpoints": [[side, 2 * side], [2 * side, side]]}
    small = config | {key: value for key, value in own.items() if key in config}
    return small | {"vision_config": vision | ({"image_size": size} if "image_size" in vision else {})}


def _of_family(by_family: Any, config: Any) -> Any:
    """A mixture of experts has the processor of its dense sibling."""
    for family in (config.model_type, config.model_type.removesuffix("_moe")):
        if family in by_family:
            return by_family[family]
    raise LookupError("transformers names no processor for it")


def _add_tokens(folder: Path, tokens: list[str], attributes: dict[str, str]) -> dict[str, int]:
    """Returns the id of each special token."""
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    added = tokenizer["added_tokens"]
    for token in tokens:
        if all(entry["content"] != token for entry in added):
            added.append(added[-1] | {"id": added[-1]["id"] + 1, "content": token})
    settings = json.loads((folder / "tokenizer_config.json").read_bytes())
    settings |= attributes | {"extra_special_tokens": attributes}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer), encoding="utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps(settings), encoding="utf-8")
    return {entry["content"]: entry["id"] for entry in added}


def _image_processor(config: Any, processor_class: type, folder: Path) -> Any:
    kinds = transformers.models.auto.image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES
    kinds = _of_family(kinds, config)
    name = next(filter(None, kinds.values() if isinstance(kinds, dict) else kinds))
    named = {
        "image_processor_type": re.sub(r"(Pil|Fast)$", "", name),
        "processor_class": processor_class.__name__,
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(named), encoding="utf-8")
    usual = transformers.models.auto.image_processing_auto.AutoImageProcessor.from_pretrained(
        folder
    ).to_dict()
    vision = config.vision_config
    patch = vision.patch_size if isinstance(vision.patch_size, int) else vision.patch_size[0]
    side = _PATCHES * patch
    sizes: Config = {
        key: {edge: side for edge, value in dict(usual[key]).items() if value}
        for key in ("size", "crop_size", "max_image_size")
        if usual.get(key)
    }
    if "merge_size" in usual:
        least, most = side**2 // 4, side**2 * 4
        sizes |= {
            "size": {"shortest_edge": least, "longest_edge": most},
            "min_pixels": least,
            "max_pixels": most,
        }
    sizes |= {"merge_size": getattr(vision, "spatial_merge_size", None), "tile_size": side}
    sizes |= {"patch_size": patch, "temporal_patch_size": getattr(vision, "temporal_patch_size", None)}
    sizes |= {"image_grid_pinpoints": getattr(config, "image_grid_pinpoints", None)}
    settings = usual | {key: value for key, value in sizes.items() if value and key in usual} | named
    (folder / "preprocessor_config.json").write_text(json.dumps(settings), encoding="utf-8")
    return transformers.models.auto.image_processing_auto.AutoImageProcessor.from_pretrained(folder)


def _settings(config: Any, processor_class: type) -> Iterator[Config]:
    """Where the processor is told how many tokens an image has, each count that the tower may give."""
    vision = config.vision_config
    has_class_token = "clip" in vision.model_type
    known = {
        "patch_size": vision.patch_size,
        "vision_feature_select_strategy": getattr(config, "vision_feature_select_strategy", None),
        "num_additional_image_tokens": int(has_class_token),
        "spatial_merge_size": getattr(config, "spatial_merge_size", None),
    }
    taken = inspect.signature(processor_class.__init__).parameters  # type: ignore[misc]
    settings = {key: value for key, value in known.items() if key in taken and value is not None}
    counts = [key for key in _COUNTS if key in taken]
    for count in (4, _PATCHES**2, 1) if counts else (0,):
        yield settings | dict.fromkeys(counts, count)


def _built(config: Any, kind: type, folder: Path, settings: Config) -> Any:
    parts = {
        "image_processor": _image_processor(config, kind, folder),
        "tokenizer": transformers.AutoTokenizer.from_pretrained(folder),
    }
    usable = without_video(kind)
    if "video_processor" in inspect.signature(kind.__init__).parameters:  # type: ignore[misc]
        names = transformers.models.auto.video_processing_auto.VIDEO_PROCESSOR_MAPPING_NAMES
        parts["video_processor"] = None
        if usable is kind:
            name = _of_family(names, config)
            parts["video_processor"] = getattr(
                transformers, next(iter(name.values())) if isinstance(name, dict) else name
            )()
    return usable(**parts, **settings)


def _with_its_tokens(
    config: Any, kind: type, folder: Path, settings: Config, attributes: dict[str, str]
) -> Any:
    """Returns a processor. Each further token that it asks the tokenizer for is added to `attributes`."""
    while True:
        _add_tokens(folder, list(attributes.values()), attributes)
        try:
            return _built(config, kind, folder, settings)
        except AttributeError as error:
            asked = re.search(r"has no attribute (\w+_token)(_id)?$", str(error))
            if not asked or asked[1] in attributes:
                raise
            attributes[asked[1]] = f"<|{asked[1]}|>"


def _set_ids(config: Any, ids: dict[str, int]) -> None:
    for part in (config, config.get_text_config()):
        for key in [key for key, value in part.to_dict().items() if isinstance(value, int | None)]:
            for role, (pattern, _) in _ROLES.items():
                if re.fullmatch(pattern, key):
                    setattr(part, key, ids[role])


def _template(folder: Path, mark: str) -> str:
    settings = json.loads((folder / "tokenizer_config.json").read_bytes())
    content = _CONTENT.replace("MARK", repr(mark))
    template: str = settings["chat_template"].replace("{{ message['content'] + '<|im_end|>' }}", content)
    (folder / "tokenizer_config.json").write_text(
        json.dumps(settings | {"chat_template": template}), encoding="utf-8"
    )
    return template


def processors_for(config: Any, folder: Path) -> Iterator[Any]:
    """Yields those that may fit the model, with its config and its tokenizer's files changed to suit."""
    kind = getattr(
        transformers, _of_family(transformers.models.auto.processing_auto.PROCESSOR_MAPPING_NAMES, config)
    )
    spelt = next(tokens for family, tokens in _SPELLINGS.items() if family in config.model_type)
    tokens = dict(zip(_ROLES, spelt, strict=True))
    attributes = {name: tokens[role] for role, (_, names) in _ROLES.items() for name in names}
    for settings in _settings(config, kind):
        first = _with_its_tokens(config, kind, folder, settings, attributes)
        own = [str(value) for key, value in vars(first).items() if re.search(r"_(token|tag)$", key) and value]
        ids = _add_tokens(
            folder, [token for token in own if re.fullmatch(r"<[^<>]+>|\[\w+\]", token)], attributes
        )
        mark = token_for_image(first)
        if hasattr(config, "vision_start_token_id") or hasattr(config, "image_start_token_id"):
            mark = tokens["start"] + mark + tokens["end"]
        processor = _built(config, kind, folder, settings | {"chat_template": _template(folder, mark)})
        _set_ids(
            config, {role: ids[token] for role, token in tokens.items()} | {"image": Images(processor).token}
        )
        yield processor
