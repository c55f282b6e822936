"""The whole plain model on the CPU, with one layer's weights in memory at a time."""

from collections.abc import Callable, Collection
from typing import Any

import torch

from ..naming import is_tower
from .hollow import fitted, from_transformers, is_experts, is_tied, load_buffers, placeholder
from .recording import Adapter, find_layers
from .weights import Files, Weights


class Streamed:
    def __init__(
        self,
        files: Files,
        dtype: torch.dtype,
        kept: Collection[str],
        beat: Callable[[], None],
        *,
        remote: bool,
    ) -> None:
        """`kept` are modules that stay in memory, because peft copies them."""
        self.model = model = from_transformers(files, None, remote=remote, dtype=dtype, changes={})
        self.merging = False
        self._weights, self._beat = Weights(files, Adapter(), {}), beat
        prefix, layers = find_layers(model)
        self._fused = {name for name, module in model.named_modules() if is_experts(name, module)}
        self._streamed: dict[Any, list[tuple[str, torch.Tensor]]] = {layer: [] for layer in layers}
        load_buffers(files, model, "")
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        for name, parameter in model.named_parameters():
            inside = name.startswith(f"{prefix}.")
            if inside and parameter.dim() > 1 and not any(f".{module}." in name for module in kept):
                self._streamed[layers[int(name.removeprefix(f"{prefix}.").partition(".")[0])]].append(
                    (name, parameter)
                )
            elif parameter is head.weight and is_tied(model) and not files.index.lookup(name):
                head.weight = embedding.weight
            elif files.index.lookup(name) or not is_tower(name):
                self._fill(name, parameter)
        for layer in layers:
            layer.register_forward_pre_hook(self._enter)
            layer.register_forward_hook(self._leave)

    def _fill(self, name: str, parameter: torch.Tensor) -> None:
        self._beat()
        filled = torch.empty(parameter.shape, dtype=parameter.dtype)
        if name.rpartition(".")[0] in self._fused:
            for expert, part in enumerate(filled):
                self._beat()
                part.copy_(fitted(name, self._weights.expert(name, expert), part.shape))
        else:
            filled.copy_(fitted(name, self._weights.tensor(name), filled.shape))
        parameter.data = filled

    @staticmethod
    def _adapted(part: torch.nn.Module) -> list[Any]:
        return [module for module in part.modules() if hasattr(type(module), "merged")]

    def merge(self) -> None:
        """From now on each layer has its adapter merged into it as it is read."""
        inside = {module for layer in self._streamed for module in layer.modules()}
        for module in self._adapted(self.model):
            if module not in inside:
                module.merge()
        self.merging = True

    def _enter(self, layer: torch.nn.Module, _args: Any) -> None:
        for name, parameter in self._streamed[layer]:
            self._fill(name, parameter)
        for module in self._adapted(layer) if self.merging else ():
            module.merge()

    def _leave(self, layer: torch.nn.Module, _args: object, _output: object) -> None:
        for module in self._adapted(layer):
            module.merged_adapters.clear()
        for _, parameter in self._streamed[layer]:
            parameter.data = placeholder(parameter)
