"""peft's adapters: where they are, what they compute, and the keys that they are saved under."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from ... import wire
from ...naming import fold
from ...reference.recording import CannotRebuildError, Lora
from ...tensors import Tensors
from ..adapters import Adapters, Mapping, NamedModules, Start
from ..architecture import Architecture
from ..names import name_in_files
from ..quantisation import is_bitsandbytes
from ..roles import has_role
from ..saved_files import Index

_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_REWRITING = ("pissa", "olora", "corda", "loftq")
_COPY = re.compile(r"\.modules_to_save\.([^.]+)")
_ADAPTERS_NAME = re.compile(r"(?:lora_|modules_to_save|trainable_tokens)[^.]*\.([^.]+)")
_MOST_VALUES = 32
_MOST_SETTINGS = 256
_WEIGHT_SAMPLE = 256


def _is_lora_layer(module: torch.nn.Module) -> bool:
    return hasattr(module, "lora_A") and isinstance(getattr(module, "r", None), dict)


def _dropout(layer: Any, adapter: str) -> float:
    """In evaluation mode, it does nothing."""
    if adapter not in layer.lora_dropout:
        return 0.0
    dropout = layer.lora_dropout[adapter]
    return float(getattr(dropout, "p", 0.0)) if dropout.training else 0.0


def _trainable_tokens(module: Any) -> Iterator[tuple[torch.Tensor, list[int]]]:
    """Yields each active adapter's rows of the embedding, and the tokens that they are for."""
    rows = module._modules.get("trainable_tokens_delta")
    if rows is None:
        return
    for active in module.active_adapters:
        if active in rows:
            yield rows[active], [int(token) for token in module.token_indices[active]]


def _factors(layer: Any, adapter: str) -> tuple[torch.Tensor, torch.Tensor] | None:
    """Returns A and B, if the adapter adds nothing but their product, or is DoRA on a linear layer."""
    is_dora = layer.use_dora.get(adapter)
    if adapter in getattr(layer, "lora_variant", {}) and not is_dora:
        return None
    if adapter in layer.lora_embedding_A:
        return None if is_dora else (layer.lora_embedding_A[adapter], layer.lora_embedding_B[adapter])
    a = layer.lora_A[adapter]
    b = layer.lora_B[adapter]
    return (a.weight, b.weight) if b.bias is None and a.weight.dim() == 2 else None


class Peft(Adapters):
    def __init__(self, architecture: Architecture, modules: NamedModules) -> None:
        super().__init__(architecture, modules)
        self._by_name = dict(modules)
        configured = (getattr(module, "peft_config", None) for _, module in modules)
        self._configs: dict[str, Any] = next(filter(None, configured), {})
        self._inactive = self._find_inactive()
        self._active = next((name for name in self._configs if name not in self._inactive), "default")
        self._config = self._configs.get(self._active)
        if self._config is not None:
            self.has_config = True
            self.kind = getattr(self._config.peft_type, "value", self._config.peft_type)
            self.initialisation = str(getattr(self._config, "init_lora_weights", True)).lower()
            self.adds_tokens = bool(getattr(self._config, "is_prompt_learning", False))

    @staticmethod
    def is_model(module: torch.nn.Module) -> bool:
        is_pefts = any(kind.__module__.startswith("peft.") for kind in type(module).__mro__)
        return is_pefts and bool(getattr(module, "peft_config", None))

    @staticmethod
    def is_in(model: torch.nn.Module) -> bool:
        return any(
            getattr(module, "peft_config", None) or _is_lora_layer(module) for module in model.modules()
        )

    def _find_inactive(self) -> set[str]:
        active: set[str] = set()
        for _, module in self.modules:
            names = getattr(module, "active_adapters", None) if hasattr(module, "base_layer") else None
            if isinstance(names, list):
                active.update(names)
        return set(self._configs) - active if active else set()

    @cached_property
    def _layers(self) -> list[tuple[str, Any, str]]:
        """Each LoRA layer with its name, once for each adapter that is active in it."""
        return [
            (name, module, adapter)
            for name, module in self.modules
            if _is_lora_layer(module)
            for adapter in module.r
            if adapter in getattr(module, "active_adapters", module.r)
        ]

    def is_inactive(self, name: str) -> bool:
        match = _ADAPTERS_NAME.search(name)
        return bool(match and match[1] in self._inactive)

    def trains_bias(self, name: str) -> bool:
        asked = any(getattr(config, "bias", "none") != "none" for config in self._configs.values())
        return asked and name.endswith(".bias")

    def packed_experts(self, name: str) -> tuple[int, bool]:
        """The factors of fused experts are packed into one matrix: by rows in A, interleaved in B."""
        count = getattr(self._by_name.get(name.partition(".lora_")[0]), "num_experts", 1)
        if isinstance(count, int) and count > 1:
            return count, ".lora_B." in name
        return 0, False

    def module_of(self, name: str) -> str:
        return name.partition(f".{self._active}")[0].rpartition(".")[0]

    def lora(self) -> wire.Lora | None:
        if not self._layers:
            return None
        head = self.architecture.head
        untargeted = {
            name.rpartition(".")[2]
            for name, module in self.modules
            if type(module).__name__ in ("Linear", "Conv1D") and module is not head
            if not has_role(name, "adapter-internal") and not hasattr(module, "lora_A")
        }
        ranks = {int(layer.r[adapter]) for _, layer, adapter in self._layers}
        scalings = {float(layer.scaling[adapter]) for _, layer, adapter in self._layers}
        dropouts = {_dropout(layer, adapter) for _, layer, adapter in self._layers}
        return wire.Lora(
            ranks=sorted(ranks)[:_MOST_VALUES],
            scalings=sorted(scalings)[:_MOST_VALUES],
            dropouts=sorted(dropouts)[:_MOST_VALUES],
            untargeted=sorted(untargeted)[:_MOST_VALUES],
        )

    def lora_layers(self) -> list[wire.Adapted]:
        alike = defaultdict(list)
        for name, layer, adapter in self._layers:
            parameter = getattr(layer, "parameter_name", None)
            settings = (
                int(layer.r[adapter]),
                float(layer.scaling[adapter]),
                _dropout(layer, adapter),
                bool(getattr(layer, "use_dora", {}).get(adapter)),
                bool(parameter),
            )
            alike[settings].append(name_in_files(f"{name}.{parameter}" if parameter else name))
        return [
            wire.Adapted(
                modules=fold(names), rank=r, scaling=scaling, dropout=dropout, dora=dora, fused=fused
            )
            for (r, scaling, dropout, dora, fused), names in list(alike.items())[:_MOST_SETTINGS]
        ]

    @cached_property
    def _adapted(self) -> set[int]:
        return {id(layer) for _, layer, _ in self._layers}

    def is_adapted(self, module: torch.nn.Module) -> bool:
        return id(module) in self._adapted or hasattr(module, "token_adapter")

    def is_copied(self, module: torch.nn.Module) -> bool:
        return isinstance(module._modules.get("modules_to_save"), torch.nn.ModuleDict)

    def original(self, module: torch.nn.Module) -> torch.nn.Module:
        if hasattr(module, "lora_A") and hasattr(module, "get_base_layer"):
            module = module.get_base_layer()
        return getattr(module, "original_module", module)

    def start_of(self, weight: str, initial: Tensors) -> Start | None:
        name = weight.removesuffix(".base_layer.weight")
        layer: Any = self._by_name.get(name)
        if id(layer) not in self._adapted:
            return None
        adapter = [adapter for _, other, adapter in self._layers if other is layer][-1]
        a = initial.get(f"{name}.lora_A.{adapter}.weight")
        b = initial.get(f"{name}.lora_B.{adapter}.weight")
        if a is None or b is None or a.dim() != 2 or not b.any():
            return None
        left, right = (a.T, b.T) if getattr(layer, "fan_in_fan_out", False) else (b, a)
        loftq = getattr(self._config, "loftq_config", None) if self.initialisation == "loftq" else None
        return Start(
            left.float() * layer.scaling[adapter],
            right.float(),
            rewrites=(self.initialisation or "").startswith(_REWRITING),
            bits=loftq.get("loftq_bits") if loftq else None,
        )

    def own_start(self) -> str | None:
        if self.adds_tokens:
            return "prompt learning"
        return self.initialisation if self.initialisation in ("false", "loftq") else None

    def trained_tokens(self) -> list[int]:
        return [
            token for _, module in self.modules for _, tokens in _trainable_tokens(module) for token in tokens
        ]

    def copied_weight(self, module: str, key: str) -> str | None:
        return f"{_COPY.sub('', module)}.{key}" if _COPY.search(module) else None

    def map_module(self, name: str, module: torch.nn.Module, mapping: Mapping) -> None:
        if _is_lora_layer(module) and not module.disable_adapters:
            weight = f"{name}.{getattr(module, 'parameter_name', 'weight')}"
            for adapter in module.active_adapters:
                if lora := self._lora_of(name, module, adapter, mapping):
                    mapping.adapter.loras.setdefault(weight, []).append(lora)
        for rows, tokens in _trainable_tokens(module):
            if trained := mapping.names.get(id(rows)):
                mapping.adapter.replaced_rows[f"{name}.weight"] = (trained, tokens)

    def _lora_of(self, name: str, layer: Any, adapter: str, mapping: Mapping) -> Lora | None:
        is_embedding = adapter in layer.lora_embedding_A
        if not is_embedding and adapter not in layer.lora_A:
            return None
        if layer.merged or getattr(self._configs.get(adapter), "init_lora_weights", None) == "loftq":
            raise CannotRebuildError(f"the adapter has been written into the weight of {name}")
        factors = _factors(layer, adapter)
        if factors is None or not all(id(factor) in mapping.names for factor in factors):
            return None
        a, b = factors
        lora = Lora(mapping.names[id(a)], mapping.names[id(b)], float(layer.scaling[adapter]))
        if hasattr(layer, "parameter_name") and getattr(layer, "num_experts", 1) > 1:
            lora.packed = layer.num_experts
            lora.transposed = not getattr(layer, "_did_swap_in_out_features", False)
        else:
            lora.transposed = bool(is_embedding or getattr(layer, "fan_in_fan_out", False))
        if layer.use_dora.get(adapter):
            lora.magnitude = mapping.names[id(layer.lora_magnitude_vector[adapter].weight)]
        lora.origin = self._origin(name, layer, lora, mapping)
        return lora

    @staticmethod
    def _origin(
        name: str, layer: Any, lora: Lora, mapping: Mapping
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor] | None:
        a = mapping.initial[lora.a]
        b = mapping.initial[lora.b]
        if lora.packed or not (a.any() and b.any()) or lora.a in mapping.external:
            return None
        weight = layer.get_base_layer().weight
        if is_bitsandbytes(layer.get_base_layer(), weight):
            raise CannotRebuildError(f"{name} is quantised, and its adapter may have been taken out of it")
        loaded = mapping.sampled_rows(name, mapping.layout.whole(weight)).flatten()[:_WEIGHT_SAMPLE]
        return mapping.sampled_rows(name, a), mapping.sampled_rows(name, b), loaded.clone()

    def saved_in(self, output: Path) -> Path:
        """An adapter with a name of its own gets a folder."""
        named = output / self._active
        return named if self._active != "default" and named.is_dir() else output

    def saved_key(self, name: str) -> str | None:
        if not (self._configs and has_role(name, "adapter")):
            return None
        for adapter in self._configs:
            name = re.sub(rf"(\.modules_to_save|(?<=\w))\.{re.escape(adapter)}(?=\.|$)", "", name)
        name = name.replace("lora_magnitude_vector.weight", "lora_magnitude_vector")
        return name if name.startswith("base_model.") else f"base_model.model.{name}"

    def is_saved_as_computed(self, name: str, names: list[str]) -> bool:
        """With an encoder for its prompt, peft saves what that gives."""
        return has_role(name, "prompt") and sum(has_role(other, "prompt") for other in names) > 1

    def loaded_file(self, indexes: dict[str, Index]) -> str | None:
        return next((name for name in _FILES if name in indexes), None)


ADAPTERS = Peft
