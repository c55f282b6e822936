"""What a model's config.json rules out for the checks.

It is stated here, and not found by trying, since the code that would be tried may be the candidate's.
`python -m benchmarks.families` shows what a new family needs.
"""

from typing import Any, Literal

Config = dict[str, Any]
Part = Literal["layers", "ends"]

_WITH_CROSS_ATTENTION = (
    *("bart", "bigbird_pegasus", "blenderbot", "blenderbot-small", "marian", "mbart", "mvp", "pegasus"),
    *("plbart", "trocr", "whisper"),
)
_ENCODERS = (
    *("albert", "bert", "big_bird", "camembert", "convbert", "data2vec-text", "deberta", "deberta-v2"),
    *(
        "distilbert",
        "electra",
        "ernie",
        "esm",
        "eurobert",
        "fnet",
        "funnel",
        "layoutlm",
        "longformer",
        "luke",
    ),
    *("megatron-bert", "mobilebert", "modernbert", "mpnet", "nomic_bert", "rembert", "roberta"),
    *("roberta-prelayernorm", "roc_bert", "roformer", "squeezebert", "xlm-roberta", "xlm-roberta-xl", "xmod"),
)
"""Unless their config says `is_decoder`."""
_UNREACHED = {
    **{family: ["encoder_attn", "encoder_attn_layer_norm"] for family in _WITH_CROSS_ATTENTION},
    "big_bird": ["pooler"],
    "gemma3n": ["altup"],
    "gemma3n_text": ["altup"],
    "inkling2_loop_text": ["message_input"],
    "longcat_flash": ["router.classifier"],
    "phi4_multimodal": ["embed_tokens_extend"],
}
_REACHED_BY_LONG_ROWS = {"deepseek_v4": ["compressor"]}
_REARRANGED = ("hrm_text",)
_NO_REFERENCE: list[tuple[tuple[Part, ...], str, tuple[str, ...]]] = [
    (
        ("layers",),
        "its layers are handed more than the hidden state",
        (
            *("gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text", "hy_v4", "inkling2_text"),
            *("inkling2_loop_text", "zaya"),
        ),
    ),
    (
        ("layers",),
        "its files hold some tensors split or joined",
        (
            *("bailing_hybrid", "ergo", "kimi_linear", "lara_mini", "nemotron_h", "olmo_hybrid", "param2moe"),
            "sarvam_moe",
        ),
    ),
    (
        ("ends",),
        "its head's bias is stored under another name",
        (
            *("bert", "bert-generation", "big_bird", "camembert", "data2vec-text", "ernie", "megatron-bert"),
            *("roberta", "roberta-prelayernorm", "roc_bert", "roformer", "xlm-roberta", "xlm-roberta-xl"),
        ),
    ),
    (
        ("layers", "ends"),
        "its layers cannot be run one at a time",
        ("gemma3n", "gemma3n_text", "hrm_text", "openai-gpt", "rwkv"),
    ),
    (("layers", "ends"), "text does not pass through all its layers", ("mllama", "mllama_text_model")),
]
_READABLE_QUANTISATION = ("fp8", "fbgemm_fp8", "bitsandbytes", "compressed-tensors")


def _text_config(config: Config) -> Config:
    return config.get("text_config") or config


def _families(config: Config) -> list[str]:
    return [str(part.get("model_type")) for part in (config, _text_config(config))]


def quantisation_of(config: Config) -> Config | None:
    found = (part.get("quantization_config") for part in (config, _text_config(config)))
    return next((settings for settings in found if isinstance(settings, dict)), None)


def _unreadable_quantisation(config: Config) -> str | None:
    settings = quantisation_of(config)
    if settings is None:
        return None
    method = str(settings.get("quant_method", "bitsandbytes"))
    if method not in _READABLE_QUANTISATION:
        return method
    for group in (settings.get("config_groups") or {}).values():
        weights = (group.get("weights") if isinstance(group, dict) else None) or {}
        is_fp4 = (weights.get("type"), weights.get("num_bits")) == ("float", 4)
        if weights.get("symmetric") is False or weights.get("actorder") in ("group", True) or is_fp4:
            return f"{method} with zero points, reordered groups or 4-bit floats"
    return None


def unreached(config: Config, *, one_step: bool = False) -> list[str]:
    """Patterns of the modules that text does not pass through, or whose weights are read without a call."""
    patterns = {pattern for family in _families(config) for pattern in _UNREACHED.get(family, ())}
    for family in _families(config) if one_step else ():
        patterns.update(_REACHED_BY_LONG_ROWS.get(family, ()))
    if config.get("is_encoder_decoder"):
        patterns -= {"encoder_attn", "encoder_attn_layer_norm"}
    if shape_of(config) == "encoder":
        patterns.discard("pooler")
    for_images = _text_config(config).get("cross_attention_layers") or ()
    return sorted([*patterns, *(f"layers.{number}" for number in for_images)])


def unreached_by_images(config: Config) -> list[str]:
    """SigLIP's pooling head is not used, nor what follows the layer whose hidden states LLaVA takes."""
    vision = config.get("vision_config") or {}
    patterns = ["vision_*.head"] if "siglip" in str(vision.get("model_type")) else []
    taken = config.get("vision_feature_layer", config.get("vision_feature_layers"))
    depth = vision.get("num_hidden_layers")
    if taken is None or not isinstance(depth, int):
        return patterns
    last = max(number % (depth + 1) for number in (taken if isinstance(taken, list) else [taken]))
    return [*patterns, *(f"encoder.layers.{number}" for number in range(last, depth)), "post_layernorm"]


def has_dropout(config: Config) -> bool:
    settings = config | _text_config(config)
    rates = (value for key, value in settings.items() if "drop" in key or "jitter" in key)
    return any(isinstance(rate, float) and rate > 0 for rate in rates)


def no_reference(config: Config) -> dict[Part, str]:
    """Why the layer reference cannot rebuild some layers, or the embedding and the head."""
    if method := _unreadable_quantisation(config):
        reason = f"its files are quantised by {method}, which is not read"
        return {"layers": reason, "ends": reason}
    if shape_of(config):  # The families below are listed for their causal form.
        return {}
    return {
        part: reason
        for parts, reason, families in _NO_REFERENCE
        if set(families) & set(_families(config))
        for part in parts
    }


def is_rearranged(config: Config) -> bool:
    return bool(set(_REARRANGED) & set(_families(config)))


def _architectures(config: Config) -> list[str]:
    return [str(name) for name in config.get("architectures") or ()]


def shape_of(config: Config) -> Literal["encoder", "encoder-decoder"] | None:
    """Returns None for a decoder, which predicts each token from the ones before it."""
    if config.get("is_encoder_decoder"):
        return "encoder-decoder"
    is_masked = any(name.endswith("ForMaskedLM") for name in _architectures(config))
    is_encoder = is_masked or config.get("model_type") in _ENCODERS
    return "encoder" if is_encoder and not config.get("is_decoder") else None


def classifies(config: Config) -> bool:
    endings = ("ForSequenceClassification", "ForTokenClassification")
    return any(name.endswith(endings) for name in _architectures(config))
