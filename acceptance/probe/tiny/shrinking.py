"""Makes a config small, and keeps what marks its family: experts, windows, kinds of layers."""

import re
from typing import Any

Config = dict[str, Any]

WIDTH = 64
_HEAD = 16
_POSITIONS = 2048
_DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "num_blocks", "depth")
_SIZES = {
    r"hidden_size|hidden_dim|d_model|n_embd|emb_dim|embed_dim|embedding_(dim|size)|dim|word_embed_proj_dim"
    r"|lru_width|(out|input|text|mm|backbone|encoder|attention_)_?hidden_size|(vision|text)_embed_dim"
    r"|projection_dim|(in|out)put_embedding_size|block_dim|conv_dim(_out)?|mamba_d_ssm|d_ssm": WIDTH,
    r"(moe|expert|shared_expert|moe_shared_expert|shared|shared_moe|moe_shared)_(intermediate|ffn_hidden)_size"
    r"|(share|shared)_expert_dim|moe_latent_size|routed_expert_hidden_size": 32,
    r".*intermediate_size(_mlp)?|.*ffn_(hidden_size|dim)|n_inner|dff|d_inner|dim_ff|d_ff|block_ff_dim": 128,
    r"(swa_|linear_)?num_(attention_|query_)?heads|n_heads?|(de|en)coder_attention_heads"
    r"|num_(de|en)coder_attention_heads|linear_num_value_heads|index_n_heads|indexer_n_heads": 4,
    r".*(key_value_heads|kv_heads|kv_n_heads|num_key_heads|query_groups)": 2,
    r"(?!mamba).*head_dim|d_head|d_kv|dim_head|kv_channels|head_size|qk_channels|attention_head_size": _HEAD,
    r".*lora_rank|hidden_size_per_layer_input|laurel_rank|adapter_rank|router_hidden_size": 16,
    r"rotary_dim|qk_rope_head_dim|time_step_rank|mamba_dt_rank|(ssm_)?state_size|(mamba_)?d_state": 8,
    r"(moe_)?num_(local_|routed_)?experts|n_routed_experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts|num_selected_experts": 2,
    r"n_groups?|num_expert_groups?|topk_group|mamba_n_groups|o_groups|first_k_dense_replace|num_dense_layers"
    r"|moe_layer_start_index|attn_layer_offset|expert_layer_offset|num_hash_layers": 1,
    r".*(_interval|_period|_pattern|every_n_layers)|num_layers_per_stack": 2,
    r"(mamba_)?chunk_size|sliding_window(_size)?|attention_(chunk|window)_size|window_size|index_topk": 32,
    r"num_nextn_predict_layers|num_mtp_layers|mtp_num_hidden_layers|num_kv_shared_layers": 0,
}
_UNSET = (
    r"(moe_)?num_(local_)?experts|n_(routed|shared)_experts|num_experts_per_tok|n_group|topk_group"
    r"|head_dim|num_key_value_heads"
)
_PLACES = re.compile(
    r"_layer_(indices|ids)$|_idxs$|^(cross_attention|mlp_only|moe|full_attn|kda|index)_layers$"
)
_RANDOM = re.compile(r"dropout|pdrop|jitter|layerdrop|drop_path")
_MOST_LAYERS = 5


def _size(key: str) -> int | None:
    found = [size for pattern, size in _SIZES.items() if re.fullmatch(pattern, key)]
    return min(found, default=None)


def _kept_layers(config: Config, depth: int) -> list[int]:
    """Returns one layer of each kind, and two at least."""
    settings = [value for value in config.values() if isinstance(value, list) and len(value) == depth]
    for key, places in config.items():
        if _PLACES.search(key) and places:
            settings.append([layer in places for layer in range(depth)])
    # A setting that differs in most layers is a size, and marks no kind.
    settings = [values for values in settings if len(set(map(repr, values))) < max(depth // 2, 3)]
    kinds: dict[str, int] = {}
    for layer in range(depth):
        kinds.setdefault(repr([values[layer] for values in settings]), layer)
    by_priority = list(dict.fromkeys([*kinds.values(), *range(depth)]))
    count = max(2, min(len(kinds), _MOST_LAYERS))
    return sorted(by_priority[:count])


def _fewer_layers(config: Config) -> Config:
    name = next((key for key in _DEPTHS if type(config.get(key)) is int), None)
    listed = config.get("layer_types") or config.get("layers_block_type") or ()
    if not (depth := config[name] if name else len(listed)):
        return config
    kept = _kept_layers(config, depth)
    small = dict(config)
    for key, value in config.items():
        if key in _DEPTHS or re.fullmatch(r"encoder_layers|num_(de|en)coder_layers", key):
            small[key] = len(kept) if type(value) is int else value
        elif isinstance(value, list) and _PLACES.search(key):
            small[key] = [new for new, old in enumerate(kept) if old in value]
        elif isinstance(value, list) and len(value) == depth and key != "architectures":
            small[key] = [value[at] for at in kept]
        elif isinstance(value, dict) and value and all(str(at).isdigit() for at in value) and "layer" in key:
            by_layer = {int(at): item for at, item in value.items()}
            small[key] = {str(new): by_layer[old] for new, old in enumerate(kept) if old in by_layer}
    return small


def _fitted(small: Config) -> Config:
    """Sizes that follow from others."""
    if small.get("qk_rope_head_dim"):  # Latent attention.
        rotary = small["qk_rope_head_dim"]
        if small.get("qk_nope_head_dim"):
            small |= {"qk_head_dim": rotary + _HEAD, "head_dim": rotary}
            small |= {key: 4 for key in ("num_key_value_heads", "swa_num_key_value_heads") if key in small}
    inner = small.get("mamba_d_ssm") or WIDTH * int(small.get("mamba_expand") or small.get("expand") or 2)
    due: Config = {"mamba_d_head": _HEAD, "mamba_head_dim": _HEAD, "mamba_headdim": _HEAD}
    due |= dict.fromkeys(("mamba_n_heads", "mamba_num_heads", "n_mamba_heads"), inner // _HEAD)
    due |= {"num_heads": inner // _HEAD} if "expand" in small and "num_heads" in small else {}
    due |= {"mrope_section": [2, 3, 3], "attention_types": [[["global", "local"], 1]]}
    if small.get("num_experts") == small.get("moe_topk") == 1:  # The router would have nothing to learn.
        due |= {"num_experts": 4, "moe_topk": 2}
    if "L_bp_cycles" in small:  # Otherwise some cycles pass no gradient, which grad.slope would report.
        due |= {"L_bp_cycles": [small["L_cycles"]] * small["H_cycles"]}
    if "conv_L_cache" in small and not small.get("layer_types"):
        small |= {"layer_types": ["conv", "full_attention"]}
    return small | {key: value for key, value in due.items() if small.get(key)}


def _for_the_tokenizer(key: str, value: Any, tokens: Config) -> Any:
    if key in tokens:
        return tokens[key]
    if type(value) is not int:
        return value
    return tokens["vocab_size"] if "vocab_size" in key else tokens["vocab_size"] - 1


def _shrunk_value(key: str, value: Any, tokens: Config) -> Any:
    size = _size(key)
    if isinstance(value, dict) and not key.endswith(("2label", "2id")):
        return shrunk(value, tokens)
    if key in tokens or (tokens and type(value) is int and re.search(r"token_(id|index)$|vocab_size", key)):
        return _for_the_tokenizer(key, value, tokens)
    if _RANDOM.search(key) and type(value) is float:
        return 0.0
    is_count = type(value) is int and value > 0
    if re.fullmatch("max_position_embeddings|n_positions|max_seq_len|max_target_positions", key):
        return max(value, _POSITIONS) if is_count else value
    if size is not None and is_count:
        return min(size, value) if size < 8 or "window" in key else size
    if size and isinstance(value, list) and all(type(item) is int for item in value):
        return [min(size, item) for item in value]
    if value is None and re.fullmatch(_UNSET, key):
        return size or 1
    return value


def shrunk(config: Config, tokens: Config) -> Config:
    """`tokens` has the vocabulary's size and the special tokens' ids, where those are to change."""
    small = {key: _shrunk_value(key, value, tokens) for key, value in _fewer_layers(config).items()}
    small.pop("quantization_config", None)
    return _fitted(small) | ({"is_decoder": True} if "is_decoder" in small else {})


def _in_three_axes(text: Config) -> Config:
    """The rotary frequencies are dealt out to time, height and width."""
    key = "rope_parameters" if "rope_parameters" in text else "rope_scaling"
    rope = text.get(key) or {"rope_type": "default"}
    share = rope.get("partial_rotary_factor") or text.get("partial_rotary_factor") or 1
    head = _HEAD if share == 1 or not text.get("head_dim") else int(_HEAD / share)
    count = int(head * share) // 2
    rope = rope | {"mrope_section": [count - 2 * (count // 3), count // 3, count // 3]}
    return text | {key: rope} | ({"head_dim": head} if text.get("head_dim") else {})


def with_small_tower(small: Config) -> Config:
    """Takes a shrunk config, and fits what only a pass with images would show."""
    vision = small.get("vision_config") or {}
    due = {"deepstack_visual_indexes": [0], "fullatt_block_indexes": [1], "window_size": 56}
    fitted = small | {"vision_config": vision | {key: value for key, value in due.items() if key in vision}}
    for key in (
        key for key in ("vision_feature_layer", "vision_feature_layers") if isinstance(small.get(key), list)
    ):
        fitted[key] = [-1 - number % 2 for number in range(len(small[key]))]
    if "spatial_merge_size" in vision and small.get("text_config"):
        fitted["text_config"] = _in_three_axes(small["text_config"])
    return fitted
