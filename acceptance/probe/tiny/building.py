"""Builds each tiny model that is asked for, and tries it once. Its argument is a JSON file of orders."""

import difflib
import json
import math
import sys
import traceback
import zlib
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ..recorder import describe
from .shrinking import shrunk

_MOST_WEIGHTS, _LENGTH = 30_000_000, 40
_NOT_CAUSAL = ("xlnet", "xlm", "cpmant", "prophetnet")
_SPREAD = 0.115  # As in the five fixed models: at the usual 0.02, attention is flat.


class RefusedError(Exception):
    """Its message says why there can be no such model."""


def _config(order: dict[str, Any]) -> Any:
    if order["kind"]:
        config = transformers.AutoConfig.for_model(order["kind"])
    else:
        config = transformers.AutoConfig.from_pretrained(order["folder"], trust_remote_code=order["remote"])
    small = type(config).from_dict(shrunk(config.to_dict(), order["tokens"]))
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


def _build(order: dict[str, Any]) -> dict[str, Any]:
    known = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    if order["kind"]:
        spelt = {name.replace("-", "_"): name for name in known}.get(order["kind"].replace("-", "_"))
        if not spelt:
            return {"nearest": difflib.get_close_matches(order["kind"], known, 3, 0.5)}
        order["kind"] = spelt
    config = _config(order)
    # By name: a candidate that breaks causality must be rejected for it.
    if config.model_type in _NOT_CAUSAL:
        raise RefusedError("by its design, it does not predict each token from the ones before it alone")
    options = {"trust_remote_code": order["remote"]}
    with torch.device("meta"):
        hollow = transformers.AutoModelForCausalLM.from_config(config, **options)
        # Some causal models are only the text part of what their checkpoints hold.
        part = type(hollow.config) is not type(config) and hasattr(config, "vision_config")
        kind = transformers.AutoModelForImageTextToText if part else transformers.AutoModelForCausalLM
        whole = kind.from_config(config, **options) if part else hollow
    words = hollow.get_input_embeddings().weight.shape[0]
    if (size := sum(one.numel() for one in whole.parameters() if words not in one.shape)) > _MOST_WEIGHTS:
        raise RefusedError(f"some of its sizes are not known, and it would have {size:,} weights")
    torch.manual_seed(0)
    model = kind.from_config(config, **options)
    _randomise(model)
    model.to(torch.float16 if order["half"] else torch.float32).save_pretrained(order["folder"])
    plain = transformers.AutoModelForCausalLM.from_pretrained(
        order["folder"], torch_dtype=torch.float32, **options
    )
    _try(plain, words)
    return {}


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
