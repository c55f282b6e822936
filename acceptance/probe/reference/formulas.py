"""The commonest families, written out from their definitions.

transformers may be the candidate, and a reference that was built from its layers would share their faults.
Modules have the names that the files give them.
"""

import math
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from .recording import hidden_state

Config = dict[str, Any]
_LLAMA_LIKE = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe")
_SHORTEST_WINDOW = 64


def _attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """Computes softmax(Q K^T / sqrt(head_dim)) V, in which no token sees a later one.

    Each argument is (rows, heads, tokens, head_dim), and several query heads may share a key and a value.
    The result is (rows, tokens, heads * head_dim).
    """
    sharing = query.shape[1] // key.shape[1]
    key = key.repeat_interleave(sharing, dim=1)
    value = value.repeat_interleave(sharing, dim=1)
    scores = (query @ key.mT / math.sqrt(query.shape[-1])).float()
    future = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
    weights = scores.masked_fill(future, -math.inf).softmax(dim=-1).to(value.dtype)
    return (weights @ value).transpose(1, 2).flatten(2)


def _rope(config: Config) -> Config:
    return {"rope_theta": config.get("rope_theta", 1e4)} | (
        config.get("rope_parameters") or config.get("rope_scaling") or {}
    )


def _rope_kind(config: Config) -> str:
    return str(_rope(config).get("rope_type", _rope(config).get("type", "default")))


def _frequencies(config: Config, head_dim: int) -> torch.Tensor:
    """The rotary embedding turns pair i by theta ** (-2 i / head_dim) radians for each position."""
    rope = _rope(config)
    frequencies = rope["rope_theta"] ** -(torch.arange(0, head_dim, 2) / head_dim)
    if _rope_kind(config) != "llama3":
        return frequencies
    # Llama 3 slows the waves that are long against the original context.
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    low = rope["low_freq_factor"]
    high = rope["high_freq_factor"]
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    return frequencies * (kept + (1 - kept) / rope["factor"])


def _swiglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return gate * gate.sigmoid() * up


class _Module(nn.Module):  # type: ignore[misc]
    """A base that mypy can see."""


class RmsNorm(_Module):
    """Computes weight * x / sqrt(mean(x ** 2) + epsilon)."""

    def __init__(self, config: Config, size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(size))
        self._epsilon = config.get("rms_norm_eps", 1e-6)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        exact = hidden.float()
        root_mean_square = (exact.square().mean(-1, keepdim=True) + self._epsilon).sqrt()
        return self.weight * (exact / root_mean_square).to(hidden.dtype)


class Attention(_Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        hidden_size = config["hidden_size"]
        heads = config["num_attention_heads"]
        key_value_heads = config.get("num_key_value_heads") or heads
        head_dim = config.get("head_dim") or hidden_size // heads
        is_qwen2 = config["model_type"] == "qwen2"
        is_qwen3 = config["model_type"].startswith("qwen3")
        has_bias = bool(config.get("attention_bias"))
        self.q_proj = nn.Linear(hidden_size, heads * head_dim, bias=has_bias or is_qwen2)
        self.k_proj = nn.Linear(hidden_size, key_value_heads * head_dim, bias=has_bias or is_qwen2)
        self.v_proj = nn.Linear(hidden_size, key_value_heads * head_dim, bias=has_bias or is_qwen2)
        self.o_proj = nn.Linear(heads * head_dim, hidden_size, bias=has_bias and not is_qwen2)
        self.q_norm = RmsNorm(config, head_dim) if is_qwen3 else nn.Identity()
        self.k_norm = RmsNorm(config, head_dim) if is_qwen3 else nn.Identity()
        self._head_dim = head_dim
        self._frequencies = _frequencies(config, head_dim)

    def _as_heads(self, projected: torch.Tensor) -> torch.Tensor:
        return projected.unflatten(-1, (-1, self._head_dim)).transpose(1, 2)

    def _rotated(self, heads: torch.Tensor) -> torch.Tensor:
        """Element i of a head and element i + head_dim / 2 are a pair."""
        angles = torch.arange(heads.shape[2])[:, None] * self._frequencies
        cos = angles.cos().to(heads.dtype)
        sin = angles.sin().to(heads.dtype)
        low, high = heads.chunk(2, -1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        query = self._as_heads(self.q_proj(hidden))
        key = self._as_heads(self.k_proj(hidden))
        value = self._as_heads(self.v_proj(hidden))
        query = self._rotated(self.q_norm(query))
        key = self._rotated(self.k_norm(key))
        return self.o_proj(_attend(query, key, value))


class Mlp(_Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        hidden_size = config["hidden_size"]
        intermediate_size = config["intermediate_size"]
        has_bias = bool(config.get("mlp_bias"))
        self.gate_proj = nn.Linear(hidden_size, intermediate_size, bias=has_bias)
        self.up_proj = nn.Linear(hidden_size, intermediate_size, bias=has_bias)
        self.down_proj = nn.Linear(intermediate_size, hidden_size, bias=has_bias)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.down_proj(_swiglu(self.gate_proj(hidden), self.up_proj(hidden)))


class Experts(_Module):
    """It is only ever given one expert, and that expert's tokens."""

    def __init__(self, count: int, hidden_size: int, intermediate_size: int) -> None:
        super().__init__()
        self.gate_up_proj = nn.Parameter(torch.empty(count, 2 * intermediate_size, hidden_size))
        self.down_proj = nn.Parameter(torch.empty(count, hidden_size, intermediate_size))

    def forward(self, hidden: torch.Tensor, _chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        gate, up = (hidden @ self.gate_up_proj[0].T).chunk(2, dim=-1)
        return _swiglu(gate, up) @ self.down_proj[0].T * weights


class Mixture(_Module):
    """Each token goes to the experts with the highest softmax(gate(x)), whose outputs that weights."""

    def __init__(self, config: Config, count: int) -> None:
        super().__init__()
        self.gate = nn.Linear(config["hidden_size"], count, bias=False)
        self.experts = Experts(count, config["hidden_size"], config["moe_intermediate_size"])
        self._top_k = config["num_experts_per_tok"]
        self._normalises = config.get("norm_topk_prob")

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        tokens = hidden.flatten(0, -2)
        weights, chosen = self.gate(tokens).float().softmax(dim=-1).topk(self._top_k)
        if self._normalises:
            weights = weights / weights.sum(dim=-1, keepdim=True)
        return self.experts(tokens, chosen, weights.to(hidden.dtype)).view_as(hidden)


class LlamaLayer(_Module):
    def __init__(self, config: Config, index: int) -> None:
        super().__init__()
        experts = config.get("num_experts") or config.get("num_local_experts")
        is_listed_as_dense = index in (config.get("mlp_only_layers") or ())
        is_sparse = (index + 1) % config.get("decoder_sparse_step", 1) == 0 and not is_listed_as_dense
        self.input_layernorm = RmsNorm(config, config["hidden_size"])
        self.post_attention_layernorm = RmsNorm(config, config["hidden_size"])
        self.self_attn = Attention(config)
        self.mlp = Mixture(config, experts) if experts and is_sparse else Mlp(config)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        hidden = hidden + self.self_attn(self.input_layernorm(hidden))
        return hidden + self.mlp(self.post_attention_layernorm(hidden))


class Conv1d(_Module):
    """GPT-2's linear layer, whose weight is transposed."""

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(in_features, out_features))
        self.bias = nn.Parameter(torch.empty(out_features))

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return hidden @ self.weight + self.bias


class Gpt2Attention(_Module):
    def __init__(self, hidden_size: int, heads: int) -> None:
        super().__init__()
        self.c_attn = Conv1d(hidden_size, 3 * hidden_size)
        self.c_proj = Conv1d(hidden_size, hidden_size)
        self._heads = heads

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        parts = self.c_attn(hidden).unflatten(-1, (3, self._heads, -1)).permute(2, 0, 3, 1, 4)
        return self.c_proj(_attend(*parts))


class Gpt2Mlp(_Module):
    def __init__(self, hidden_size: int, intermediate_size: int) -> None:
        super().__init__()
        self.c_fc = Conv1d(hidden_size, intermediate_size)
        self.c_proj = Conv1d(intermediate_size, hidden_size)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.c_proj(nn.functional.gelu(self.c_fc(hidden), approximate="tanh"))


class Gpt2Layer(_Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        hidden_size = config["n_embd"]
        self.ln_1 = nn.LayerNorm(hidden_size, config.get("layer_norm_epsilon", 1e-5))
        self.ln_2 = nn.LayerNorm(hidden_size, config.get("layer_norm_epsilon", 1e-5))
        self.attn = Gpt2Attention(hidden_size, config["n_head"])
        self.mlp = Gpt2Mlp(hidden_size, config.get("n_inner") or 4 * hidden_size)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        hidden = hidden + self.attn(self.ln_1(hidden))
        return hidden + self.mlp(self.ln_2(hidden))


def _embedding(rows: int, hidden_size: int) -> nn.Module:
    """Not initialised: drawing values on the meta device imports torch's compiler, which takes seconds."""
    return nn.Embedding.from_pretrained(torch.empty(rows, hidden_size))


class Formulas(_Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        body = nn.Module()
        vocab_size = config["vocab_size"]
        if config["model_type"] == "gpt2":
            hidden_size = config["n_embd"]
            self.transformer = body
            body.wte = _embedding(vocab_size, hidden_size)
            body.wpe = _embedding(config["n_positions"], hidden_size)
            body.h = nn.ModuleList(Gpt2Layer(config) for _ in range(config["n_layer"]))
            body.ln_f = nn.LayerNorm(hidden_size, config.get("layer_norm_epsilon", 1e-5))
            self._parts = body.wte, body.wpe, body.h, body.ln_f
        else:
            hidden_size = config["hidden_size"]
            self.model = body
            body.embed_tokens = _embedding(vocab_size, hidden_size)
            body.norm = RmsNorm(config, hidden_size)
            body.layers = nn.ModuleList(LlamaLayer(config, at) for at in range(config["num_hidden_layers"]))
            self._parts = body.embed_tokens, None, body.layers, body.norm
        self.lm_head = nn.Linear(hidden_size, vocab_size, bias=False)
        self.config = SimpleNamespace(
            tie_word_embeddings=config.get("tie_word_embeddings", config["model_type"] == "gpt2")
        )

    def get_input_embeddings(self) -> nn.Module:
        return self._parts[0]

    def get_output_embeddings(self) -> nn.Module:
        return self.lm_head

    def forward(self, input_ids: torch.Tensor, **_unused: Any) -> torch.Tensor:
        tokens, positions, layers, norm = self._parts
        hidden = tokens(input_ids) + (positions(torch.arange(input_ids.shape[1])) if positions else 0)
        for layer in layers:
            hidden = hidden_state(layer(hidden))
        return self.lm_head(norm(hidden))


def covers(config: Config) -> bool:
    """Tells whether a config states every size, and asks for nothing that the formulas lack."""
    family = config.get("model_type")
    if family == "gpt2":
        sizes = {"n_embd", "n_head", "n_layer", "n_positions"}
        usual = {
            "activation_function": "gelu_new",
            "scale_attn_weights": True,
            "scale_attn_by_inverse_layer_idx": False,
        }
    elif family in _LLAMA_LIKE:
        sizes = {"hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"}
        usual = {"hidden_act": "silu", "partial_rotary_factor": 1, "is_causal": True}
    else:
        return False
    if family == "qwen3":
        sizes.add("head_dim")
    if family == "qwen3_moe":
        sizes |= {"moe_intermediate_size", "num_experts_per_tok"}
    settings = config | _rope(config)
    return (
        config.keys() >= {"vocab_size", *sizes}
        and all(settings.get(key, value) == value for key, value in usual.items())
        and _rope_kind(config) in ("default", "llama3")
        and (config.get("sliding_window") or math.inf) >= _SHORTEST_WINDOW
    )
