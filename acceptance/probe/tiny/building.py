"""Builds each tiny model that is asked for, and tries it once. Its argument is a JSON file of orders."""

import difflib
import inspect
import json
import math
import sys
import traceback
import zlib
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from ..recorder import describe
from ..subject.images import Images, load_processor
from .processors import VOCABULARY, processors_for, with_small_images
from .shrinking import shrunk, with_small_tower

_MOST_WEIGHTS = 30_000_000
_LENGTH = 40
_NOT_CAUSAL = ("xlnet", "xlm", "cpmant", "prophetnet")
_SPREAD = 0.115  # As in the five fixed models: at the usual 0.02, attention is flat.


_FAMILIES = {
    "decoder": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "encoder-decoder": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "encoder": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
}
_WITH_IMAGES = getattr(modeling_auto, "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES", {})


class RefusedError(Exception):
    """Its message says why there can be no such model."""


def _original(order: dict[str, Any]) -> Any:
    if order["kind"]:
        return transformers.AutoConfig.for_model(order["kind"])
    return transformers.AutoConfig.from_pretrained(order["folder"], trust_remote_code=order["remote"])


def _small(config: Any, settings: dict[str, Any]) -> Any:
    small = type(config).from_dict(settings)
    for part in (small, small.get_text_config()):
        part.torch_dtype = torch.float32
    return small


def _randomise(model: torch.nn.Module) -> None:
    """By each tensor's name, so that the files do not depend on the library's initialisation."""
    for name, tensor in model.named_parameters():
        noise = torch.randn(tensor.shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
        if not tensor.requires_grad or not tensor.is_floating_point():
            continue
        if tensor.dim() > 1 and "A_log" not in name:
            tensor.data.copy_(_SPREAD * noise)
        else:
            tensor.data.copy_(tensor.nan_to_num(0, 0, 0).clamp(-8, 8) + _SPREAD * noise)


def _try(model: Any, vocabulary: int) -> None:
    ids = torch.randint(min(vocabulary, 256), (4, _LENGTH), generator=torch.Generator().manual_seed(0))
    output = model.train()(input_ids=ids, labels=ids, attention_mask=torch.ones_like(ids), use_cache=False)
    output.loss.backward()
    if not math.isfinite(float(output.loss.detach())):
        raise RefusedError("its loss is not finite with random weights")


def _shape(config: Any, order: dict[str, Any]) -> str:
    """Some families come in several. A real model's config says which it is, and otherwise the case does."""
    possible = [shape for shape, families in _FAMILIES.items() if config.model_type in families]
    if "encoder-decoder" in possible and "encoder" in possible:
        possible.remove("encoder")
    if order["shape"] in possible:
        return str(order["shape"])
    if order["shape"] == "encoder" and "encoder-decoder" in possible:
        return "encoder-decoder"
    return possible[0] if possible else "decoder"


def _build_with_encoder(config: Any, shape: str, order: dict[str, Any]) -> None:
    if hasattr(config, "is_decoder"):
        config.is_decoder = False
    if shape == "encoder":
        model_class = transformers.AutoModel
    else:
        model_class = transformers.AutoModelForSeq2SeqLM
        if getattr(config, "decoder_start_token_id", None) is None:
            config.decoder_start_token_id = config.pad_token_id
    options = {"trust_remote_code": order["remote"]}
    with torch.device("meta"):
        _ensure_small(model_class.from_config(config, **options), config.vocab_size)
    torch.manual_seed(0)
    model = model_class.from_config(config, **options)
    _randomise(model)
    model.to(torch.float16 if order["half"] else torch.float32).save_pretrained(order["folder"])


def _ensure_small(model: torch.nn.Module, vocabulary: int) -> None:
    size = sum(tensor.numel() for tensor in model.parameters() if vocabulary not in tensor.shape)
    if size > _MOST_WEIGHTS:
        raise RefusedError(f"some of its sizes are not known, and it would have {size:,} weights")


def _build(order: dict[str, Any]) -> dict[str, Any]:
    known = sorted({family for families in _FAMILIES.values() for family in families} | set(_WITH_IMAGES))
    if order["kind"]:
        spelt = {name.replace("-", "_"): name for name in known}.get(order["kind"].replace("-", "_"))
        if not spelt:
            return {"nearest": difflib.get_close_matches(order["kind"], known, 3, 0.5)}
        order["kind"] = spelt
    original = _original(order)
    is_only_for_images = not any(original.model_type in families for families in _FAMILIES.values())
    if original.model_type in _WITH_IMAGES and (order.get("images") or is_only_for_images):
        _build_for_images(original, order)
        return {}
    config = _small(original, shrunk(original.to_dict(), order["tokens"]))
    shape = _shape(config, order)
    if shape == "decoder":
        _build_decoder(config, order)
    else:
        _build_with_encoder(config, shape, order)
    return {}


def _build_decoder(config: Any, order: dict[str, Any]) -> None:
    # By name: a candidate that breaks causality must be rejected for it.
    if config.model_type in _NOT_CAUSAL:
        raise RefusedError("by its design, it does not predict each token from the ones before it alone")
    options = {"trust_remote_code": order["remote"]}
    with torch.device("meta"):
        text_model = transformers.AutoModelForCausalLM.from_config(config, **options)
        # Some causal models are only the text part of what their checkpoints hold.
        part = type(text_model.config) is not type(config) and hasattr(config, "vision_config")
        kind = transformers.AutoModelForImageTextToText if part else transformers.AutoModelForCausalLM
        whole = kind.from_config(config, **options) if part else text_model
    vocabulary = text_model.get_input_embeddings().weight.shape[0]
    _ensure_small(whole, vocabulary)
    torch.manual_seed(0)
    model = kind.from_config(config, **options)
    _randomise(model)
    model.to(torch.float16 if order["half"] else torch.float32).save_pretrained(order["folder"])
    loaded = transformers.AutoModelForCausalLM.from_pretrained(
        order["folder"], torch_dtype=torch.float32, **options
    )
    _try(loaded, vocabulary)


def _with_tower(config: Any, order: dict[str, Any], processor: Any) -> Any:
    """Returns the model, once it has trained on a batch that the processor has made."""
    kind, options = transformers.AutoModelForImageTextToText, {"trust_remote_code": order["remote"]}
    with torch.device("meta"):
        _ensure_small(kind.from_config(config, **options), config.get_text_config().vocab_size)
    torch.manual_seed(0)
    model = kind.from_config(config, **options)
    _randomise(model)
    sample = Images(processor).sample()
    needs_pixels = inspect.signature(model.forward).parameters.get("pixel_values")
    if len(sample.ids) != 2 or (needs_pixels and needs_pixels.default is inspect.Parameter.empty):
        raise RefusedError("it does not take rows of text with any number of images")
    loss = model.train()(**sample.call.kwargs, labels=sample.ids).loss
    loss.backward()
    if not math.isfinite(float(loss.detach())):
        raise RefusedError("its loss is not finite with random weights")
    return model


def _first_that_fits(config: Any, order: dict[str, Any]) -> Any:
    errors = []
    for processor in processors_for(config, Path(order["folder"])):
        try:
            model = _with_tower(config, order, processor)
        except (ValueError, RuntimeError) as error:
            errors.append(error)
        else:
            processor.save_pretrained(order["folder"])
            return model
    raise errors[0]


def _build_for_images(original: Any, order: dict[str, Any]) -> None:
    """A real model keeps its processor, and so the size of its images."""
    if original.is_encoder_decoder or not hasattr(original, "vision_config"):
        raise RefusedError("it is not a causal model with a vision tower")
    if order["kind"]:
        settings = shrunk(original.to_dict(), order["tokens"] | {"vocab_size": VOCABULARY})
        model = _first_that_fits(_small(original, with_small_images(with_small_tower(settings))), order)
    else:
        config = _small(original, with_small_tower(shrunk(original.to_dict(), {})))
        model = _with_tower(
            config, order, load_processor(order["folder"], {"trust_remote_code": order["remote"]})
        )
    model.to(torch.float16 if order["half"] else torch.float32).save_pretrained(order["folder"])


def build(order: dict[str, Any]) -> dict[str, Any]:
    try:
        return _build(order)
    except Exception as error:
        traceback.print_exc()
        reason = str(error) if isinstance(error, RefusedError) else " ".join(describe(error).split())[:300]
        return {"refused": reason}


def main() -> None:
    for order in json.loads(Path(sys.argv[1]).read_bytes()):
        Path(order["result"]).write_text(json.dumps(build(order)), encoding="utf-8")


if __name__ == "__main__":
    main()
