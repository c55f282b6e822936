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
    """From rows, heads, tokens, width to rows, tokens, all heads' widths."""
    key, value = (t.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for t in (key, value))
    scores = (query @ key.mT / math.sqrt(query.shape[-1])).float()
    future = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
    shares = scores.masked_fill(future, -math.inf).softmax(dim=-1).to(value.dtype)
    return (shares @ value).transpose(1, 2).flatten(2)


def _rope(config: Config) -> Config:
    return {"rope_theta": config.get("rope_theta", 1e4)} | (
        config.get("rope_parameters") or config.get("rope_scaling") or {}
    )


def _rope_kind(config: Config) -> str:
    return str(_rope(config).get("rope_type", _rope(config).get("type", "default")))


def _frequencies(config: Config, width: int) -> torch.Tensor:
    rope = _rope(config)
    frequencies = rope["rope_theta"] ** -(torch.arange(0, width, 2) / width)
    if _rope_kind(config) == "llama3":  # Slows the waves that are long against the original context.
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
        kept = (
            (turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])
        ).clamp(0, 1)
        return frequencies * (kept + (1 - kept) / rope["factor"])
    return frequencies


def _swiglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return gate * gate.sigmoid() * up


class _Module(nn.Module):  # type: ignore[misc]
    """A base that mypy can see."""


class RmsNorm(_Module):
    def __init__(self, config: Config, width: int) -> None:
        super().__init__()
        self.weight, self._epsilon = nn.Parameter(torch.empty(width)), config.get("rms_norm_eps", 1e-6)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        exact = hidden.float()
        return self.weight * (exact / (exact.square().mean(-1, keepdim=True) + self._epsilon).sqrt()).to(
            hidden.dtype
        )


class Attention(_Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        family, wide, heads = config["model_type"], config["hidden_size"], config["num_attention_heads"]
        self._width = width = config.get("head_dim") or wide // heads
        shared, biased = config.get("num_key_value_heads") or heads, bool(config.get("attention_bias"))
        for name, count in (("q_proj", heads), ("k_proj", shared), ("v_proj", shared)):
            setattr(self, name, nn.Linear(wide, count * width, bias=biased or family == "qwen2"))
        self.o_proj = nn.Linear(heads * width, wide, bias=biased and family != "qwen2")
        for name in ("q_norm", "k_norm"):
            setattr(self, name, RmsNorm(config, width) if family.startswith("qwen3") else nn.Identity())
        self._frequencies = _frequencies(config, width)

    def _rotated(self, heads: torch.Tensor) -> torch.Tensor:
        angles = torch.arange(heads.shape[2])[:, None] * self._frequencies
        cos, sin, (low, high) = angles.cos().to(heads.dtype), angles.sin().to(heads.dtype), heads.chunk(2, -1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        query, key, value = (
            project(hidden).unflatten(-1, (-1, self._width)).transpose(1, 2)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        return self.o_proj(_attend(self._rotated(self.q_norm(query)), self._rotated(self.k_norm(key)), value))


class Mlp(_Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        wide, inner, biased = config["hidden_size"], config["intermediate_size"], bool(config.get("mlp_bias"))
        self.gate_proj, self.up_proj = (nn.Linear(wide, inner, bias=biased) for _ in range(2))
        self.down_proj = nn.Linear(inner, wide, bias=biased)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.down_proj(_swiglu(self.gate_proj(hidden), self.up_proj(hidden)))


class Experts(_Module):
    """It is only ever given one expert, and that expert's tokens."""

    def __init__(self, count: int, wide: int, inner: int) -> None:
        super().__init__()
        self.gate_up_proj = nn.Parameter(torch.empty(count, 2 * inner, wide))
        self.down_proj = nn.Parameter(torch.empty(count, wide, inner))

    def forward(self, hidden: torch.Tensor, _routes: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
        return _swiglu(*(hidden @ self.gate_up_proj[0].T).chunk(2, dim=-1)) @ self.down_proj[0].T * shares


class Mixture(_Module):
    def __init__(self, config: Config, count: int) -> None:
        super().__init__()
        self.gate = nn.Linear(config["hidden_size"], count, bias=False)
        self.experts = Experts(count, config["hidden_size"], config["moe_intermediate_size"])
        self._chosen, self._normalises = config["num_experts_per_tok"], config.get("norm_topk_prob")

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        tokens = hidden.flatten(0, -2)
        shares, routes = self.gate(tokens).float().softmax(dim=-1).topk(self._chosen)
        shares = shares / shares.sum(dim=-1, keepdim=True) if self._normalises else shares
        return self.experts(tokens, routes, shares.to(hidden.dtype)).view_as(hidden)


class LlamaLayer(_Module):
    def __init__(self, config: Config, index: int) -> None:
        super().__init__()
        experts = config.get("num_experts") or config.get("num_local_experts")
        dense = index in (config.get("mlp_only_layers") or ()) or (index + 1) % config.get(
            "decoder_sparse_step", 1
        )
        self.input_layernorm, self.post_attention_layernorm = (
            RmsNorm(config, config["hidden_size"]) for _ in range(2)
        )
        self.self_attn = Attention(config)
        self.mlp = Mixture(config, experts) if experts and not dense else Mlp(config)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        hidden = hidden + self.self_attn(self.input_layernorm(hidden))
        return hidden + self.mlp(self.post_attention_layernorm(hidden))


class Conv1d(_Module):
    """GPT-2's linear layer, whose weight is transposed."""

    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.empty(before, after)), nn.Parameter(torch.empty(after))

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return hidden @ self.weight + self.bias


class Gpt2Attention(_Module):
    def __init__(self, wide: int, heads: int) -> None:
        super().__init__()
        self.c_attn, self.c_proj, self._heads = Conv1d(wide, 3 * wide), Conv1d(wide, wide), heads

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        parts = self.c_attn(hidden).unflatten(-1, (3, self._heads, -1)).permute(2, 0, 3, 1, 4)
        return self.c_proj(_attend(*parts))


class Gpt2Mlp(_Module):
    def __init__(self, wide: int, inner: int) -> None:
        super().__init__()
        self.c_fc, self.c_proj = Conv1d(wide, inner), Conv1d(inner, wide)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.c_proj(nn.functional.gelu(self.c_fc(hidden), approximate="tanh"))


class Gpt2Layer(_Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        wide = config["n_embd"]
        self.ln_1, self.ln_2 = (nn.LayerNorm(wide, config.get("layer_norm_epsilon", 1e-5)) for _ in range(2))
        self.attn, self.mlp = (
            Gpt2Attention(wide, config["n_head"]),
            Gpt2Mlp(wide, config.get("n_inner") or 4 * wide),
        )

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        hidden = hidden + self.attn(self.ln_1(hidden))
        return hidden + self.mlp(self.ln_2(hidden))


def _embedding(rows: int, wide: int) -> nn.Module:
    """Not initialised: drawing values on the meta device imports torch's compiler, which takes seconds."""
    return nn.Embedding.from_pretrained(torch.empty(rows, wide))


class Formulas(_Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        body, vocabulary = nn.Module(), config["vocab_size"]
        if config["model_type"] == "gpt2":
            wide, self.transformer = config["n_embd"], body
            body.wte, body.wpe = _embedding(vocabulary, wide), _embedding(config["n_positions"], wide)
            body.h = nn.ModuleList(Gpt2Layer(config) for _ in range(config["n_layer"]))
            body.ln_f = nn.LayerNorm(wide, config.get("layer_norm_epsilon", 1e-5))
            self._parts = body.wte, body.wpe, body.h, body.ln_f
        else:
            wide, self.model = config["hidden_size"], body
            body.embed_tokens, body.norm = _embedding(vocabulary, wide), RmsNorm(config, wide)
            body.layers = nn.ModuleList(LlamaLayer(config, at) for at in range(config["num_hidden_layers"]))
            self._parts = body.embed_tokens, None, body.layers, body.norm
        self.lm_head = nn.Linear(wide, vocabulary, bias=False)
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
    """Only configs that state every size, and ask for nothing that the formulas lack."""
    if config.get("model_type") == "gpt2":
        usual = {
            "activation_function": "gelu_new",
            "scale_attn_weights": True,
            "scale_attn_by_inverse_layer_idx": False,
        }
        stated = {"n_embd", "n_head", "n_layer", "n_positions"}
    else:
        usual = {"hidden_act": "silu", "partial_rotary_factor": 1, "is_causal": True}
        stated = {"hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"}
        stated |= {"head_dim"} if config.get("model_type") == "qwen3" else set()
        stated |= (
            {"moe_intermediate_size", "num_experts_per_tok"}
            if config.get("model_type") == "qwen3_moe"
            else set()
        )
    return (
        config.get("model_type") in ("gpt2", *_LLAMA_LIKE)
        and config.keys() >= {"vocab_size", *stated}
        and all((config | _rope(config)).get(key, value) == value for key, value in usual.items())
        and _rope_kind(config) in ("default", "llama3")
        and (config.get("sliding_window") or math.inf) >= _SHORTEST_WINDOW
    )
