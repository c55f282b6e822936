"""Tiny random models with a byte-level tokenizer.

They are written without torch or transformers, so the files owe nothing to the code under test.
"""

import json
import math
import random
import struct
from pathlib import Path
from typing import Any

FAMILIES = ("llama", "qwen2", "qwen3", "qwen3-moe", "gpt2")
TOKENIZERS = ("start-token", "pad-is-end")
"""Each may follow a family's name, after a plus."""

_WIDTH, _INNER, _LAYERS, _HEADS, _KV_HEADS, _HEAD, _EXPERTS, _POSITIONS = 64, 96, 2, 4, 2, 16, 4, 2048
# KTransformers' INT4 kernels work in blocks of 128, and it may split an expert over two NUMA nodes.
_WIDE = (128, 256)
_SPECIAL = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
_START, _START_ID, _VOCABULARY = "<s>", 259, 264
_TOKEN_IDS = {"pad_token_id": 256, "bos_token_id": 257, "eos_token_id": 258}
_CHAT_TEMPLATE = (
    "{% for message in messages %}{{ '<|im_start|>' + message['role'] + '\\n' }}"
    "{% if message['role'] == 'assistant' %}"
    "{% generation %}{{ message['content'] + '<|im_end|>' }}{% endgeneration %}"
    "{% else %}{{ message['content'] + '<|im_end|>' }}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

Shapes = dict[str, tuple[int, ...]]


def _gpt2() -> tuple[dict[str, Any], Shapes]:
    config = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], "n_embd": _WIDTH}
    config |= {"n_inner": _INNER, "n_layer": _LAYERS, "n_head": _HEADS, "n_positions": _POSITIONS}
    config |= {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
    shapes: Shapes = {
        "transformer.wte.weight": (_VOCABULARY, _WIDTH),
        "transformer.wpe.weight": (_POSITIONS, _WIDTH),
    }
    modules: Shapes = {"ln_f": (_WIDTH,)}
    for layer in range(_LAYERS):
        modules |= {
            f"h.{layer}.ln_1": (_WIDTH,),
            f"h.{layer}.attn.c_attn": (_WIDTH, 3 * _WIDTH),
            f"h.{layer}.attn.c_proj": (_WIDTH, _WIDTH),
            f"h.{layer}.ln_2": (_WIDTH,),
            f"h.{layer}.mlp.c_fc": (_WIDTH, _INNER),
            f"h.{layer}.mlp.c_proj": (_INNER, _WIDTH),
        }
    for name, shape in modules.items():
        shapes |= {f"transformer.{name}.weight": shape, f"transformer.{name}.bias": shape[-1:]}
    return config, shapes


def _mlp(prefix: str, width: int, inner: int) -> Shapes:
    return {
        f"{prefix}.gate_proj.weight": (inner, width),
        f"{prefix}.up_proj.weight": (inner, width),
        f"{prefix}.down_proj.weight": (width, inner),
    }


def _llama_like(family: str, wide: bool) -> tuple[dict[str, Any], Shapes]:
    width, inner = _WIDE if wide else (_WIDTH, _INNER)
    config = {
        "model_type": family.replace("-", "_"),
        "architectures": [family.title().replace("-", "") + "ForCausalLM"],
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": _LAYERS,
        "num_attention_heads": _HEADS,
        "num_key_value_heads": _KV_HEADS,
        "head_dim": _HEAD,
        "max_position_embeddings": _POSITIONS,
        "tie_word_embeddings": False,
    }
    if family == "qwen3-moe":
        config |= {"num_experts": _EXPERTS, "num_experts_per_tok": 2, "moe_intermediate_size": inner}
        config |= {"norm_topk_prob": True}
    shapes: Shapes = {
        "model.embed_tokens.weight": (_VOCABULARY, width),
        "model.norm.weight": (width,),
        "lm_head.weight": (_VOCABULARY, width),
    }
    for layer in range(_LAYERS):
        at = f"model.layers.{layer}"
        shapes[f"{at}.input_layernorm.weight"] = shapes[f"{at}.post_attention_layernorm.weight"] = (width,)
        shapes[f"{at}.self_attn.o_proj.weight"] = (width, _HEADS * _HEAD)
        for part, heads in (("q", _HEADS), ("k", _KV_HEADS), ("v", _KV_HEADS)):
            shapes[f"{at}.self_attn.{part}_proj.weight"] = (heads * _HEAD, width)
            if family == "qwen2":
                shapes[f"{at}.self_attn.{part}_proj.bias"] = (heads * _HEAD,)
            if family.startswith("qwen3") and part != "v":
                shapes[f"{at}.self_attn.{part}_norm.weight"] = (_HEAD,)
        if family == "qwen3-moe":
            shapes[f"{at}.mlp.gate.weight"] = (_EXPERTS, width)
            for expert in range(_EXPERTS):
                shapes |= _mlp(f"{at}.mlp.experts.{expert}", width, inner)
        else:
            shapes |= _mlp(f"{at}.mlp", width, inner)
    return config, shapes


def _safetensors(shapes: Shapes, half: bool) -> bytes:
    generator = random.Random(0)
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    body = bytearray()
    for name, shape in shapes.items():
        count = math.prod(shape)
        centre = 1.0 if len(shape) == 1 and name.endswith("weight") else 0.0
        # Far wider than the usual 0.02, at which attention is flat and a fault in it barely shows.
        values = [centre + 0.4 * (generator.random() - 0.5) for _ in range(count)]
        data = struct.pack(f"<{count}{'e' if half else 'f'}", *values)
        offsets = [len(body), len(body) + len(data)]
        header[name] = {"dtype": "F16" if half else "F32", "shape": shape, "data_offsets": offsets}
        body += data
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text + body


def _tokenizer(*, starts: bool) -> dict[str, Any]:
    # The byte-level alphabet: printable bytes stand for themselves, the others for U+0100 onwards.
    hidden = [byte for byte in range(256) if byte < 33 or 126 < byte < 161 or byte == 173]
    letters = [chr(256 + hidden.index(byte) if byte in hidden else byte) for byte in range(256)]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    special = [*_SPECIAL, *[_START] * starts]
    start, first, second = (
        {"SpecialToken": {"id": _START, "type_id": 0}},
        *({"Sequence": {"id": name, "type_id": 0}} for name in "AB"),
    )
    adding = {
        "type": "TemplateProcessing",
        "single": [start, first],
        "pair": [start, first, second],
        "special_tokens": {_START: {"id": _START, "ids": [_START_ID], "tokens": [_START]}},
    }
    return {
        "version": "1.0",
        **({"post_processor": adding} if starts else {}),
        "added_tokens": [{"id": 256 + at, "content": token} | flags for at, token in enumerate(special)],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": {letter: at for at, letter in enumerate(letters)}, "merges": []},
    }


def write_tokenizer(variants: list[str], folder: Path) -> dict[str, int]:
    """Returns what a model's config must say of it."""
    starts, pads_with_end = (name in variants for name in TOKENIZERS)
    documents = {
        "tokenizer.json": _tokenizer(starts=starts),
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "pad_token": _SPECIAL[2 if pads_with_end else 0],
            "eos_token": _SPECIAL[2],
            "chat_template": "{{ bos_token }}" * starts + _CHAT_TEMPLATE,
            **({"bos_token": _START, "add_bos_token": True} if starts else {}),
            "model_max_length": _POSITIONS,
            "model_input_names": ["input_ids", "attention_mask"],
            "clean_up_tokenization_spaces": False,
        },
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, document in documents.items():
        (folder / name).write_text(json.dumps(document), encoding="utf-8")
    return (
        _TOKEN_IDS
        | ({"bos_token_id": _START_ID} if starts else {})
        | ({"pad_token_id": _TOKEN_IDS["eos_token_id"]} if pads_with_end else {})
        | {"vocab_size": _VOCABULARY}
    )


def build_tiny_model(family: str, folder: Path, *, half: bool = False, wide: bool = False) -> None:
    family, *variants = family.split("+")
    config, shapes = _gpt2() if family == "gpt2" else _llama_like(family, wide)
    config |= write_tokenizer(variants, folder) | {"torch_dtype": "float16" if half else "float32"}
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    (folder / "model.safetensors").write_bytes(_safetensors(shapes, half))
