"""litgpt's GPT and its LoRA: which tensor of the files each weight is, and what it merges."""

import re
from collections.abc import Iterator
from typing import Any

import torch

from ... import wire
from ...layouts import Layout, shape_of
from ...naming import fold
from ...reference.recording import Lora
from ...tensors import Tensors, relative_error
from ...weight_files import Stored, joined
from ..adapters import Adapters, Mapping
from ..architecture import Architecture
from ..model_files import ModelFiles
from ..saved_files import Index

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
"""Those whose modules are named below. The weights of others are found by their values."""
_MODULES = {
    r"transformer\.wte": ["model.embed_tokens"],
    r"transformer\.ln_f": ["model.norm"],
    r"lm_head": ["lm_head"],
    r"transformer\.h\.(\d+)\.norm_1": [r"model.layers.\1.input_layernorm"],
    r"transformer\.h\.(\d+)\.norm_2": [r"model.layers.\1.post_attention_layernorm"],
    r"transformer\.h\.(\d+)\.attn\.qkv": [rf"model.layers.\1.self_attn.{part}_proj" for part in "qkv"],
    r"transformer\.h\.(\d+)\.attn\.norm_([qk])": [r"model.layers.\1.self_attn.\2_norm"],
    r"transformer\.h\.(\d+)\.attn\.proj": [r"model.layers.\1.self_attn.o_proj"],
    r"transformer\.h\.(\d+)\.mlp\.fc_1": [r"model.layers.\1.mlp.gate_proj"],
    r"transformer\.h\.(\d+)\.mlp\.fc_2": [r"model.layers.\1.mlp.up_proj"],
    r"transformer\.h\.(\d+)\.mlp\.proj": [r"model.layers.\1.mlp.down_proj"],
}
_MERGED_FILE = "lit_model.pth"


def _is_litgpts(module: torch.nn.Module, class_name: str) -> bool:
    return any(
        kind.__name__ == class_name and kind.__module__.startswith("litgpt.") for kind in type(module).__mro__
    )


def _modules_in_files(module: str) -> list[str]:
    """Returns the modules whose weights, one after the other, make up this one's."""
    for pattern, names in _MODULES.items():
        if match := re.fullmatch(pattern, module.removesuffix(".linear")):
            return [match.expand(name) for name in names]
    return []


class Gpt(Architecture):
    _is_named_family = False

    @staticmethod
    def is_model(module: torch.nn.Module) -> bool:
        return _is_litgpts(module, "GPT")

    @property
    def body(self) -> torch.nn.Module:
        return next(filter(self.is_model, self.model.modules()))

    @property
    def embedding(self) -> torch.nn.Module:
        return self.body.transformer.wte

    def open_files(self, files: ModelFiles) -> None:
        self._is_named_family = self.job.given_model and files.config.get("model_type") in _FAMILIES

    def weights_in_files(self, module: str) -> list[str]:
        return [f"{name}.weight" for name in _modules_in_files(module)] if self._is_named_family else []

    def stored(self, files: ModelFiles, name: str, tensor: torch.Tensor, layout: Layout) -> Stored | None:
        module, _, key = name.rpartition(".")
        if not self._is_named_family:
            return super().stored(files, name, tensor, layout)
        keys = [f"{other}.{key}" for other in _modules_in_files(module)]
        if keys == ["lm_head.weight"] and not files.lookup(keys[0]):
            keys = ["model.embed_tokens.weight"]
        parts = [part for key in keys if (part := files.find(key, ()))]
        if not parts or len(parts) < len(keys):
            return None
        return joined(parts, (sum(part.shape[0] for part in parts), *parts[0].shape[1:]))


def _projections(layer: Any) -> Iterator[tuple[int, tuple[int, int], tuple[int, int], int]]:
    """Yields each adapted part's number, its rows of A and of B, and its first row of the weight.

    Query, key and value are one layer, and the factors of those that are adapted are stacked.
    """
    sizes = [layer.linear.out_features]
    if hasattr(layer, "enable_lora"):
        sizes = [
            layer.head_size * heads for heads in (layer.n_head, layer.n_query_groups, layer.n_query_groups)
        ]
    a_start = b_start = 0
    for number, is_adapted in enumerate(getattr(layer, "enable_lora", [True])):
        if is_adapted:
            size = sizes[number]
            yield number, (a_start, a_start + layer.r), (b_start, b_start + size), sum(sizes[:number])
            a_start += layer.r
            b_start += size


def _scaling(layer: Any) -> float:
    """It is computed anew, since the layer's own is under test."""
    return float(layer.lora_alpha / layer.r)


class LitLora(Adapters):
    @staticmethod
    def is_in(model: torch.nn.Module) -> bool:
        return any(_is_litgpts(module, "LoRALayer") for module in model.modules())

    @property
    def _layers(self) -> list[tuple[str, Any]]:
        return [
            (name, module)
            for name, module in self.modules
            if _is_litgpts(module, "LoRALayer") and hasattr(module, "lora_A")
        ]

    def lora_layers(self) -> list[wire.Adapted]:
        alike: dict[tuple[int, float, float], list[str]] = {}
        for name, layer in self._layers:
            settings = (layer.r, float(layer.scaling), float(getattr(layer.lora_dropout, "p", 0)))
            alike.setdefault(settings, []).append(name)
        return [
            wire.Adapted(
                modules=fold(names), rank=rank, scaling=scaling, dropout=dropout, dora=False, fused=False
            )
            for (rank, scaling, dropout), names in alike.items()
        ]

    def is_adapted(self, module: torch.nn.Module) -> bool:
        return any(module is layer.linear for _, layer in self._layers)

    def map_module(self, name: str, module: torch.nn.Module, mapping: Mapping) -> None:
        # The head's factors would have to be cut to the sampled tokens, so they are left at their start.
        if not (isinstance(self.architecture, Gpt) and hasattr(module, "lora_A")) or name == "lm_head":
            return
        weights = self.architecture.weights_in_files(name)
        a = mapping.names.get(id(module.lora_A))
        b = mapping.names.get(id(module.lora_B))
        if not (weights and a and b):
            return
        for number, a_rows, b_rows, _ in _projections(module):
            mapping.adapter.loras[weights[number]] = [
                Lora(a, b, _scaling(module), a_rows=a_rows, b_rows=b_rows)
            ]

    def wrongly_merged(self, indexes: dict[str, Index], final: Tensors, layout: Layout) -> Iterator[str]:
        """`finetune_lora` also saves W + B @ A * alpha / r for each layer, which is what its users load."""
        merged = next(
            (index for path, index in indexes.items() if path.endswith(f"final/{_MERGED_FILE}")), None
        )
        for name, layer in self._layers if merged is not None else ():
            weight = layer.linear.weight
            if not weight.is_floating_point() or layout.is_split(weight) or f"{name}.lora_B" not in final:
                continue
            a = final[f"{name}.lora_A"].float()
            b = final[f"{name}.lora_B"].float()
            due = layout.whole(weight).float()
            for _, a_rows, b_rows, start in _projections(layer):
                change = b[slice(*b_rows)] @ a[slice(*a_rows)] * _scaling(layer)
                due[start : start + len(change)] += change
            stored = (merged or {}).get(f"{name}.weight")
            found = stored.load() if stored and stored.shape == tuple(shape_of(weight)) else None
            if found is None or relative_error(found, due) > 2 * torch.finfo(found.dtype).eps:
                yield f"{name}.weight, as merged into {_MERGED_FILE}"


ARCHITECTURE = Gpt
ADAPTERS = LitLora
